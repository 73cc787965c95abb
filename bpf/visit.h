// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// One packet's visit to one hook: what every later step needs to know.
#pragma once

#include "parse.h"

struct visit {
	struct state *state;
	__u64 now;   // in jiffies
	__u32 ifindex;
	// Of its endpoint:
	__u32 flags;
	__u64 owner;
	__u16 bridge_mac[3];
	__u16 egress_rules; // the low bits of the rule set's number

	struct flow_key key;
	__u8 way; // the packet's direction, which need not be its flow's
	struct packet packet;
};

static __always_inline bool begin(struct visit *v)
{
	v->state = array_at(&state, 0);
	v->now = bpf_jiffies64();
	return v->state;
}

// enter copies what it needs of the endpoint, which the daemon may replace at any time.
static __always_inline bool enter(struct visit *v, __u32 ifindex)
{
	v->ifindex = ifindex;
	struct endpoint *endpoint = bpf_map_lookup_elem(&endpoints, &v->ifindex);
	if (endpoint) {
		v->owner = endpoint->owner;
		v->flags = endpoint->flags;
		v->key.pod = endpoint->pod;
		v->egress_rules = endpoint->now[EGRESS];
		__builtin_memcpy(v->bridge_mac, endpoint->bridge_mac, sizeof(v->bridge_mac));
	}
	return endpoint;
}

// A lenient visit tracks flows as usual, and leaves judging them for later.
static __always_inline bool lenient(const struct visit *v)
{
	return v->state->disabled || v->flags & ENDPOINT_LEARNING;
}

// Another CPU may have stamped a later time than this one has read.
static __always_inline bool older_than(const struct visit *v, __u64 stamp, __u32 jiffies)
{
	return (__s64)(v->now - stamp) > (__s64)jiffies;
}

// pod_usage returns the pod's account, with its rates reset once a second.
static __always_inline struct usage *pod_usage(const struct visit *v)
{
	struct usage *used = bpf_map_lookup_elem(&usage, &v->key.pod);
	if (used && older_than(v, used->window, v->state->hz)) {
		used->window = v->now;
		used->unanswered = used->dns_answers = 0;
		used->events[0] = used->events[1] = 0;
	}
	return used;
}
