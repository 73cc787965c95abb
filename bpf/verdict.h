// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The verdict on a pod's packet, after destination NAT and before source NAT.
// Every packet through the node comes here, so most must leave at once.
#pragma once

#include "admit.h"
#include "sender.h"

// needs_verdict is false for the node's own packets, and for those whose flow
// still goes where it went when it was judged. Only a packet that conntrack
// calls new, or does not track, can have been sent somewhere else.
static __always_inline bool needs_verdict(__u32 incoming_ifindex, __u32 tag, bool translated_anew)
{
	return incoming_ifindex && (translated_anew || !(tag & TAG_KNOWN));
}

// trace_back finds the pod that sent a packet which has no slot, if a pod did.
static __noinline bool trace_back(struct visit *v, bool translated_anew)
{
	struct origin *origin = recall_by_source(&v->packet);
	if (origin && (translated_anew || !older_than(v, origin->seen, HANDOFF_SECONDS * v->state->hz))) {
		v->key = origin->key;
		if (enter(v, origin->ifindex))
			return true;
	}
	if (!translated_anew)
		return false;
	struct local *local = bpf_map_lookup_elem(&locals, &v->packet.src);
	if (!local || !enter(v, local->ifindex))
		return false;
	// Nothing shows that it came through the veth, so it must open no flow.
	key_for(&v->key, v->key.pod, &v->packet, EGRESS);
	v->packet.opens = false;
	return true;
}

// on_course reports whether the packet is going where its flow was allowed to.
static __noinline bool on_course(const struct visit *v)
{
	if (v->packet.flags == SYN || v->packet.kind == KIND_LATER_FRAGMENT)
		return false;
	struct found found;
	find(v, &found);
	if (!found.flow || is_cut(v, found.flow))
		return false;
	const struct question *q = &found.flow->question;
	if (q->direction == INGRESS)
		return v->key.remote_port == v->packet.dport && same_addr(&v->key.remote, &v->packet.dst);
	if (q->port != policy_port(&v->packet) || !same_addr(&q->peer, &v->packet.dst))
		return false;
	// If conntrack had forgotten it, it comes back from a new port, and needs a new flow.
	if (q->relation == RELATION_SELF)
		leave_hairpin(v, q, HAIRPIN_SEEN);
	return true;
}

// One source can have many flows, so a key found by source may be another's.
static __noinline bool on_course_as_seen(struct visit *v)
{
	struct flow_key recalled = v->key;
	key_for(&v->key, recalled.pod, &v->packet, EGRESS);
	bool known = on_course(v);
	v->key = recalled;
	return known;
}

// from_pod drops what is malformed, so a pod's packet has been cut short since.
static __noinline bool admit_malformed(struct visit *v, __u32 tag)
{
	struct origin *slot = array_at(&slots, tag & ~TAG_KNOWN);
	struct local *local = bpf_map_lookup_elem(&locals, &v->packet.src);
	__u32 ifindex = local ? local->ifindex : 0;
	if (slot && slot->ifindex && same_addr(&slot->key.local, &v->packet.src))
		ifindex = slot->ifindex;
	if (!enter(v, ifindex))
		return true;
	key_for(&v->key, v->key.pod, &v->packet, EGRESS);
	report_unjudged(v, OUTCOME_MALFORMED);
	return v->state->disabled;
}

// Most packets without a tag come from outside, and the last word of the source shows that no pod has sent them.
static __always_inline bool from_outside(__be32 source)
{
	struct visit v;
	__u64 *last = last_origin(source);
	return last && begin(&v) && older_than(&v, *last, HANDOFF_SECONDS * v.state->hz);
}

static __always_inline bool verdict(enum reader reader, void *from, bool ipv4, __u32 tag, bool translated_anew)
{
	struct visit v = {.way = EGRESS};
	if (!begin(&v))
		return true;
	(reader == READ_DYNPTR ? parse_dynptr : parse_socket_filter)(from, NULL, ipv4, &v.packet);
	blur(v.packet);
	if (v.packet.kind == KIND_MALFORMED)
		return admit_malformed(&v, tag);
	// from_pod has had the last word on these.
	if (v.packet.kind == KIND_ICMP_ERROR || v.packet.kind == KIND_NEIGHBOUR)
		return true;

	struct origin *slot = recall_slot(&v, tag);
	if (slot) {
		v.key = slot->key;
		discard_note(&v.packet, tag);
		if (!enter(&v, slot->ifindex))
			return v.state->disabled;
	} else if (!trace_back(&v, translated_anew) || on_course_as_seen(&v)) {
		return true;
	}
	bool deferred = slot && !(tag & TAG_KNOWN);
	if ((!deferred && on_course(&v)) || (v.packet.kind == KIND_LATER_FRAGMENT && first_fragment_passed(&v)))
		return true;

	struct question q;
	ask_egress(&v, &q);
	bool passed = admit_packet(&v, &q);
	if (passed && q.relation == RELATION_SELF)
		leave_hairpin(&v, &q, HAIRPIN_SEEN);
	if (!passed && v.packet.fragment && v.packet.kind != KIND_LATER_FRAGMENT)
		note_first_fragment(&v, false);
	return passed;
}
