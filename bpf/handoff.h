// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// How from_pod tells the verdict what a packet was before kube-proxy rewrote it.
//
// It fills a slot, and leaves the slot's number in the packet's tc_index, the
// one field that survives bridges, queues and reassembly. A later classifier
// can erase that, so a second copy stands behind it, which is found by source:
// in the sender's note if that is free, or else in a table.
#pragma once

#include "visit.h"

// In tc_index: a flow vouches for the packet, unless it is translated anew.
#define TAG_KNOWN 0x8000

// A packet can wait this long between the hooks, for a neighbour to answer.
#define HANDOFF_SECONDS 5

// fingerprint tells packets apart by what neither NAT nor reassembly changes. A stranger can seldom guess it.
static __always_inline __u32 fingerprint(const struct packet *p)
{
	return p->seq ^ p->serial << 12;
}

static __always_inline void fill(struct origin *origin, const struct visit *v)
{
	// Field by field: a literal would be built on the stack, of which older kernels have none to spare.
	origin->seen = v->now;
	origin->key = v->key;
	origin->ifindex = v->ifindex;
	origin->fingerprint = fingerprint(&v->packet);
	origin->pad = 0;
}

// leave_slot returns a tag. Each CPU has a ring of slots, so writers never meet.
static __always_inline __u16 leave_slot(const struct visit *v)
{
	__u32 *next = array_at(&cursor, 0);
	if (!next)
		return 0;
	__u32 ring = v->state->slots_per_cpu;
	*next = *next < ring ? *next + 1 : 1;
	__u32 number = bpf_get_smp_processor_id() * ring + *next;
	struct origin *slot = array_at(&slots, number);
	if (!slot)
		return 0;
	fill(slot, v);
	return number;
}

// Destination NAT leaves these three alone.
static __always_inline void source_key(struct flow_key *key, const struct packet *p)
{
	*key = (struct flow_key){.local = p->src, .local_port = p->sport, .protocol = p->protocol};
}

// Addresses that end in the same word, or one that hashes alike, share a number.
static __always_inline __u32 sender_number(__be32 word)
{
	return (word ^ word >> 16) * 0x9e3779b1 >> (32 - SENDER_BITS);
}

// last_origin is when such an address last left an origin.
static __always_inline __u64 *last_origin(__be32 word)
{
	return array_at(&senders, sender_number(word));
}

static __always_inline struct note *note_of(const struct packet *p)
{
	return array_at(&notes, sender_number(p->src.word[3]));
}

static __always_inline bool same_source(const struct origin *origin, const struct packet *p)
{
	return origin->key.protocol == p->protocol && origin->key.local_port == p->sport && same_addr(&origin->key.local, &p->src);
}

// leave_note spares the table, as long as the sender's packets keep their tags. Datagrams
// and borrowed addresses need the table still, to be traced back long afterwards.
static __always_inline bool leave_note(const struct visit *v, __u32 slot)
{
	struct note *note = note_of(&v->packet);
	// Until the seats open, the verdict may be an earlier release's, which reads no notes.
	if (!note || v->packet.protocol != IPPROTO_TCP || !v->state->open_seats)
		return false;
	// The latest packet from a source wins, wherever it is noted.
	if (same_source(&note->origin, &v->packet))
		note->slot = 0;
	if (!slot || v->flags & ENDPOINT_ROUTES)
		return false;
	bool free = claim(&note->claims) && (!note->slot || older_than(v, note->origin.seen, HANDOFF_SECONDS * v->state->hz));
	if (free) {
		fill(&note->origin, v);
		barrier();
		note->slot = slot;
	}
	release(&note->claims);
	return free;
}

static __always_inline void discard_note(const struct packet *p, __u32 slot)
{
	struct note *note = note_of(p);
	if (note && note->slot == slot && note->origin.key.local_port == p->sport)
		note->slot = 0;
}

static __noinline int leave_by_source(const struct visit *v, __u32 slot)
{
	__u64 *last = last_origin(v->packet.src.word[3]);
	if (last && *last != v->now)
		*last = v->now;
	if (leave_note(v, slot))
		return 0;
	struct flow_key key;
	struct origin origin;
	source_key(&key, &v->packet);
	fill(&origin, v);
	bpf_map_update_elem(&origins, &key, &origin, BPF_ANY);
	return 0;
}

// recall_slot returns the packet's slot, unless its tag is stale or not ours.
static __always_inline struct origin *recall_slot(const struct visit *v, __u32 tag)
{
	const struct packet *p = &v->packet;
	struct origin *slot = array_at(&slots, tag & ~TAG_KNOWN); // the first is never filled
	if (!slot || !slot->ifindex || slot->key.protocol != p->protocol)
		return NULL;
	if (same_source(slot, p))
		return slot;
	// IPVS has already given a backend's packet to a client the Service's address.
	bool just_deferred = !(tag & TAG_KNOWN) && !older_than(v, slot->seen, v->state->hz / 10);
	return just_deferred && slot->fingerprint == fingerprint(p) ? slot : NULL;
}

static __always_inline struct origin *recall_by_source(const struct packet *p)
{
	struct note *note = note_of(p);
	if (note && note->slot && same_source(&note->origin, p))
		return &note->origin;
	struct flow_key key;
	source_key(&key, p);
	return bpf_map_lookup_elem(&origins, &key);
}
