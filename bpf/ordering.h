// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Memory ordering between CPUs.
//
// The programs need loads to stay in order, and stores to stay behind earlier loads and
// stores. x86 does that by itself. arm64 does not, and BPF has no barrier instruction. So
// these macros leave placeholders, which ordering.go rewrites before it loads a program:
//
//                        fence                 load_fence
//   x86                  nothing               nothing
//   arm64 from 5.18      a fetching atomic     a fetching atomic
//   arm64 before 5.18    nothing               a read of the clock
//
// arm64's JIT makes a fetching atomic a full barrier (LDADDAL, or a loop and DMB ISH). The
// older JITs have only the plain atomic add, which orders nothing. There the daemon closes
// the direct table and the senders' entries, which are all that fence protects: what is
// already in them is still found, and nothing new is written. The clock is read under a
// sequence count, whose smp_rmb orders loads.
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_helpers.h>

#define READ_ONCE(x) (*(volatile typeof(x) *)&(x))
#define WRITE_ONCE(x, value) (READ_ONCE(x) = (value))

// fence orders all earlier accesses before all later ones. It adds zero to
// a 32-bit word, which should be one that other CPUs seldom use.
#define fence(word)                                                                                 \
	do {                                                                                        \
		__u64 scratch;                                                                      \
		asm volatile("%0 = 0xfe9ce; lock *(u32 *)%1 += %0" : "=&r"(scratch) : "m"(word) : "memory"); \
	} while (0)

// load_fence orders earlier loads before later ones, on every kernel. Nothing else may use this clock.
#define load_fence(word)                 \
	do {                             \
		fence(word);             \
		bpf_ktime_get_boot_ns(); \
	} while (0)

// try_lock reports whether this CPU has exclusive use of an entry. Either way, unlock
// must follow. Linux 5.10 has no other atomic operation than adding.
static __always_inline bool try_lock(__u32 *lockers)
{
	__sync_fetch_and_add(lockers, 1);
	__u32 present = READ_ONCE(*lockers);
	fence(*lockers);
	return present == 1;
}

static __always_inline void unlock(__u32 *lockers)
{
	fence(*lockers);
	__sync_fetch_and_add(lockers, -1);
}
