// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Counters and events. Neither can hold a packet up or change its fate.
#pragma once

#include "context.h"

static __always_inline void count(enum outcome outcome)
{
	__u64 *counter = array_at(&counters, outcome);
	if (counter)
		++*counter;
}

// A pod has so many events a second of each kind, however busy the node is.
#define FEW_EVENTS 4

// node_has_events holds back a flood at many pods until the daemon has lowered event_rate.
static __always_inline bool node_has_events(const struct packet_ctx *c)
{
	if (older_than(c, c->state->event_window, c->state->hz)) {
		c->state->event_window = c->now;
		c->state->node_events = 0;
	}
	if (c->state->node_events >= c->state->node_event_rate)
		return false;
	c->state->node_events++;
	return true;
}

// report counts an outcome and sends its event. Each pod has one budget for
// drops and one for the rest, so that a flood hides little but itself.
static __noinline int report(const struct packet_ctx *c, enum outcome outcome, const struct query *query,
			     const struct result *result)
{
	if (outcome != OUTCOME_STILL_CUT)
		count(outcome);
	struct usage *used = pod_usage(c);
	struct event *event = NULL;
	if (used) {
		__u32 *spent = outcome == OUTCOME_ALLOWED ? &used->events[1] : &used->events[0];
		if (*spent < c->state->event_rate && (*spent < FEW_EVENTS || node_has_events(c))) {
			++*spent;
			event = bpf_ringbuf_reserve(&events, sizeof(*event), 0);
		}
	}
	if (!event) {
		if (outcome != OUTCOME_STILL_CUT)
			count(OUTCOME_EVENTS_LOST);
		return 0;
	}
	event->time = bpf_ktime_get_ns();
	event->result = *result;
	event->query = *query;
	event->key = c->key;
	event->outcome = outcome;
	event->seq = c->packet.seq;
	event->ack = c->packet.ack;
	event->incoming = c->incoming;
	event->flags = c->packet.flags;
	event->dir = c->dir;
	// Of ICMP, only an echo request is answered.
	bool denied = outcome == OUTCOME_DENIED || outcome == OUTCOME_CUT || outcome == OUTCOME_STILL_CUT;
	event->reject = denied && c->flags & ENDPOINT_REJECTS && c->packet.kind == KIND_PLAIN &&
			(c->packet.opens || has_handshake(c->packet.protocol));
	// Otherwise the daemon polls: waking it would cost the packet more than all the rest.
	bpf_ringbuf_submit(event, event->reject ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
	return 0;
}

// report_invalid is for a drop that no rule decided.
static __noinline int report_invalid(const struct packet_ctx *c, enum outcome outcome)
{
	struct query query = {
		.peer = c->key.remote,
		.port = policy_port(&c->packet),
		.protocol = c->packet.protocol,
		.direction = c->dir,
	};
	struct result result = {.enforced = NO_DECISION, .audited = NO_DECISION};
	return report(c, outcome, &query, &result);
}
