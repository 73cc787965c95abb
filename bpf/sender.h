// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Who sent a packet whose source masquerade may have replaced: the node, the pod itself, or a peer.
#pragma once

#include "handoff.h"

// A pod's packet to itself is masqueraded, and on a bridge or in fragments it can also lose
// its incoming interface. So to_pod is told of each one, by what masquerade leaves alone.
enum hairpin {
	HAIRPIN_SEEN,     // by the verdict, on its way back
	HAIRPIN_EXPECTED, // by from_pod. It may never come, so this opens no flow.
};

static __always_inline void hairpin_key(struct flow_key *key, const struct visit *v, const struct addr *backend, __u16 port,
					enum hairpin word)
{
	*key = (struct flow_key){
		.pod = v->key.pod,
		.local = *backend,
		.remote = {{fingerprint(&v->packet)}},
		.local_port = port,
		.remote_port = word,
		.protocol = v->packet.protocol,
	};
}

static __noinline int leave_hairpin(const struct visit *v, const struct question *q, enum hairpin word)
{
	struct flow_key key;
	hairpin_key(&key, v, &q->peer, q->port, word);
	bpf_map_update_elem(&hairpins, &key, &v->now, BPF_ANY);
	return 0;
}

static __noinline bool recall_hairpin(const struct visit *v, enum hairpin word)
{
	struct flow_key key;
	hairpin_key(&key, v, &v->packet.dst, policy_port(&v->packet), word);
	__u64 *seen = bpf_map_lookup_elem(&hairpins, &key);
	return seen && !older_than(v, *seen, HANDOFF_SECONDS * v->state->hz) && !bpf_map_delete_elem(&hairpins, &key);
}

// Fragmenting a forwarded packet can lose its incoming interface. Such a packet
// has no socket, unless it is a local pod's, which its tag or source gives away.
static __always_inline bool made_by_node(struct __sk_buff *skb, const struct visit *v)
{
	if (skb->ingress_ifindex)
		return false;
	return !v->packet.fragment || (skb->sk && !skb->tc_index && !bpf_map_lookup_elem(&locals, &v->packet.src));
}

static __always_inline enum relation sender(struct __sk_buff *skb, const struct visit *v)
{
	if (made_by_node(skb, v))
		return RELATION_NODE;
	bool turned_back = skb->ingress_ifindex == v->ifindex;
	bool may_be_own = turned_back || !skb->ingress_ifindex || v->flags & (ENDPOINT_BRIDGED | ENDPOINT_ROUTES);
	// The entry comes first, so that it is used up and serves no other packet.
	if (may_be_own && recall_hairpin(v, HAIRPIN_SEEN))
		return RELATION_SELF;
	return turned_back && !(v->flags & ENDPOINT_ROUTES) ? RELATION_SELF : RELATION_PEER;
}

// A queue between the hooks can hold several packets with one fingerprint, or cut one into segments.
// Their tag still tells. A datagram's could come from another node on this kernel, so it is not enough.
static __always_inline bool tagged_by_pod(const struct __sk_buff *skb, const struct visit *v)
{
	__u32 tag = skb->tc_index;
	struct origin *slot = array_at(&slots, tag & ~TAG_KNOWN);
	if (!slot || slot->key.pod != v->key.pod)
		return false;
	return slot->fingerprint == fingerprint(&v->packet) || (tag & TAG_KNOWN && !v->packet.opens);
}

// The node's flows and a pod's to itself were let in for their sender, not for its address.
// Once conntrack forgets one, masquerade can give that address and port to anyone.
static __always_inline bool needs_its_sender(const struct flow *flow, enum direction way)
{
	return flow->question.relation != RELATION_PEER && flow->question.direction == way;
}

static __noinline bool from_another_sender(struct __sk_buff *skb, const struct visit *v, const struct flow *flow)
{
	if (flow->question.relation == RELATION_NODE)
		return !made_by_node(skb, v);
	bool expected = recall_hairpin(v, HAIRPIN_EXPECTED);
	return sender(skb, v) == RELATION_PEER && !expected && !tagged_by_pod(skb, v);
}
