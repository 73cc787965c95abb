// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The tables that hold flows, and the quotas on them.
#pragma once

#include "events.h"
#include "direct.h"

static __always_inline struct flow *lookup(void *table, enum generation generation, const struct flow_key *key)
{
	void *map = array_at(table, generation);
	return map ? bpf_map_lookup_elem(map, key) : NULL;
}

static __always_inline struct flow *find_in(void *table, const struct flow_key *key)
{
	return lookup(table, CURRENT, key) ?: lookup(table, FORMER, key);
}

static __always_inline bool put_in(void *table, const struct flow_key *key, const struct flow *flow, __u64 flags)
{
	void *map = array_at(table, CURRENT);
	return map && !bpf_map_update_elem(map, key, flow, flags);
}

static __always_inline bool delete_from(void *table, const struct flow_key *key)
{
	void *former = array_at(table, FORMER), *current = array_at(table, CURRENT);
	bool deleted = former && !bpf_map_delete_elem(former, key);
	return (current && !bpf_map_delete_elem(current, key)) || deleted;
}

static __always_inline bool expired(const struct packet_ctx *c, const struct flow *flow)
{
	// Nothing can close a connection that is cut, so it must not hold its quota for days.
	enum stage stage = flow->cut && flow->stage == STAGE_ESTABLISHED ? STAGE_HALF_CLOSED : flow->stage;
	return older_than(c, flow->seen, c->state->timeouts[stage % STAGES]);
}

// Both ends have sent packets, and the connection has not closed.
static __always_inline bool is_live(const struct flow *flow)
{
	return flow->sent[INGRESS] & flow->sent[EGRESS] & SENT_ACK && flow->stage != STAGE_CLOSED;
}

static __always_inline void charge(const struct packet_ctx *c, struct usage *used, __s64 flows)
{
	__sync_fetch_and_add(&c->state->flows, flows);
	if (used)
		__sync_fetch_and_add(&used->flows, flows);
}

static __noinline int delete_answered(const struct packet_ctx *c)
{
	if (delete_from(&answered, &c->key))
		charge(c, pod_usage(c), -1);
	return 0;
}

static __noinline int delete_evictable(const struct packet_ctx *c)
{
	delete_from(&pending, &c->key);
	delete_from(&overflow, &c->key);
	return 0;
}

// make_room reports whether an entry can be taken. A closed connection moves to the
// overflow table, where its late packets still find it.
static __always_inline bool make_room(const struct packet_ctx *c, const struct direct_entry *entry)
{
	if (!entry->key.pod || expired(c, &entry->flow))
		return true;
	bool closed = entry->flow.stage == STAGE_CLOSED || entry->flow.stage == STAGE_RESET;
	return closed && put_in(&overflow, &entry->key, &entry->flow, BPF_ANY);
}

// The direct table is searched first, so it must not shadow an open connection with the same key.
static __always_inline bool put_direct(const struct packet_ctx *c, const struct usage *used, const struct flow *flow)
{
	__u32 index = direct_index(&c->key);
	struct direct_entry *entry = array_at(&seats, index);
	if (!entry || index >= c->state->direct_entries || (used->flows && find_in(&answered, &c->key)))
		return false;
	bool taken = try_lock(&entry->lockers) && make_room(c, entry);
	if (taken)
		direct_write(entry, &c->key, flow);
	unlock(&entry->lockers);
	return taken;
}

// put_unanswered stores a flow that has had no answer. A pod that opens many of those
// gets the overflow table, so that it cannot displace other pods' flows.
static __always_inline void put_unanswered(const struct packet_ctx *c, const struct flow *flow)
{
	struct flow *existing = direct_lookup(&c->key);
	if (existing)
		existing->superseded = true;
	struct usage *used = pod_usage(c);
	if (!used || used->unanswered >= (__s32)c->state->pending_share) {
		put_in(&overflow, &c->key, flow, BPF_ANY);
		return;
	}
	used->unanswered++;
	if (!put_direct(c, used, flow))
		put_in(&pending, &c->key, flow, BPF_ANY);
}

static __always_inline void count_answer(struct usage *used)
{
	if (used && used->unanswered > 0)
		used->unanswered--;
}

// put_answered stores a flow where nothing evicts it, if its pod has room.
// The last part of the table is kept for pods that have few flows.
static __noinline bool put_answered(const struct packet_ctx *c, const struct flow *flow)
{
	struct usage *used = pod_usage(c);
	if (!used || used->flows >= c->state->pod_quota)
		return false;
	if (c->state->flows >= c->state->high_water && used->flows >= c->state->pod_reserve)
		return false;
	if (!put_in(&answered, &c->key, flow, BPF_NOEXIST))
		return find_in(&answered, &c->key); // another CPU was first
	charge(c, used, 1);
	count_answer(used);
	return true;
}

enum flow_table {
	IN_DIRECT,
	IN_ANSWERED,
	IN_EVICTABLE, // in pending or overflow
};

struct found {
	struct flow *flow;
	enum flow_table table;
};

static __always_inline void delete_flow(const struct packet_ctx *c, struct found *found)
{
	if (found->table == IN_DIRECT)
		direct_delete(&c->key);
	else if (found->table == IN_ANSWERED)
		delete_answered(c);
	else
		delete_evictable(c);
	found->flow = NULL;
}

// A flow is stale, and is deleted, once it has expired or its interface has a new pod.
static __always_inline void use_unless_stale(const struct packet_ctx *c, struct found *found, struct flow *flow, enum flow_table table)
{
	*found = (struct found){flow, table};
	if (flow && (flow->owner != c->owner || expired(c, flow)))
		delete_flow(c, found);
}

static __always_inline void find_direct(const struct packet_ctx *c, struct found *found)
{
	use_unless_stale(c, found, direct_lookup(&c->key), IN_DIRECT);
}

static __noinline int find_answered(const struct packet_ctx *c, struct found *found)
{
	load_fence(c->key.pod);
	use_unless_stale(c, found, find_in(&answered, &c->key), IN_ANSWERED);
	return 0;
}

static __noinline int find_evictable(const struct packet_ctx *c, struct found *found)
{
	load_fence(c->key.pod);
	use_unless_stale(c, found, find_in(&pending, &c->key) ?: find_in(&overflow, &c->key), IN_EVICTABLE);
	return 0;
}

// find looks up the flow of c->key. A flow that moves is stored anew before it is deleted,
// and the lookups are fenced from each other, so with a second look at answered none is missed.
static __noinline int find(const struct packet_ctx *c, struct found *found)
{
	find_direct(c, found);
	if (!found->flow)
		find_answered(c, found);
	if (!found->flow)
		find_evictable(c, found);
	if (!found->flow)
		find_answered(c, found);
	return 0;
}

// find_opening looks up the flow that a SYN may have opened, ignoring any open connection on its ports.
static __noinline int find_opening(const struct packet_ctx *c, struct found *found)
{
	find_direct(c, found);
	if (!found->flow || is_live(found->flow))
		find_evictable(c, found);
	return 0;
}
