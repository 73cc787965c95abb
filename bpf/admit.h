// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Packets that belong to no flow: evaluating them, and opening their flows.
#pragma once

#include "flows.h"
#include "fragments.h"

static __always_inline enum stage first_stage(__u8 protocol)
{
	if (has_handshake(protocol))
		return STAGE_HANDSHAKE;
	bool brief = protocol == IPPROTO_UDP || protocol == IPPROTO_ICMP || protocol == IPPROTO_ICMPV6;
	return brief ? STAGE_DATAGRAM : STAGE_OTHER;
}

static __always_inline bool same_query(const struct query *a, const struct query *b)
{
	return a->direction == b->direction && a->port == b->port && a->relation == b->relation &&
	       same_addr(&a->peer, &b->peer);
}

static __noinline int open_flow(const struct packet_ctx *c, const struct query *q, const struct result *r)
{
	struct flow flow = {
		.epoch = r->epoch,
		.opened = c->now,
		.seen = c->now,
		.owner = c->owner,
		.peer_owner = r->peer_owner,
		.query = *q,
		.stage = first_stage(q->protocol),
	};
	if (!has_handshake(q->protocol) && q->direction == EGRESS)
		flow.sent[EGRESS] = SENT_ACK;
	else if (!has_handshake(q->protocol))
		flow.sent[INGRESS] = SENT_ACK;
	put_unanswered(c, &flow);
	return 0;
}

// admit evaluates a packet that belongs to no flow, and opens a flow if the packet
// is of a kind that may. Any other packet could be a reply as well as a request, so it
// passes only if policy allows it, and allows nothing in the other direction.
static __noinline bool admit(const struct packet_ctx *c, const struct query *q)
{
	struct found old = {};
	bool syn = c->packet.flags == SYN;
	if (syn) {
		// An answered flow on the same ports stays until the SYN is accepted.
		find_opening(c, &old);
		if (old.flow && old.flow->stage == STAGE_HANDSHAKE && still_allowed(&c->key, old.flow) &&
		    same_query(&old.flow->query, q)) {
			old.flow->seen = c->now;
			return true;
		}
	}

	struct result r;
	bool allowed = evaluate(c, q, false, &r);
	if (!allowed && !permissive(c)) {
		report(c, OUTCOME_DENIED, q, &r);
		return false;
	}
	if (!c->packet.opens)
		return true;
	if (allowed)
		report(c, OUTCOME_ALLOWED, q, &r);
	if (permissive(c))
		r.epoch = 0;

	if (!syn)
		find(c, &old);
	if (syn || !old.flow) {
		if (old.flow)
			delete_flow(c, &old);
		open_flow(c, q, &r);
	} else if (old.flow->query.direction == EGRESS && q->direction == EGRESS) {
		// kube-proxy has chosen another backend.
		old.flow->query = *q;
		old.flow->peer_owner = r.peer_owner;
		old.flow->cut = false;
		old.flow->epoch = r.epoch;
		old.flow->seen = c->now;
	}
	return true;
}

// Without its first, a fragment passes only where a protocol without ports would.
static __noinline bool admit_orphan(const struct packet_ctx *c, const struct query *original)
{
	struct query q = *original;
	struct result r;
	q.protocol = q.port = 0;
	if (evaluate(c, &q, false, &r) || permissive(c))
		return true;
	report(c, OUTCOME_ORPHAN_FRAGMENT, original, &r);
	return false;
}

static __always_inline bool admit_packet(const struct packet_ctx *c, const struct query *q)
{
	return c->packet.kind == KIND_LATER_FRAGMENT ? admit_orphan(c, q) : admit(c, q);
}

// egress_query builds the query for the destination that the packet has at this hook.
static __always_inline void egress_query(const struct packet_ctx *c, struct query *q)
{
	struct local *local = bpf_map_lookup_elem(&locals, &c->packet.dst);
	*q = (struct query){
		.peer = c->packet.dst,
		.port = policy_port(&c->packet),
		.protocol = c->packet.protocol,
		.direction = EGRESS,
		.relation = local && local->owner == c->owner ? RELATION_SELF : RELATION_PEER,
	};
	hide_from_verifier(*q);
}
