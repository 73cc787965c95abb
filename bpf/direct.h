// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The direct-mapped flow table. A hash table costs a packet several helper calls, and an
// array none. So each key hashes to one entry of an array. A new flow takes that entry if
// it is free, and keeps it until it closes. The other flows go in the hash tables.
#pragma once

#include "context.h"

#define GOLDEN 0x9e3779b97f4a7c15 // the multiplier of Fibonacci hashing

// The hash needs no secret: all that a collision costs is speed.
static __always_inline __u32 direct_index(const struct flow_key *key)
{
	__u64 ends = (__u64)key->remote.word[3] << 32 | key->local.word[3];
	__u64 ports = (__u64)key->pod << 32 | (__u32)key->local_port << 16 | key->remote_port;
	__u64 mixed = ends * GOLDEN;
	return ((mixed >> 32 ^ mixed ^ ports) * GOLDEN) >> (64 - DIRECT_BITS);
}

static __always_inline struct direct_entry *direct_entry_for(const struct flow_key *key)
{
	return array_at(&seats, direct_index(key));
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

static __always_inline struct flow *direct_lookup(const struct flow_key *key)
{
	struct direct_entry *entry = direct_entry_for(key);
	if (!entry || !same_key(&entry->key, key))
		return NULL;
	fence(key->pod);
	return &entry->flow;
}

static __always_inline void direct_delete(const struct flow_key *key)
{
	struct direct_entry *entry = direct_entry_for(key);
	if (!entry)
		return;
	try_lock(&entry->lockers); // keeps another flow from taking the entry between these two lines
	if (same_key(&entry->key, key))
		entry->key.pod = 0;
	unlock(&entry->lockers);
}

// Readers take no lock, so the entry matches no key while it is half written. Only a closed
// or expired flow loses its entry, and a reader that holds one for long checks the key again.
static __always_inline void direct_write(struct direct_entry *entry, const struct flow_key *key, const struct flow *flow)
{
	const __u32 *from = (const void *)key;
	volatile __u32 *to = (void *)&entry->key;
	entry->key.pod = 0;
	fence(entry->lockers);
	entry->flow = *flow;
	fence(entry->lockers);
#pragma unroll
	for (int i = sizeof(*key) / 4 - 1; i > 0; i--)
		to[i] = from[i];
	fence(entry->lockers);
	entry->key.pod = key->pod;
}
