// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Where flows are kept, and whose quota they count against.
#pragma once

#include "events.h"
#include "seats.h"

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

static __always_inline bool expired(const struct visit *v, const struct flow *flow)
{
	// Nothing can close a connection that is cut, so it must not hold its quota for days.
	enum stage stage = flow->cut && flow->stage == STAGE_ESTABLISHED ? STAGE_HALF_CLOSED : flow->stage;
	return older_than(v, flow->seen, v->state->timeouts[stage % STAGES]);
}

// Both ends have spoken, and the connection has not closed.
static __always_inline bool is_live(const struct flow *flow)
{
	return flow->sent[INGRESS] & flow->sent[EGRESS] & SENT_ACK && flow->stage != STAGE_CLOSED;
}

static __always_inline void charge(const struct visit *v, struct usage *used, __s64 flows)
{
	__sync_fetch_and_add(&v->state->flows, flows);
	if (used)
		__sync_fetch_and_add(&used->flows, flows);
}

static __noinline int forget_answered(const struct visit *v)
{
	if (delete_from(&answered, &v->key))
		charge(v, pod_usage(v), -1);
	return 0;
}

static __noinline int forget_waiting(const struct visit *v)
{
	delete_from(&pending, &v->key);
	delete_from(&overflow, &v->key);
	return 0;
}

// make_room reports whether a seat can be taken. A closed connection gives its
// seat up, and lingers for stragglers in the overflow table.
static __always_inline bool make_room(const struct visit *v, const struct seat *seat)
{
	if (!seat->key.pod || expired(v, &seat->flow))
		return true;
	bool closed = seat->flow.stage == STAGE_CLOSED || seat->flow.stage == STAGE_RESET;
	return closed && put_in(&overflow, &seat->key, &seat->flow, BPF_ANY);
}

// A seat hides the tables' flows of its key, which it must not do to an open connection.
static __always_inline bool put_seated(const struct visit *v, const struct usage *used, const struct flow *flow)
{
	__u32 number = seat_number(&v->key);
	struct seat *seat = array_at(&seats, number);
	if (!seat || number >= v->state->open_seats || (used->flows && find_in(&answered, &v->key)))
		return false;
	bool taken = claim(&seat->claims) && make_room(v, seat);
	if (taken)
		occupy(seat, &v->key, flow);
	release(&seat->claims);
	return taken;
}

// put_waiting stores a flow that has had no answer. A pod that makes many of those
// gets the overflow table, so that it takes neither the seats nor the flows of calm pods.
static __always_inline void put_waiting(const struct visit *v, const struct flow *flow)
{
	struct flow *sitting = seated(&v->key);
	if (sitting)
		sitting->challenged = true;
	struct usage *used = pod_usage(v);
	if (!used || used->unanswered >= (__s32)v->state->pending_share) {
		put_in(&overflow, &v->key, flow, BPF_ANY);
		return;
	}
	used->unanswered++;
	if (!put_seated(v, used, flow))
		put_in(&pending, &v->key, flow, BPF_ANY);
}

static __always_inline void note_answer(struct usage *used)
{
	if (used && used->unanswered > 0)
		used->unanswered--;
}

// put_answered stores a flow where nothing evicts it, if its pod has room.
// The last part of the table is kept for pods that have few flows.
static __noinline bool put_answered(const struct visit *v, const struct flow *flow)
{
	struct usage *used = pod_usage(v);
	if (!used || used->flows >= v->state->pod_quota)
		return false;
	if (v->state->flows >= v->state->crowded && used->flows >= v->state->pod_reserve)
		return false;
	if (!put_in(&answered, &v->key, flow, BPF_NOEXIST))
		return find_in(&answered, &v->key); // another CPU was first
	charge(v, used, 1);
	note_answer(used);
	return true;
}

enum home {
	SEATED,
	ANSWERED,
	WAITING, // in pending or overflow
};

struct found {
	struct flow *flow;
	enum home home;
};

static __always_inline void forget(const struct visit *v, struct found *found)
{
	if (found->home == SEATED)
		vacate(&v->key);
	else if (found->home == ANSWERED)
		forget_answered(v);
	else
		forget_waiting(v);
	found->flow = NULL;
}

// A flow is void once it has expired, or if its interface has a new pod.
static __always_inline void take_unless_void(const struct visit *v, struct found *found, struct flow *flow, enum home home)
{
	*found = (struct found){flow, home};
	if (flow && (flow->owner != v->owner || expired(v, flow)))
		forget(v, found);
}

static __always_inline void find_seated(const struct visit *v, struct found *found)
{
	take_unless_void(v, found, seated(&v->key), SEATED);
}

static __noinline int find_answered(const struct visit *v, struct found *found)
{
	take_unless_void(v, found, find_in(&answered, &v->key), ANSWERED);
	return 0;
}

static __noinline int find_waiting(const struct visit *v, struct found *found)
{
	take_unless_void(v, found, find_in(&pending, &v->key) ?: find_in(&overflow, &v->key), WAITING);
	return 0;
}

// find looks up v's flow. A flow that moves is stored anew before it is
// deleted, so a second look at the first table cannot miss it.
static __noinline int find(const struct visit *v, struct found *found)
{
	find_seated(v, found);
	if (!found->flow)
		find_answered(v, found);
	if (!found->flow)
		find_waiting(v, found);
	if (!found->flow)
		find_answered(v, found);
	return 0;
}

// find_opening looks up the flow that a SYN may have opened, past any open connection on its ports.
static __noinline int find_opening(const struct visit *v, struct found *found)
{
	find_seated(v, found);
	if (!found->flow || is_live(found->flow))
		find_waiting(v, found);
	return 0;
}
