// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Connection tracking: a flow's stages, and its evaluation after a policy change.
#pragma once

#include "policy.h"
#include "tables.h"

// A FIN or RST from outside counts only this close to the pod's last acknowledgement.
#define SEQUENCE_WINDOW (1 << 20)

// changes.go has the same hash.
static __always_inline __u32 peer_index(const struct addr *peer)
{
	const __u64 *half = (const void *)peer;
	return (half[0] * GOLDEN ^ half[1]) * GOLDEN >> (64 - PEER_BITS);
}

// still_allowed reports whether neither of a flow's ends has changed since policy allowed it.
static __always_inline bool still_allowed(const struct flow_key *key, const struct flow *flow)
{
	const struct marks *changed = array_at(&changes, 0);
	if (!changed)
		return false;
	__u64 epoch = READ_ONCE(flow->epoch);
	__s64 margins = (epoch - READ_ONCE(changed->pods[key->pod % (1 << POD_BITS)])) |
			(epoch - READ_ONCE(changed->peers[peer_index(&flow->query.peer)]));
	return margins >= 0 && !flow->cut;
}

// reevaluate evaluates a flow again if one of its ends has changed since it last was. It may cut
// the flow, restore a cut one, or delete one whose peer's address has a new owner.
// It reports whether the flow is cut.
//
// CPUs may store cut and epoch in any order, and from different evaluations. So each stands
// alone: an epoch is stored only if it allowed the flow, a cut flow is evaluated for every
// packet, and the caller acts on this CPU's own result.
static __noinline bool reevaluate(const struct packet_ctx *c, struct found *found)
{
	struct flow *flow = found->flow;
	if (!flow || still_allowed(&c->key, flow) || permissive(c))
		return false;
	struct query q = flow->query;
	struct result r;
	bool allowed = evaluate(c, &q, true, &r);
	if (found->table == IN_DIRECT && !direct_lookup(&c->key)) {
		found->flow = NULL;
		return false;
	}
	if (r.peer_owner && flow->peer_owner && r.peer_owner != flow->peer_owner) {
		if (!allowed || q.direction == EGRESS || !has_handshake(q.protocol)) {
			delete_flow(c, found);
			return false;
		}
		// The new owner may have opened this connection before the node learned of it.
		// Only a packet from it proves that.
		if (c->dir == EGRESS) {
			found->flow = NULL;
			return false;
		}
	}
	if (r.peer_owner)
		flow->peer_owner = r.peer_owner;
	if (!allowed && !flow->cut) {
		report(c, OUTCOME_CUT, &q, &r);
		flow->seen = c->now;
	} else if (!allowed && c->flags & ENDPOINT_REJECTS && !(c->packet.flags & RST)) {
		report(c, OUTCOME_STILL_CUT, &q, &r);
	}
	flow->cut = !allowed;
	if (allowed)
		WRITE_ONCE(flow->epoch, r.epoch);
	return !allowed;
}

// touch updates an answered flow for a packet that does not change its stage.
static __always_inline void touch(const struct packet_ctx *c, struct flow *flow, enum direction dir)
{
	if (flow->seen != c->now) {
		flow->seen = c->now;
		// As in conntrack, UDP that is still in use after two seconds gets the longer timeout.
		if (flow->stage == STAGE_DATAGRAM && c->packet.protocol == IPPROTO_UDP &&
		    flow->sent[INGRESS] & flow->sent[EGRESS] && older_than(c, flow->opened, 2 * c->state->hz))
			flow->stage = STAGE_STREAM;
	}
	if (dir == EGRESS && c->packet.flags & ACK)
		flow->acked = c->packet.ack;
}

// may_close keeps a sender that has only guessed the ports from ending a connection.
static __always_inline bool may_close(const struct packet_ctx *c, const struct flow *flow)
{
	if (c->dir == EGRESS || c->packet.protocol != IPPROTO_TCP || !(flow->sent[EGRESS] & SENT_ACK))
		return true;
	return c->packet.seq - flow->acked + SEQUENCE_WINDOW < 2 * SEQUENCE_WINDOW;
}

// advance moves a connection through its stages. After a reset it is established
// again once both ends have acknowledged, as they do if they ignored the reset.
static __always_inline void advance(const struct packet_ctx *c, struct flow *flow, __u8 *sent)
{
	__u8 flags = c->packet.flags;
	if (flags & (FIN | RST) && !may_close(c, flow))
		return;
	if (flags & RST) {
		flow->sent[INGRESS] = flow->sent[EGRESS] = 0;
		flow->stage = STAGE_RESET;
		return;
	}
	*sent |= (flags & ACK ? SENT_ACK : 0) | (flags & FIN ? SENT_FIN : 0);
	__u8 both = flow->sent[INGRESS] & flow->sent[EGRESS], either = flow->sent[INGRESS] | flow->sent[EGRESS];
	if (both & SENT_FIN)
		flow->stage = STAGE_CLOSED;
	else if (both & SENT_ACK)
		flow->stage = either & SENT_FIN ? STAGE_HALF_CLOSED : STAGE_ESTABLISHED;
}

// track records a packet in its flow, and moves the flow to the table where it now belongs.
static __noinline int track(const struct packet_ctx *c, struct found *found)
{
	struct flow *flow = found->flow;
	if (!flow)
		return 0;
	bool was_live = is_live(flow);
	__u8 *sent = c->dir == EGRESS ? &flow->sent[EGRESS] : &flow->sent[INGRESS];
	if (has_handshake(c->packet.protocol))
		advance(c, flow, sent);
	else
		*sent = SENT_ACK;
	touch(c, flow, c->dir);

	bool live = is_live(flow);
	if (live && !was_live && found->table == IN_DIRECT) {
		count_answer(pod_usage(c));
	} else if (live && found->table == IN_EVICTABLE) {
		if (put_answered(c, flow)) {
			delete_evictable(c);
		} else if (!flow->over_quota) {
			flow->over_quota = true;
			count(OUTCOME_OVER_QUOTA);
		}
	} else if (!live && (found->table == IN_ANSWERED || (found->table == IN_DIRECT && flow->superseded))) {
		// A closed connection frees its place at once. Its late packets find it in overflow.
		put_in(&overflow, &c->key, flow, BPF_ANY);
		delete_flow(c, found);
	}
	return 0;
}

// find_for_packet looks up the flow that the packet continues.
static __always_inline void find_for_packet(const struct packet_ctx *c, struct found *found)
{
	if (c->packet.flags == (SYN | ACK)) {
		// The answer to a new SYN proves that an older connection on its ports is over.
		find_opening(c, found);
		if (found->flow && found->flow->stage == STAGE_HANDSHAKE && found->flow->query.direction != c->dir) {
			if (found->table == IN_EVICTABLE) {
				direct_delete(&c->key);
				delete_answered(c);
			}
			return;
		}
	}
	find(c, found);
}
