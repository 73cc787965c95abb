// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Matching a packet against the flow tables: the parts that all hooks share.
#pragma once

#include "admit.h"

enum flow_match {
	NO_FLOW,
	FLOW_ALLOWED,
	FLOW_CUT,
};

// An error belongs to the flow that it quotes, if it goes to that packet's sender.
// Each reader gets a function, so that the quoted packet is off the stack before the flow is evaluated.
#define KEY_FOR_QUOTED(name, parser)                                                        \
	static __noinline bool name(void *from, struct packet_ctx *c)                       \
	{                                                                                   \
		struct packet quoted = {};                                                  \
		parser(from, &c->packet, is_ipv4(&c->packet.src), &quoted);                 \
		hide_from_verifier(quoted);                                                 \
		if (quoted.kind != KIND_PLAIN || !same_addr(&quoted.src, &c->packet.dst))   \
			return false;                                                       \
		key_for(&c->key, c->key.pod, &quoted, !c->dir);                             \
		hide_from_verifier(c->key);                                                 \
		return true;                                                                \
	}

KEY_FOR_QUOTED(quoted_tc, parse_tc)
KEY_FOR_QUOTED(quoted_socket_filter, parse_socket_filter)
KEY_FOR_QUOTED(quoted_dynptr, parse_dynptr)

// match_quoted looks up the quoted packet's flow, and gives c the error's own key again.
static __noinline enum flow_match match_quoted(struct packet_ctx *c)
{
	struct found found;
	find(c, &found);
	bool cut = reevaluate(c, &found);
	key_for(&c->key, c->key.pod, &c->packet, c->dir);
	hide_from_verifier(c->key);
	return found.flow && !cut ? FLOW_ALLOWED : NO_FLOW;
}

static __always_inline enum flow_match match_icmp_error(enum reader reader, void *from, struct packet_ctx *c)
{
	bool quotes = (reader == READ_TC ? quoted_tc : reader == READ_DYNPTR ? quoted_dynptr : quoted_socket_filter)(from, c);
	return quotes ? match_quoted(c) : NO_FLOW;
}
