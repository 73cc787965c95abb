// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// How from_pod passes a packet's pre-NAT tuple to the verdict program.
//
// It saves the tuple in a ring, and the ring index in the packet's tc_index, the one field
// that survives bridges, queues and reassembly. A later classifier can erase that, so it
// also saves a copy that is found by source: in the sender's entry if that is free, or
// else in a hash table.
#pragma once

#include "context.h"

// In tc_index: the packet belongs to an allowed flow, unless it is translated anew.
#define TAG_KNOWN 0x8000

// A packet can wait this long between the hooks, for a neighbour to answer.
#define PRENAT_SECONDS 5

// fingerprint tells packets apart by what neither NAT nor reassembly changes.
static __always_inline __u32 fingerprint(const struct packet *p)
{
	return p->seq ^ p->serial << 12;
}

static __always_inline void fill_prenat(struct prenat *tuple, const struct packet_ctx *c, const struct flow_key *key)
{
	// Field by field: a literal would be built on the stack, of which older kernels have none to spare.
	tuple->seen = c->now;
	tuple->key = *key;
	tuple->ifindex = c->ifindex;
	tuple->fingerprint = fingerprint(&c->packet);
	tuple->pad = 0;
}

// save_in_ring returns the tuple's index, or zero. Each CPU writes its own part of the ring.
static __always_inline __u16 save_in_ring(const struct packet_ctx *c, const struct flow_key *key)
{
	__u32 *next = array_at(&cursor, 0);
	if (!next)
		return 0;
	__u32 size = c->state->ring_per_cpu;
	*next = *next < size ? *next + 1 : 1;
	__u32 index = bpf_get_smp_processor_id() * size + *next;
	struct prenat *tuple = array_at(&slots, index);
	if (!tuple)
		return 0;
	fill_prenat(tuple, c, key);
	return index;
}

// Destination NAT leaves these three alone.
static __always_inline void source_key(struct flow_key *key, const struct packet *p)
{
	*key = (struct flow_key){.local = p->src, .local_port = p->sport, .protocol = p->protocol};
}

// Addresses whose last words hash alike share an index.
static __always_inline __u32 sender_index(__be32 word)
{
	return (word ^ word >> 16) * 0x9e3779b1 >> (32 - SENDER_BITS);
}

// last_saved points to the time at which a tuple was last saved for such an address.
static __always_inline __u64 *last_saved(__be32 word)
{
	return array_at(&senders, sender_index(word));
}

static __always_inline struct sender_entry *sender_entry_for(const struct packet *p)
{
	return array_at(&notes, sender_index(p->src.word[3]));
}

static __always_inline bool same_source(const struct prenat *tuple, const struct packet *p)
{
	return tuple->key.protocol == p->protocol && tuple->key.local_port == p->sport && same_addr(&tuple->key.local, &p->src);
}

// save_for_sender avoids a hash table update, as long as the sender's packets keep their tags.
// Datagrams and forwarded addresses still need the hash table, since they are looked up much later.
static __always_inline bool save_for_sender(const struct packet_ctx *c, __u32 index)
{
	struct sender_entry *entry = sender_entry_for(&c->packet);
	if (!entry || c->packet.protocol != IPPROTO_TCP)
		return false;
	// The latest packet from a source wins, wherever its tuple is saved.
	if (same_source(&entry->tuple, &c->packet))
		entry->index = 0;
	// These entries close with the direct table: both need fence, and a verdict program that reads them.
	if (!index || c->flags & ENDPOINT_ROUTES || !c->state->direct_entries)
		return false;
	bool free = try_lock(&entry->lockers) && (!entry->index || older_than(c, entry->tuple.seen, PRENAT_SECONDS * c->state->hz));
	if (free) {
		fill_prenat(&entry->tuple, c, &c->key);
		fence(entry->lockers);
		entry->index = index;
	}
	unlock(&entry->lockers);
	return free;
}

static __always_inline void free_sender_entry(const struct packet *p, __u32 index)
{
	struct sender_entry *entry = sender_entry_for(p);
	if (entry && entry->index == index && entry->tuple.key.local_port == p->sport)
		entry->index = 0;
}

static __noinline int save_by_source(const struct packet_ctx *c, __u32 index)
{
	__u64 *last = last_saved(c->packet.src.word[3]);
	if (last && *last != c->now)
		*last = c->now;
	if (save_for_sender(c, index))
		return 0;
	struct flow_key key;
	struct prenat tuple;
	source_key(&key, &c->packet);
	fill_prenat(&tuple, c, &c->key);
	bpf_map_update_elem(&origins, &key, &tuple, BPF_ANY);
	return 0;
}

// prenat_by_tag returns the packet's tuple in the ring, unless its tag is stale or not ours.
static __always_inline struct prenat *prenat_by_tag(const struct packet_ctx *c, __u32 tag)
{
	const struct packet *p = &c->packet;
	struct prenat *tuple = array_at(&slots, tag & ~TAG_KNOWN); // the first is never filled
	if (!tuple || !tuple->ifindex || tuple->key.protocol != p->protocol)
		return NULL;
	if (same_source(tuple, p))
		return tuple;
	// IPVS has already given a backend's packet to a client the Service's address.
	bool just_deferred = !(tag & TAG_KNOWN) && !older_than(c, tuple->seen, c->state->hz / 10);
	return just_deferred && tuple->fingerprint == fingerprint(p) ? tuple : NULL;
}

static __always_inline struct prenat *prenat_by_source(const struct packet *p)
{
	struct sender_entry *entry = sender_entry_for(p);
	if (entry && entry->index) {
		fence(p->seq);
		if (same_source(&entry->tuple, p))
			return &entry->tuple;
	}
	struct flow_key key;
	source_key(&key, p);
	return bpf_map_lookup_elem(&origins, &key);
}
