// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The packet context: what every step needs to know about one packet at one hook.
#pragma once

#include "parse.h"

struct packet_ctx {
	struct state *state;
	__u64 now;   // in jiffies
	__u32 ifindex;
	// Of its endpoint:
	__u32 flags;
	__u64 owner;
	__u16 bridge_mac[3];
	__u16 egress_rules; // the low bits of the rule set's number

	struct flow_key key;
	__u8 dir; // the packet's direction, which need not be its flow's
	struct packet packet;
	__u32 incoming; // the interface by which the packet entered the node
};

static __always_inline bool init_ctx(struct packet_ctx *c)
{
	c->state = array_at(&state, 0);
	c->now = bpf_jiffies64();
	return c->state;
}

// load_endpoint copies what it needs of the endpoint, which the daemon may replace at any time.
static __always_inline bool load_endpoint(struct packet_ctx *c, __u32 ifindex)
{
	c->ifindex = ifindex;
	struct endpoint *endpoint = bpf_map_lookup_elem(&endpoints, &c->ifindex);
	if (endpoint) {
		c->owner = endpoint->owner;
		c->flags = endpoint->flags;
		c->key.pod = endpoint->pod;
		c->egress_rules = endpoint->now[EGRESS];
		__builtin_memcpy(c->bridge_mac, endpoint->bridge_mac, sizeof(c->bridge_mac));
	}
	return endpoint;
}

// In permissive mode flows are tracked as usual, but nothing is denied. They are evaluated again afterwards.
static __always_inline bool permissive(const struct packet_ctx *c)
{
	return c->state->disabled || c->flags & ENDPOINT_LEARNING;
}

// Another CPU may have stamped a later time than this one has read.
static __always_inline bool older_than(const struct packet_ctx *c, __u64 stamp, __u32 jiffies)
{
	return (__s64)(c->now - stamp) > (__s64)jiffies;
}

// pod_usage returns the pod's counters, with its rates reset once a second.
static __always_inline struct usage *pod_usage(const struct packet_ctx *c)
{
	__u32 pod = c->key.pod;
	struct usage *used = bpf_map_lookup_elem(&usage, &pod);
	if (used && older_than(c, used->window, c->state->hz)) {
		used->window = c->now;
		used->unanswered = used->dns_answers = 0;
		used->events[0] = used->events[1] = 0;
	}
	return used;
}
