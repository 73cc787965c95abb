// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Who sent a packet whose source masquerade may have replaced: the node, the pod itself, or a peer.
#pragma once

#include "prenat.h"

// A pod's packet to itself is masqueraded, and on a bridge or in fragments it can also lose its
// incoming interface. So each one is recorded for to_pod, keyed by what masquerade leaves alone.
enum hairpin {
	HAIRPIN_SEEN,     // by the verdict program, on its way back
	HAIRPIN_EXPECTED, // by from_pod. It may go elsewhere, so this opens no flow.
};

static __always_inline void hairpin_key(struct flow_key *key, const struct packet_ctx *c, const struct addr *backend, __u16 port,
					enum hairpin kind)
{
	*key = (struct flow_key){
		.pod = c->key.pod,
		.local = *backend,
		.remote = {{fingerprint(&c->packet)}},
		.local_port = port,
		.remote_port = kind,
		.protocol = c->packet.protocol,
	};
}

static __noinline int save_hairpin(const struct packet_ctx *c, const struct query *q, enum hairpin kind)
{
	struct flow_key key;
	hairpin_key(&key, c, &q->peer, q->port, kind);
	bpf_map_update_elem(&hairpins, &key, &c->now, BPF_ANY);
	return 0;
}

static __noinline bool take_hairpin(const struct packet_ctx *c, enum hairpin kind)
{
	struct flow_key key;
	hairpin_key(&key, c, &c->packet.dst, policy_port(&c->packet), kind);
	__u64 *seen = bpf_map_lookup_elem(&hairpins, &key);
	return seen && !older_than(c, *seen, PRENAT_SECONDS * c->state->hz) && !bpf_map_delete_elem(&hairpins, &key);
}

// Fragmenting a forwarded packet can lose its incoming interface. Such a packet
// has no socket, unless it is a local pod's, which its tag or source shows. A pod that is
// enforced by address can send whole packets without one, as ipvlan does.
static __always_inline bool made_by_node(struct __sk_buff *skb, const struct packet_ctx *c)
{
	if (skb->ingress_ifindex)
		return false;
	if (c->packet.fragment && (!skb->sk || skb->tc_index))
		return false;
	return !(c->packet.fragment || c->state->by_address) || !bpf_map_lookup_elem(&locals, &c->packet.src);
}

static __always_inline enum relation sender(struct __sk_buff *skb, const struct packet_ctx *c)
{
	if (made_by_node(skb, c))
		return RELATION_NODE;
	bool same_interface = skb->ingress_ifindex == c->ifindex;
	bool may_be_own = same_interface || !skb->ingress_ifindex || c->flags & (ENDPOINT_BRIDGED | ENDPOINT_ROUTES);
	// The record is checked first, so that it is consumed and serves no other packet.
	if (may_be_own && take_hairpin(c, HAIRPIN_SEEN))
		return RELATION_SELF;
	return same_interface && !(c->flags & ENDPOINT_ROUTES) ? RELATION_SELF : RELATION_PEER;
}

// A queue between the hooks can hold several packets with one fingerprint, or cut one into segments.
// Their tag still identifies the pod. A datagram's tag could come from another node on this kernel,
// so its fingerprint must match too.
static __always_inline bool tagged_by_pod(const struct __sk_buff *skb, const struct packet_ctx *c)
{
	__u32 tag = skb->tc_index;
	struct prenat *tuple = array_at(&slots, tag & ~TAG_KNOWN);
	if (!tuple || tuple->key.pod != c->key.pod)
		return false;
	return tuple->fingerprint == fingerprint(&c->packet) || (tag & TAG_KNOWN && !c->packet.opens);
}

// The node's flows and a pod's to itself were allowed because of their sender, not its address.
// Once conntrack forgets one, masquerade can give that address and port to anyone.
static __always_inline bool bound_to_sender(const struct flow *flow, enum direction dir)
{
	return flow->query.relation != RELATION_PEER && flow->query.direction == dir;
}

static __noinline bool from_another_sender(struct __sk_buff *skb, const struct packet_ctx *c, const struct flow *flow)
{
	if (flow->query.relation == RELATION_NODE)
		return !made_by_node(skb, c);
	bool expected = take_hairpin(c, HAIRPIN_EXPECTED);
	return sender(skb, c) == RELATION_PEER && !expected && !tagged_by_pod(skb, c);
}
