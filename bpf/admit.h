// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Packets that no flow vouches for: judging them, and opening their flows.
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

static __always_inline bool same_question(const struct question *a, const struct question *b)
{
	return a->direction == b->direction && a->port == b->port && a->relation == b->relation &&
	       same_addr(&a->peer, &b->peer);
}

static __noinline int open_flow(const struct visit *v, const struct question *q, const struct ruling *r)
{
	struct flow flow = {
		.epoch = r->epoch,
		.opened = v->now,
		.seen = v->now,
		.owner = v->owner,
		.peer_owner = r->peer_owner,
		.question = *q,
		.stage = first_stage(q->protocol),
	};
	if (!has_handshake(q->protocol) && q->direction == EGRESS)
		flow.sent[EGRESS] = SENT_ACK;
	else if (!has_handshake(q->protocol))
		flow.sent[INGRESS] = SENT_ACK;
	put_waiting(v, &flow);
	return 0;
}

// admit judges a packet that no flow vouches for, and opens a flow if it is
// of a kind that may. Any other packet could be a reply as well as a request,
// so it passes on its own merits and earns nothing for the other direction.
static __noinline bool admit(const struct visit *v, const struct question *q)
{
	struct found old = {};
	bool syn = v->packet.flags == SYN;
	if (syn) {
		// An answered flow on the same ports stays until the SYN is accepted.
		find_opening(v, &old);
		if (old.flow && old.flow->stage == STAGE_HANDSHAKE && !old.flow->cut &&
		    old.flow->epoch == READ_ONCE(v->state->epoch) && same_question(&old.flow->question, q)) {
			old.flow->seen = v->now;
			return true;
		}
	}

	struct ruling r;
	bool allowed = judge(v, q, false, &r);
	if (!allowed && !lenient(v)) {
		report(v, OUTCOME_DENIED, q, &r);
		return false;
	}
	if (!v->packet.opens)
		return true;
	if (allowed)
		report(v, OUTCOME_ALLOWED, q, &r);
	if (lenient(v))
		r.epoch = 0;

	if (!syn)
		find(v, &old);
	if (syn || !old.flow) {
		if (old.flow)
			forget(v, &old);
		open_flow(v, q, &r);
	} else if (old.flow->question.direction == EGRESS && q->direction == EGRESS) {
		// kube-proxy has chosen another backend.
		old.flow->question = *q;
		old.flow->peer_owner = r.peer_owner;
		old.flow->cut = false;
		old.flow->epoch = r.epoch;
		old.flow->seen = v->now;
	}
	return true;
}

// Without its first, a fragment passes only where a protocol without ports would.
static __noinline bool admit_orphan(const struct visit *v, const struct question *asked)
{
	struct question q = *asked;
	struct ruling r;
	q.protocol = q.port = 0;
	if (judge(v, &q, false, &r) || lenient(v))
		return true;
	report(v, OUTCOME_ORPHAN_FRAGMENT, asked, &r);
	return false;
}

static __always_inline bool admit_packet(const struct visit *v, const struct question *q)
{
	return v->packet.kind == KIND_LATER_FRAGMENT ? admit_orphan(v, q) : admit(v, q);
}

// ask_egress asks about the destination that the packet has at this hook.
static __always_inline void ask_egress(const struct visit *v, struct question *q)
{
	struct local *local = bpf_map_lookup_elem(&locals, &v->packet.dst);
	*q = (struct question){
		.peer = v->packet.dst,
		.port = policy_port(&v->packet),
		.protocol = v->packet.protocol,
		.direction = EGRESS,
		.relation = local && local->owner == v->owner ? RELATION_SELF : RELATION_PEER,
	};
	blur(*q);
}
