// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The verdict program: it evaluates a pod's packet after destination NAT and before source NAT.
// Every packet through the node comes here, so most must leave at once.
#pragma once

#include "admit.h"
#include "prenat.h"

// needs_verdict is false for the node's own packets, and for those whose flow
// still goes where it went when it was evaluated. Only a packet that conntrack
// calls new, or does not track, can have been sent somewhere else.
static __always_inline bool needs_verdict(__u32 incoming_ifindex, __u32 tag, bool translated_anew)
{
	return incoming_ifindex && (translated_anew || !(tag & TAG_KNOWN));
}

// find_sending_pod finds the pod that sent a packet without a usable tag, if a pod did.
static __noinline bool find_sending_pod(struct packet_ctx *c, bool translated_anew)
{
	struct prenat *tuple = prenat_by_source(&c->packet);
	if (tuple && (translated_anew || !older_than(c, tuple->seen, PRENAT_SECONDS * c->state->hz))) {
		c->key = tuple->key;
		if (load_endpoint(c, tuple->ifindex))
			return true;
	}
	if (!translated_anew)
		return false;
	struct local *local = bpf_map_lookup_elem(&locals, &c->packet.src);
	if (!local || !load_endpoint(c, local->ifindex))
		return false;
	// Nothing shows that it came through the veth, so it must open no flow.
	key_for(&c->key, c->key.pod, &c->packet, EGRESS);
	c->packet.opens = false;
	return true;
}

// follows_flow reports whether the packet is going where its flow was allowed to.
static __noinline bool follows_flow(const struct packet_ctx *c)
{
	if (c->packet.flags == SYN || c->packet.kind == KIND_LATER_FRAGMENT)
		return false;
	struct found found;
	find(c, &found);
	if (!found.flow || (found.flow->cut && !permissive(c)))
		return false;
	const struct query *q = &found.flow->query;
	if (q->direction == INGRESS)
		return c->key.remote_port == c->packet.dport && same_addr(&c->key.remote, &c->packet.dst);
	return q->port == policy_port(&c->packet) && same_addr(&q->peer, &c->packet.dst);
}

// One source can have many flows, so a key found by source may be another's.
static __noinline bool follows_flow_untranslated(struct packet_ctx *c)
{
	struct flow_key by_source = c->key;
	key_for(&c->key, by_source.pod, &c->packet, EGRESS);
	bool known = follows_flow(c);
	c->key = by_source;
	return known;
}

// from_pod drops what is malformed, so a pod's packet has been cut short since.
static __noinline bool admit_malformed(struct packet_ctx *c, __u32 tag)
{
	struct prenat *tuple = array_at(&slots, tag & ~TAG_KNOWN);
	struct local *local = bpf_map_lookup_elem(&locals, &c->packet.src);
	__u32 ifindex = local ? local->ifindex : 0;
	if (tuple && tuple->ifindex && same_addr(&tuple->key.local, &c->packet.src))
		ifindex = tuple->ifindex;
	if (!load_endpoint(c, ifindex))
		return true;
	key_for(&c->key, c->key.pod, &c->packet, EGRESS);
	report_invalid(c, OUTCOME_MALFORMED);
	return c->state->disabled;
}

// Most packets without a tag come from outside, and the last word of the source shows that no pod has sent them.
static __always_inline bool from_outside(__be32 source)
{
	struct packet_ctx c;
	__u64 *last = last_saved(source);
	return last && init_ctx(&c) && older_than(&c, *last, PRENAT_SECONDS * c.state->hz);
}

static __always_inline bool verdict(enum reader reader, void *from, bool ipv4, __u32 tag, bool translated_anew)
{
	struct packet_ctx c = {.dir = EGRESS};
	if (!init_ctx(&c))
		return true;
	(reader == READ_DYNPTR ? parse_dynptr : parse_socket_filter)(from, NULL, ipv4, &c.packet);
	hide_from_verifier(c.packet);
	if (c.packet.kind == KIND_MALFORMED)
		return admit_malformed(&c, tag);
	// from_pod has already decided on these.
	if (c.packet.kind == KIND_ICMP_ERROR || c.packet.kind == KIND_NEIGHBOUR)
		return true;

	struct prenat *tuple = prenat_by_tag(&c, tag);
	if (tuple) {
		c.key = tuple->key;
		free_sender_entry(&c.packet, tag);
		if (!load_endpoint(&c, tuple->ifindex))
			return c.state->disabled;
	} else if (!find_sending_pod(&c, translated_anew) || c.flags & ENDPOINT_BY_ADDRESS || follows_flow_untranslated(&c)) {
		return true;
	}
	bool deferred = tuple && !(tag & TAG_KNOWN);
	if ((!deferred && follows_flow(&c)) || (c.packet.kind == KIND_LATER_FRAGMENT && first_fragment_passed(&c)))
		return true;

	struct query q;
	egress_query(&c, &q);
	bool passed = admit_packet(&c, &q);
	if (!passed && c.packet.fragment && c.packet.kind != KIND_LATER_FRAGMENT)
		save_first_fragment(&c, false);
	return passed;
}
