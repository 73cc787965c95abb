// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// An open flow's life: answered, judged again, closed.
#pragma once

#include "policy.h"
#include "store.h"

// How far from the pod's last acknowledgement a FIN or RST is believed.
#define SEQUENCE_WINDOW (1 << 20)

// review judges a flow again if anything has changed since it last was. It
// may cut the flow, mend a cut one, or end one whose peer's address has moved on.
static __noinline int review(const struct visit *v, struct found *found)
{
	struct flow *flow = found->flow;
	if (!flow || flow->epoch == READ_ONCE(v->state->epoch) || lenient(v))
		return 0;
	struct question q = flow->question;
	struct ruling r;
	bool allowed = judge(v, &q, true, &r);
	if (found->home == SEATED && !seated(&v->key)) {
		found->flow = NULL;
		return 0;
	}
	if (r.peer_owner && flow->peer_owner && r.peer_owner != flow->peer_owner) {
		if (!allowed || q.direction == EGRESS || !has_handshake(q.protocol)) {
			forget(v, found);
			return 0;
		}
		// The new owner may have connected before we heard of it. It has to say so itself.
		if (v->way == EGRESS) {
			found->flow = NULL;
			return 0;
		}
	}
	if (r.peer_owner)
		flow->peer_owner = r.peer_owner;
	if (!allowed && !flow->cut) {
		report(v, OUTCOME_CUT, &q, &r);
		flow->seen = v->now;
	}
	flow->cut = !allowed;
	// Other CPUs trust cut once they see the epoch.
	barrier();
	flow->epoch = r.epoch;
	return 0;
}

static __always_inline bool is_cut(const struct visit *v, const struct flow *flow)
{
	return flow->cut && !lenient(v);
}

// touch is all that an ordinary packet does to an answered flow.
static __always_inline void touch(const struct visit *v, struct flow *flow, enum direction way)
{
	if (flow->seen != v->now) {
		flow->seen = v->now;
		// As in the kernel, an exchange that goes on is more than a query.
		if (flow->stage == STAGE_DATAGRAM && v->packet.protocol == IPPROTO_UDP &&
		    flow->sent[INGRESS] & flow->sent[EGRESS] && older_than(v, flow->opened, 2 * v->state->hz))
			flow->stage = STAGE_STREAM;
	}
	if (way == EGRESS && v->packet.flags & ACK)
		flow->acked = v->packet.ack;
}

// The pod may end its own flows. A stranger who guesses the ports may not.
static __always_inline bool believable(const struct visit *v, const struct flow *flow)
{
	if (v->way == EGRESS || v->packet.protocol != IPPROTO_TCP || !(flow->sent[EGRESS] & SENT_ACK))
		return true;
	return v->packet.seq - flow->acked + SEQUENCE_WINDOW < 2 * SEQUENCE_WINDOW;
}

// advance moves a connection through its stages. After a reset both ends must
// speak again before it counts as established, which they do if it was ignored.
static __always_inline void advance(const struct visit *v, struct flow *flow, __u8 *sent)
{
	__u8 flags = v->packet.flags;
	if (flags & (FIN | RST) && !believable(v, flow))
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
static __noinline int track(const struct visit *v, struct found *found)
{
	struct flow *flow = found->flow;
	if (!flow)
		return 0;
	bool was_live = is_live(flow);
	__u8 *sent = v->way == EGRESS ? &flow->sent[EGRESS] : &flow->sent[INGRESS];
	if (has_handshake(v->packet.protocol))
		advance(v, flow, sent);
	else
		*sent = SENT_ACK;
	touch(v, flow, v->way);

	bool live = is_live(flow);
	if (live && !was_live && found->home == SEATED) {
		note_answer(pod_usage(v));
	} else if (live && found->home == WAITING) {
		if (put_answered(v, flow)) {
			forget_waiting(v);
		} else if (!flow->over_quota) {
			flow->over_quota = true;
			count(OUTCOME_OVER_QUOTA);
		}
	} else if (!live && (found->home == ANSWERED || (found->home == SEATED && flow->challenged))) {
		// A closed connection makes way at once, and lingers for stragglers.
		put_in(&overflow, &v->key, flow, BPF_ANY);
		forget(v, found);
	}
	return 0;
}

// find_for_packet looks up the flow that v's packet continues.
static __always_inline void find_for_packet(const struct visit *v, struct found *found)
{
	if (v->packet.flags == (SYN | ACK)) {
		// The answer to a new SYN proves that an older connection on its ports is over.
		find_opening(v, found);
		if (found->flow && found->flow->stage == STAGE_HANDSHAKE && found->flow->question.direction != v->way) {
			if (found->home == WAITING) {
				vacate(&v->key);
				forget_answered(v);
			}
			return;
		}
	}
	find(v, found);
}
