// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The daemon's operations on flows and policy. It runs this program
// instead of writing flows itself, so that each step and its accounting
// happen together, even if the daemon is killed.
#pragma once

#include "flows.h"

enum operation {
	OPERATION_CLOCK, // report the time
	OPERATION_EVALUATE, // evaluate flow.query for the endpoint
	OPERATION_EXPIRE,  // free the flow if it is stale, in the direct table and in answered
	OPERATION_SEED,  // add an answered flow
	OPERATION_MIGRATE, // copy the flow from the former tables to the current
	OPERATION_FIND,  // report the flow
};

struct command {
	__u8 ethernet[16]; // the kernel takes the input for a frame
	__u32 operation;
	__u32 ifindex;
	__u64 now;
	struct result result;
	struct flow flow;
	struct flow_key key;
	__u32 pad;
};

static __always_inline bool migrate(void *table, const struct flow_key *key)
{
	struct flow *flow = lookup(table, FORMER, key);
	return !flow || put_in(table, key, flow, BPF_NOEXIST) || lookup(table, CURRENT, key);
}

static __noinline bool seed(const struct packet_ctx *c, struct __sk_buff *skb)
{
	struct flow flow;
	if (bpf_skb_load_bytes(skb, offsetof(struct command, flow), &flow, sizeof(flow)))
		return false;
	// A flow first seen in mid-course may have been taken for one in the other direction.
	struct found old;
	find(c, &old);
	bool evaluated = old.flow && (old.flow->epoch || old.flow->cut);
	if (old.flow && !evaluated)
		old.flow->query = flow.query;
	if (evaluated || (old.flow && old.table != IN_EVICTABLE && is_live(old.flow)))
		return true;
	flow.owner = c->owner;
	flow.opened = flow.seen = c->now;
	if (!put_answered(c, &flow) && !put_in(&overflow, &c->key, &flow, BPF_NOEXIST))
		return false;
	direct_delete(&c->key);
	return true;
}

static __noinline bool evaluate_command(const struct packet_ctx *c, struct __sk_buff *skb)
{
	struct query q;
	struct result r;
	if (bpf_skb_load_bytes(skb, offsetof(struct command, flow.query), &q, sizeof(q)))
		return false;
	bool allowed = evaluate(c, &q, false, &r);
	return !bpf_skb_store_bytes(skb, offsetof(struct command, result), &r, sizeof(r), 0) && allowed;
}

static __always_inline bool run_command(struct __sk_buff *skb)
{
	struct packet_ctx c = {};
	struct found found;
	__u32 operation, ifindex;
	if (!init_ctx(&c) || bpf_skb_load_bytes(skb, offsetof(struct command, operation), &operation, 4) ||
	    bpf_skb_load_bytes(skb, offsetof(struct command, ifindex), &ifindex, 4) ||
	    bpf_skb_load_bytes(skb, offsetof(struct command, key), &c.key, sizeof(c.key)))
		return false;
	load_endpoint(&c, ifindex); // without an endpoint there is no owner, and its flows are stale

	switch (operation) {
	case OPERATION_CLOCK:
		return !bpf_skb_store_bytes(skb, offsetof(struct command, now), &c.now, sizeof(c.now), 0);
	case OPERATION_EVALUATE:
		return evaluate_command(&c, skb);
	case OPERATION_EXPIRE:
		find_direct(&c, &found);
		find_answered(&c, &found);
		return true;
	case OPERATION_SEED:
		return seed(&c, skb);
	case OPERATION_MIGRATE:
		return migrate(&answered, &c.key) && migrate(&pending, &c.key) && migrate(&overflow, &c.key);
	case OPERATION_FIND:
		find(&c, &found);
		return found.flow && !bpf_skb_store_bytes(skb, offsetof(struct command, flow), found.flow, sizeof(*found.flow), 0);
	default:
		return false;
	}
}
