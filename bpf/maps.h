// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The maps. The daemon pins them all, and sets the sizes that are 1 here.
// Their names are part of the pin format.
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "layout.h"
#include "ordering.h"

#define SHAPE(kind, key_type, value_type, entries, flags) \
	__uint(type, BPF_MAP_TYPE_##kind);                \
	__type(key, key_type);                            \
	__type(value, value_type);                        \
	__uint(max_entries, entries);                     \
	__uint(map_flags, flags)

#define MAP(name, ...)              \
	struct {                    \
		SHAPE(__VA_ARGS__); \
	} name SEC(".maps")

MAP(state, ARRAY, __u32, struct state, 1, BPF_F_MMAPABLE);
MAP(changes, ARRAY, __u32, struct marks, 1, BPF_F_MMAPABLE);

// Policy, which only the daemon writes. peers, nets and names lead to a table in ports.
MAP(endpoints, HASH, __u32, struct endpoint, 8192, BPF_F_NO_PREALLOC);
MAP(locals, HASH, struct addr, struct local, 32768, BPF_F_NO_PREALLOC);
MAP(addresses, HASH, struct addr, struct address, 1, BPF_F_NO_PREALLOC);
MAP(peers, HASH, struct peer_key, __u64, 1, BPF_F_NO_PREALLOC);
MAP(nets, LPM_TRIE, struct net_key, __u64, 1, BPF_F_NO_PREALLOC);
MAP(names, HASH, struct name_key, struct name_tables, 131072, BPF_F_NO_PREALLOC);
MAP(ports, LPM_TRIE, struct port_key, struct row, 1, BPF_F_NO_PREALLOC);
// These two have no epoch. They can only deny, and have room for a whole change beside what it replaces.
MAP(host_ports, HASH, struct host_port, __u64, 65536, BPF_F_NO_PREALLOC);
MAP(denials, HASH, struct denial, __u8, 65536, BPF_F_NO_PREALLOC);

// A hash table of flows sits behind a pointer, so that it can be replaced under running
// programs. While it is, the former table is read too.
enum generation {
	CURRENT,
	FORMER,
};

#define FLOW_TABLE(name, kind, flags)                                                      \
	struct {                                                                           \
		__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);                                  \
		__type(key, __u32);                                                        \
		__uint(max_entries, 2);                                                    \
		__array(values, struct {                                                   \
			__uint(type, BPF_MAP_TYPE_##kind);                                 \
			__uint(key_size, sizeof(struct flow_key));                         \
			__uint(value_size, sizeof(struct flow));                           \
			__uint(max_entries, 1);                                            \
			__uint(map_flags, flags);                                          \
		});                                                                        \
	} name SEC(".maps")

FLOW_TABLE(answered, HASH, BPF_F_NO_PREALLOC); // never evicts
FLOW_TABLE(pending, LRU_HASH, 0);              // unanswered flows of pods that are not flooding
FLOW_TABLE(overflow, LRU_HASH, 0);             // floods, and flows that are closing

// The direct-mapped flow table (direct.h). Being mappable aligns its entries to cache lines.
#define DIRECT_BITS 16
MAP(seats, ARRAY, __u32, struct direct_entry, 1 << DIRECT_BITS, BPF_F_MMAPABLE);

MAP(usage, HASH, __u32, struct usage, 16384, BPF_F_NO_PREALLOC);
MAP(fragments, LRU_HASH, struct flow_key, __u64, 8192, 0);

// Pre-NAT tuples (prenat.h). slots is the ring and cursor each CPU's place in it. By source there
// are notes, with one entry for each sender, and origins. senders has when each last saved one.
#define RING_SIZE 16384
MAP(slots, ARRAY, __u32, struct prenat, RING_SIZE, 0);
MAP(cursor, PERCPU_ARRAY, __u32, __u32, 1, 0);
MAP(origins, LRU_HASH, struct flow_key, struct prenat, 8192, 0);
#define SENDER_BITS 12
MAP(senders, ARRAY, __u32, __u64, 1 << SENDER_BITS, 0);
MAP(notes, ARRAY, __u32, struct sender_entry, 1 << SENDER_BITS, 0);

MAP(counters, PERCPU_ARRAY, __u32, __u64, 32, 0);
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 21);
} events SEC(".maps");

// hide_from_verifier leaves an object unchanged, but makes the verifier forget its value.
// Old kernels would otherwise check all later code once for each pattern of zeroes in it.
#define hide_from_verifier(object)                                                \
	do {                                                                      \
		__u32 noise = bpf_jiffies64();                                    \
		_Pragma("unroll") for (int i = 0; i < sizeof(object) / 4; i++)    \
		{                                                                 \
			volatile __u32 *word = (__u32 *)&(object) + i;            \
			__u32 masked = *word ^ noise;                             \
			asm volatile("" : "+r"(masked));                          \
			*word = masked ^ noise;                                   \
		}                                                                 \
	} while (0)

static __always_inline void *array_at(void *map, __u32 index)
{
	return bpf_map_lookup_elem(map, &index);
}
