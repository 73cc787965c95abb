// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// A later fragment has no ports, so it shares the fate of its first.
#pragma once

#include "context.h"

#define FRAGMENT_SECONDS 60

// The protocol is left out: after IPv6 options, only the first fragment knows it.
static __always_inline void fragment_key(const struct packet_ctx *c, struct flow_key *key)
{
	*key = (struct flow_key){
		.pod = c->key.pod,
		.local = c->packet.src,
		.remote = c->packet.dst,
		.local_port = c->packet.fragment_id >> 16,
		.remote_port = c->packet.fragment_id,
		.protocol = c->dir,
	};
}

static __noinline int save_first_fragment(const struct packet_ctx *c, bool passed)
{
	struct flow_key key;
	fragment_key(c, &key);
	if (passed)
		bpf_map_update_elem(&fragments, &key, &c->now, BPF_ANY);
	else
		bpf_map_delete_elem(&fragments, &key);
	return 0;
}

static __noinline bool first_fragment_passed(const struct packet_ctx *c)
{
	struct flow_key key;
	fragment_key(c, &key);
	__u64 *seen = bpf_map_lookup_elem(&fragments, &key);
	return seen && !older_than(c, *seen, FRAGMENT_SECONDS * c->state->hz);
}
