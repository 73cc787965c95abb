// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The quick home of a flow. A hash table costs a packet several calls into the
// kernel, and an array none. So each key has one seat in an array: a new flow
// takes it if it can, and stays there for life. The others live in the tables.
#pragma once

#include "visit.h"

// The hash needs no secret: all that a collision costs is speed.
static __always_inline __u32 seat_number(const struct flow_key *key)
{
	const __u64 golden = 0x9e3779b97f4a7c15;
	__u64 ends = (__u64)key->remote.word[3] << 32 | key->local.word[3];
	__u64 ports = (__u64)key->pod << 32 | (__u32)key->local_port << 16 | key->remote_port;
	__u64 mixed = ends * golden;
	return ((mixed >> 32 ^ mixed ^ ports) * golden) >> (64 - SEAT_BITS);
}

static __always_inline struct seat *seat_of(const struct flow_key *key)
{
	return array_at(&seats, seat_number(key));
}

static __always_inline bool same_key(const struct flow_key *a, const struct flow_key *b)
{
	const __u32 *x = (const void *)a, *y = (const void *)b;
	__u32 difference = 0;
#pragma unroll
	for (int i = 0; i < sizeof(*a) / 4; i++)
		difference |= x[i] ^ y[i];
	// Or the compiler would branch on each word, and the verifier follow.
	asm volatile("" : "+r"(difference));
	return !difference;
}

static __always_inline struct flow *seated(const struct flow_key *key)
{
	struct seat *seat = seat_of(key);
	return seat && same_key(&seat->key, key) ? &seat->flow : NULL;
}

static __always_inline void vacate(const struct flow_key *key)
{
	struct seat *seat = seat_of(key);
	if (!seat)
		return;
	claim(&seat->claims); // keeps a newcomer from starting between these two lines
	if (same_key(&seat->key, key))
		seat->key.pod = 0;
	release(&seat->claims);
}

// Readers take no lock, so the seat is nobody's while it is half written. Only a
// closed or expired flow loses its seat, and a reader that dwells on one looks again.
static __always_inline void occupy(struct seat *seat, const struct flow_key *key, const struct flow *flow)
{
	const __u32 *from = (const void *)key;
	volatile __u32 *to = (void *)&seat->key;
	to[0] = 0;
	barrier();
	seat->flow = *flow;
	barrier();
#pragma unroll
	for (int i = sizeof(*key) / 4 - 1; i >= 0; i--)
		to[i] = from[i];
}
