// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// A later fragment has no ports, so it shares the fate of its first.
#pragma once

#include "visit.h"

#define FRAGMENT_SECONDS 60

// The protocol is left out: after IPv6 options, only the first fragment knows it.
static __always_inline void fragment_key(const struct visit *v, struct flow_key *key)
{
	*key = (struct flow_key){
		.pod = v->key.pod,
		.local = v->packet.src,
		.remote = v->packet.dst,
		.local_port = v->packet.fragment_id >> 16,
		.remote_port = v->packet.fragment_id,
		.protocol = v->way,
	};
}

static __noinline int note_first_fragment(const struct visit *v, bool passed)
{
	struct flow_key key;
	fragment_key(v, &key);
	if (passed)
		bpf_map_update_elem(&fragments, &key, &v->now, BPF_ANY);
	else
		bpf_map_delete_elem(&fragments, &key);
	return 0;
}

static __noinline bool first_fragment_passed(const struct visit *v)
{
	struct flow_key key;
	fragment_key(v, &key);
	__u64 *seen = bpf_map_lookup_elem(&fragments, &key);
	return seen && !older_than(v, *seen, FRAGMENT_SECONDS * v->state->hz);
}
