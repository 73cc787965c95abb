// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Who sent a packet that is entering a pod: the node, the pod itself, or a peer. Its source
// address may have been masqueraded, so the answer comes from conntrack.
#pragma once

#include "conntrack.h"
#include "policy.h"

// Fragmenting a forwarded packet can lose its incoming interface. Such a packet
// has no socket, unless it is a local pod's, which its tag or source shows. A pod that is
// enforced by address can send whole packets without one, as ipvlan does.
static __always_inline bool made_by_node(const struct __sk_buff *skb, const struct packet_ctx *c, const struct addr *source)
{
	if (skb->ingress_ifindex)
		return false;
	if (c->packet.fragment && (!skb->sk || skb->tc_index))
		return false;
	return !(c->packet.fragment || c->state->by_address) || !bpf_map_lookup_elem(&locals, source);
}

// The node's own SYN can leave by one interface and come back by another. Unlike another
// host's with the same address, it has a socket here that is waiting for its answer.
static __noinline bool syn_of_node(struct __sk_buff *skb, const struct packet *p)
{
	if (!may_be_node(&p->src))
		return false;
	struct bpf_sock_tuple answer;
	struct bpf_sock *socket;
	if (is_ipv4(&p->src)) {
		answer.ipv4 = (typeof(answer.ipv4)){p->dst.word[3], p->src.word[3], bpf_htons(p->dport), bpf_htons(p->sport)};
		socket = bpf_sk_lookup_tcp(skb, &answer, sizeof(answer.ipv4), BPF_F_CURRENT_NETNS, 0);
	} else {
		*(struct addr *)answer.ipv6.saddr = p->dst;
		*(struct addr *)answer.ipv6.daddr = p->src;
		answer.ipv6.sport = bpf_htons(p->dport);
		answer.ipv6.dport = bpf_htons(p->sport);
		socket = bpf_sk_lookup_tcp(skb, &answer, sizeof(answer.ipv6), BPF_F_CURRENT_NETNS, 0);
	}
	if (!socket)
		return false;
	struct bpf_tcp_sock *tcp = bpf_tcp_sock(socket);
	bool sent = tcp && socket->state == BPF_TCP_SYN_SENT && tcp->snd_una == p->seq;
	bpf_sk_release(socket);
	return sent;
}

// A packet from outside the node can claim the pod's address too, but on a routed node its interface gives it away.
static __always_inline bool is_hairpin(const struct __sk_buff *skb, const struct packet_ctx *c, const struct addr *source)
{
	if (skb->ingress_ifindex && skb->ingress_ifindex != c->ifindex && !(c->flags & ENDPOINT_BRIDGED))
		return false;
	struct local *local = bpf_map_lookup_elem(&locals, source);
	return local && local->owner == c->owner;
}

// ingress_query builds the query for the packet's true sender.
static __noinline int ingress_query(struct __sk_buff *skb, const struct packet_ctx *c, struct query *q)
{
	const struct packet *p = &c->packet;
	*q = (struct query){.peer = p->src, .port = policy_port(p), .protocol = p->protocol, .direction = INGRESS};
	undo_source_nat(skb, &p->src, q);
	hide_from_verifier(*q);
	if (made_by_node(skb, c, &q->peer)) {
		q->relation = RELATION_NODE;
	} else if (skb->ingress_ifindex == c->ifindex && !(c->flags & ENDPOINT_ROUTES)) {
		q->relation = RELATION_SELF;
		if (same_addr(&q->peer, &p->src))
			q->peer = p->dst; // it may have been translated without conntrack
	} else if (!same_addr(&q->peer, &p->src)) {
		q->relation = is_hairpin(skb, c, &q->peer) ? RELATION_SELF : RELATION_PEER;
	} else if (p->flags == SYN && p->protocol == IPPROTO_TCP && syn_of_node(skb, p)) {
		q->relation = RELATION_NODE;
		q->via = VIA_NETWORK;
	}
	hide_from_verifier(*q);
	return 0;
}

// Such a flow was let in for its sender, which its key does not show. Once
// conntrack forgets it, masquerade can give that address and port to anyone.
static __always_inline bool bound_to_sender(const struct query *flow)
{
	return flow->direction == INGRESS && flow->relation | flow->via;
}

// same_sender reports whether an inbound packet, whose query is q, comes from its flow's peer.
static __always_inline bool same_sender(const struct query *flow, const struct query *q)
{
	bool masqueraded = q->via == VIA_MASQUERADE;
	if (flow->direction == EGRESS)
		return !masqueraded || same_addr(&flow->peer, &q->peer);
	if (flow->relation == RELATION_PEER)
		return !bound_to_sender(flow) || same_addr(&flow->peer, &q->peer);
	return q->relation == flow->relation || (flow->via == VIA_NETWORK && !masqueraded);
}

// surely_same_sender is the part of that which needs no endpoint, for the fast path.
static __noinline bool surely_same_sender(const struct __sk_buff *skb, const struct addr *source, const struct query *flow)
{
	struct query q = {};
	undo_source_nat(skb, source, &q);
	if (q.via != VIA_MASQUERADE)
		return flow->direction == EGRESS;
	return flow->relation != RELATION_NODE && same_addr(&flow->peer, &q.peer);
}
