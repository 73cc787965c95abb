// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// What the daemon asks of the flow tables and of policy. It runs this program
// instead of writing flows itself, so that each step and its bookkeeping
// happen together, even if the daemon is killed.
#pragma once

#include "flows.h"

enum operation {
	OPERATION_CLOCK, // report the time
	OPERATION_JUDGE, // answer flow.question for the endpoint
	OPERATION_REAP,  // free the seated or answered flow if it is void
	OPERATION_SEED,  // add an answered flow
	OPERATION_CARRY, // copy the flow from the former tables to the current
	OPERATION_FIND,  // report the flow
};

struct command {
	__u8 ethernet[16]; // the kernel takes the input for a frame
	__u32 operation;
	__u32 ifindex;
	__u64 now;
	struct ruling ruling;
	struct flow flow;
	struct flow_key key;
	__u32 pad;
};

static __always_inline bool carry(void *table, const struct flow_key *key)
{
	struct flow *flow = lookup(table, FORMER, key);
	return !flow || put_in(table, key, flow, BPF_NOEXIST) || lookup(table, CURRENT, key);
}

static __noinline bool seed(const struct visit *v, struct __sk_buff *skb)
{
	struct flow flow;
	if (bpf_skb_load_bytes(skb, offsetof(struct command, flow), &flow, sizeof(flow)))
		return false;
	// A flow first seen in mid-course may have been taken for one in the other direction.
	struct found old;
	find(v, &old);
	if (old.flow && !old.flow->epoch)
		old.flow->question = flow.question;
	if (old.flow && (old.flow->epoch || (old.home != WAITING && is_live(old.flow))))
		return true;
	flow.owner = v->owner;
	flow.opened = flow.seen = v->now;
	if (!put_answered(v, &flow) && !put_in(&overflow, &v->key, &flow, BPF_NOEXIST))
		return false;
	vacate(&v->key);
	return true;
}

static __noinline bool answer(const struct visit *v, struct __sk_buff *skb)
{
	struct question q;
	struct ruling r;
	if (bpf_skb_load_bytes(skb, offsetof(struct command, flow.question), &q, sizeof(q)))
		return false;
	bool allowed = judge(v, &q, false, &r);
	return !bpf_skb_store_bytes(skb, offsetof(struct command, ruling), &r, sizeof(r), 0) && allowed;
}

static __always_inline bool obey(struct __sk_buff *skb)
{
	struct visit v = {};
	struct found found;
	__u32 operation, ifindex;
	if (!begin(&v) || bpf_skb_load_bytes(skb, offsetof(struct command, operation), &operation, 4) ||
	    bpf_skb_load_bytes(skb, offsetof(struct command, ifindex), &ifindex, 4) ||
	    bpf_skb_load_bytes(skb, offsetof(struct command, key), &v.key, sizeof(v.key)))
		return false;
	enter(&v, ifindex); // without an endpoint there is no owner, and its flows are void

	switch (operation) {
	case OPERATION_CLOCK:
		return !bpf_skb_store_bytes(skb, offsetof(struct command, now), &v.now, sizeof(v.now), 0);
	case OPERATION_JUDGE:
		return answer(&v, skb);
	case OPERATION_REAP:
		find_seated(&v, &found);
		find_answered(&v, &found);
		return true;
	case OPERATION_SEED:
		return seed(&v, skb);
	case OPERATION_CARRY:
		return carry(&answered, &v.key) && carry(&pending, &v.key) && carry(&overflow, &v.key);
	case OPERATION_FIND:
		find(&v, &found);
		return found.flow && !bpf_skb_store_bytes(skb, offsetof(struct command, flow), found.flow, sizeof(*found.flow), 0);
	default:
		return false;
	}
}
