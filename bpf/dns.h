// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// DNS answers to a pod under a domain-name rule go by way of the daemon, which
// allows their addresses and then sends them on.
#pragma once

#include <linux/pkt_cls.h>

#include "fragments.h"
#include "tables.h"

#define DNS_PORT 53
#define DNS_RELEASED_MARK 0x1a7c0000 // on answers that the daemon sends on
#define DNS_ANSWERS_PER_SECOND 4096  // for one pod, so that it cannot hold up the others
#define DNS_COPIES_PER_SECOND 128    // of those that do not wait for the daemon
#define DNS_CATCH_UP_SECONDS 30      // how long after its lease the daemon still gets copies
#define DNS_FRAGMENT 2               // in a fragment's key, in place of a direction

static __always_inline bool released(const struct __sk_buff *skb)
{
	return skb->mark == DNS_RELEASED_MARK && !skb->ingress_ifindex;
}

enum answer {
	NO_ANSWER,
	ANSWER_ON_FLOW,   // which the pod opened
	ANSWER_FROM_NODE, // whose cache took the query before the verdict, so that the answer opened the flow
};

// Nobody else's packet counts: the daemon's copy of it would be allowed as the node's own.
static __noinline enum answer answers_pod(const struct packet_ctx *c)
{
	const struct packet *p = &c->packet;
	if (p->sport != DNS_PORT || p->flags == SYN || (p->protocol != IPPROTO_UDP && p->protocol != IPPROTO_TCP))
		return NO_ANSWER;
	// The daemon finds the veth by the address.
	struct local *local = bpf_map_lookup_elem(&locals, &p->dst);
	if (!local || local->ifindex != c->ifindex)
		return NO_ANSWER;
	struct flow *flow = direct_lookup(&c->key) ?: find_in(&answered, &c->key);
	flow = flow ?: find_in(&pending, &c->key) ?: find_in(&overflow, &c->key);
	if (!flow)
		return NO_ANSWER;
	if (flow->query.direction == EGRESS)
		return ANSWER_ON_FLOW;
	return flow->query.relation == RELATION_NODE && p->protocol == IPPROTO_UDP ? ANSWER_FROM_NODE : NO_ANSWER;
}

// The daemon's device goes when it dies, and then the copy fails.
static __noinline bool copied_to_daemon(struct __sk_buff *skb, const struct packet_ctx *c)
{
	__u32 limit = c->egress_rules & NAMES_DOMAINS ? DNS_ANSWERS_PER_SECOND : DNS_COPIES_PER_SECOND;
	__u32 tap = c->state->dns_ifindex;
	if (!tap || older_than(c, c->state->dns_lease, DNS_CATCH_UP_SECONDS * c->state->hz))
		return false;
	struct usage *used = pod_usage(c);
	return used && used->dns_answers++ < limit && !bpf_clone_redirect(skb, tap, 0);
}

// A later fragment goes to the daemon if its first did.
static __noinline bool fragment_copied(struct __sk_buff *skb, const struct packet_ctx *c)
{
	struct flow_key key;
	fragment_key(c, &key);
	key.protocol = DNS_FRAGMENT;
	if (c->packet.kind == KIND_LATER_FRAGMENT)
		return bpf_map_lookup_elem(&fragments, &key) && copied_to_daemon(skb, c);
	if (answers_pod(c) && copied_to_daemon(skb, c)) {
		bpf_map_update_elem(&fragments, &key, &c->now, BPF_ANY);
		return true;
	}
	bpf_map_delete_elem(&fragments, &key);
	return false;
}

// held_for_daemon reports whether the daemon has a copy of the packet and will
// deliver it. A daemon that hangs loses its lease.
static __noinline bool held_for_daemon(struct __sk_buff *skb, const struct packet_ctx *c)
{
	if (released(skb))
		return false;
	bool copied = c->packet.fragment ? fragment_copied(skb, c) : answers_pod(c) && copied_to_daemon(skb, c);
	return copied && !c->state->disabled && !older_than(c, c->state->dns_lease, 0);
}

// deliver_to_pod returns the action for a packet that may enter its pod.
static __always_inline int deliver_to_pod(struct __sk_buff *skb, const struct packet_ctx *c)
{
	// A redirect to nowhere frees the packet in silence. A drop is reported to the
	// sender, which then gives up the other fragments or counts a segment as unsent.
	if (c->egress_rules & NAMES_DOMAINS && held_for_daemon(skb, c))
		return bpf_redirect(0, 0);
	// This copy holds nothing up. It names the pod's flows, and shows if queries are avoiding the verdict.
	if (!(c->egress_rules & NAMES_DOMAINS) && c->packet.sport == DNS_PORT && !c->packet.fragment && !released(skb) && answers_pod(c))
		copied_to_daemon(skb, c);
	return TC_ACT_UNSPEC;
}
