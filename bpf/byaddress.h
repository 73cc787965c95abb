// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Enforcement for a pod that has no hooks on a veth, wherever its addresses cross the node.
//
// The verdict program does the work of from_pod and to_pod. It runs between destination
// and source NAT, where both directions of a connection show its true ends. So such a
// pod's flows are keyed by a Service's backend, and need no pre-NAT tuple.
#pragma once

#include "match.h"

static __always_inline bool any_by_address(void)
{
	const struct state *shared = array_at(&state, 0);
	return shared && shared->by_address;
}

// load_by_address reports whether such a pod sends (EGRESS) or receives (INGRESS) the packet, and prepares c for it.
static __noinline bool load_by_address(struct packet_ctx *c, enum direction dir)
{
	struct local *local = bpf_map_lookup_elem(&locals, dir == EGRESS ? &c->packet.src : &c->packet.dst);
	if (!local || !load_endpoint(c, local->ifindex) || !(c->flags & ENDPOINT_BY_ADDRESS))
		return false;
	c->dir = dir;
	key_for(&c->key, c->key.pod, &c->packet, dir);
	hide_from_verifier(c->key);
	return true;
}

// An ipvlan pod's packets have no incoming interface either, so the source must be no pod's.
static __noinline int query_by_address(const struct packet_ctx *c, struct query *q)
{
	struct local *local = bpf_map_lookup_elem(&locals, &c->key.remote);
	*q = (struct query){
		.peer = c->key.remote,
		.port = policy_port(&c->packet),
		.protocol = c->packet.protocol,
		.direction = c->dir,
	};
	if (local && local->owner == c->owner)
		q->relation = RELATION_SELF;
	else if (!local && c->dir == INGRESS && !c->incoming)
		q->relation = RELATION_NODE;
	hide_from_verifier(*q);
	return 0;
}

static __noinline enum flow_match match_flow_by_address(const struct packet_ctx *c)
{
	if (c->packet.flags == SYN)
		return NO_FLOW;
	struct found found;
	find_for_packet(c, &found);
	if (reevaluate(c, &found)) {
		if (c->dir == INGRESS && !c->incoming && c->packet.flags & RST)
			return NO_FLOW; // it may be the daemon's refusal
		count(OUTCOME_DENIED);
		return FLOW_CUT;
	}
	// The node's flow does not serve another sender with the node's address.
	if (!found.flow || (found.flow->query.relation == RELATION_NODE && c->dir == INGRESS && c->incoming))
		return NO_FLOW;
	track(c, &found);
	return FLOW_ALLOWED;
}

// check_by_address reports whether the pod at one end of the packet, if it is enforced by address, allows it.
static __always_inline bool check_by_address(enum reader reader, void *from, struct packet_ctx *c, enum direction dir)
{
	if (!load_by_address(c, dir))
		return true;
	enum flow_match match;
	switch (c->packet.kind) {
	case KIND_MALFORMED:
		report_invalid(c, OUTCOME_MALFORMED);
		return c->state->disabled;
	case KIND_NEIGHBOUR:
		return true;
	case KIND_ROUTER:
		match = dir == INGRESS ? FLOW_ALLOWED : NO_FLOW;
		break;
	case KIND_LATER_FRAGMENT:
		match = first_fragment_passed(c) ? FLOW_ALLOWED : NO_FLOW;
		break;
	case KIND_ICMP_ERROR:
		match = match_icmp_error(reader, from, c);
		break;
	default:
		match = match_flow_by_address(c);
	}
	bool passed = match == FLOW_ALLOWED;
	if (match == NO_FLOW) {
		struct query q;
		query_by_address(c, &q);
		passed = admit_packet(c, &q);
	}
	if (c->packet.fragment && c->packet.kind != KIND_LATER_FRAGMENT)
		save_first_fragment(c, passed);
	return passed;
}

// verdict_by_address parses the packet afresh, since verdict leaves most packets unparsed.
static __always_inline bool verdict_by_address(enum reader reader, void *from, bool ipv4, __u32 incoming)
{
	struct packet_ctx c = {.incoming = incoming};
	if (!init_ctx(&c))
		return true;
	(reader == READ_DYNPTR ? parse_dynptr : parse_socket_filter)(from, NULL, ipv4, &c.packet);
	hide_from_verifier(c.packet);
	return check_by_address(reader, from, &c, EGRESS) && check_by_address(reader, from, &c, INGRESS);
}
