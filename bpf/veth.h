// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// from_pod and to_pod: the hooks on the host's end of a pod's veth.
#pragma once

#include <linux/if_ether.h>
#include <linux/pkt_cls.h>

#include "dns.h"
#include "match.h"
#include "prenat.h"
#include "sender.h"
#include "source.h"

// match_flow looks up the packet's flow. For an inbound packet, q says who sent it.
static __noinline enum flow_match match_flow(struct packet_ctx *c, const struct query *q)
{
	bool masqueraded = q && q->via == VIA_MASQUERADE;
	if (c->packet.flags == SYN && !masqueraded)
		return NO_FLOW;
	struct found found;
	find_for_packet(c, &found);
	if (q && found.flow && !same_sender(&found.flow->query, q)) {
		// The pod's answers would go to the other sender, so the flow ends. A connection is kept
		// unless conntrack has given its ports away, or whoever guessed them could end it.
		if (masqueraded || !has_handshake(c->packet.protocol))
			delete_flow(c, &found);
		return NO_FLOW;
	}
	if (c->packet.flags == SYN)
		return NO_FLOW;
	bool cut = reevaluate(c, &found);
	if (!found.flow)
		return NO_FLOW;
	// NAT may send the pod's next datagram to another backend.
	bool may_move = c->dir == EGRESS && c->packet.opens && found.flow->query.direction == EGRESS;
	if (cut) {
		if (may_move)
			return NO_FLOW;
		if (q && q->relation == RELATION_NODE && c->packet.flags & RST)
			return FLOW_ALLOWED; // the daemon's refusal
		count(OUTCOME_DENIED);
		return FLOW_CUT;
	}
	if (may_move)
		save_by_source(c, 0);
	track(c, &found);
	return FLOW_ALLOWED;
}

static __always_inline enum flow_match match_packet(struct __sk_buff *skb, struct packet_ctx *c, const struct query *q)
{
	switch (c->packet.kind) {
	case KIND_LATER_FRAGMENT:
		return first_fragment_passed(c) ? FLOW_ALLOWED : NO_FLOW;
	case KIND_ICMP_ERROR:
		return match_icmp_error(READ_TC, skb, c);
	default:
		return match_flow(c, q);
	}
}

// A frame for another port of the bridge may never see netfilter.
static __always_inline bool meets_netfilter(struct __sk_buff *skb, const struct packet_ctx *c)
{
	if (!(c->flags & ENDPOINT_BRIDGED))
		return true;
	__u16 mac[3];
	return !bpf_skb_load_bytes(skb, 0, mac, sizeof(mac)) && mac[0] == c->bridge_mac[0] &&
	       mac[1] == c->bridge_mac[1] && mac[2] == c->bridge_mac[2];
}

// A connection keeps its backend for life, so only datagrams need their pre-NAT tuple.
static __always_inline void tag_known(struct __sk_buff *skb, const struct packet_ctx *c, const struct flow_key *key)
{
	skb->tc_index = TAG_KNOWN | (c->packet.opens ? save_in_ring(c, key) : 0);
}

static __noinline int defer_to_verdict(struct __sk_buff *skb, const struct packet_ctx *c)
{
	__u16 index = save_in_ring(c, &c->key);
	skb->tc_index = index;
	return save_by_source(c, index);
}

static __always_inline bool check_egress(struct __sk_buff *skb, struct packet_ctx *c)
{
	if (is_spoofed(skb, c)) {
		report_invalid(c, OUTCOME_SPOOFED);
		return false;
	}
	// The verdict program stops discovery that the node forwards.
	if (c->packet.kind == KIND_NEIGHBOUR) {
		defer_to_verdict(skb, c);
		return true;
	}

	enum flow_match match = match_packet(skb, c, NULL);
	if (match == FLOW_CUT)
		return false;
	if (match == NO_FLOW && c->packet.kind != KIND_ICMP_ERROR && meets_netfilter(skb, c)) {
		defer_to_verdict(skb, c);
		if (c->egress_rules & RESTRICTS && !permissive(c))
			skb->mark |= c->state->deferred_mark;
		return true;
	}
	if (match == NO_FLOW) {
		struct query q;
		egress_query(c, &q);
		if (!admit_packet(c, &q))
			return false;
	}
	tag_known(skb, c, &c->key);
	return true;
}

static __always_inline bool check_ingress(struct __sk_buff *skb, struct packet_ctx *c)
{
	// This is not counted, because flooding is ordinary and the packet's receiver gets its own copy.
	if (for_another_pod(c))
		return false;
	if (c->packet.kind == KIND_NEIGHBOUR || c->packet.kind == KIND_ROUTER)
		return true;
	struct query q;
	ingress_query(skb, c, &q);
	enum flow_match match = match_packet(skb, c, &q);
	if (match != NO_FLOW)
		return match == FLOW_ALLOWED;
	// An answer that has outlived its flow must not pass for the node's own packet.
	return !released(skb) && admit_packet(c, &q);
}

// A masqueraded client can also pose as the answer to what the pod has sent to its node. Over TCP its SYN comes first.
static __always_inline bool sender_may_differ(const struct query *flow, __u8 protocol)
{
	return bound_to_sender(flow) || (flow->direction == EGRESS && protocol != IPPROTO_TCP);
}

// advance_direct follows the rest of the handshake, and the close, of a connection in the direct table.
static __always_inline bool advance_direct(const struct packet_ctx *c, const struct flow_key *key, struct flow *flow)
{
	bool source_checked = c->dir == INGRESS || flow->query.direction == EGRESS || flow->sent[EGRESS];
	bool reopens = c->packet.flags & SYN && flow->stage != STAGE_HANDSHAKE;
	if (c->packet.protocol != IPPROTO_TCP || !source_checked || reopens || flow->superseded)
		return false;
	fence(flow->acked);
	if (direct_lookup(key) != flow)
		return false;
	bool was_live = is_live(flow);
	advance(c, flow, &flow->sent[c->dir]);
	if (!was_live && is_live(flow))
		count_answer(pod_usage(c));
	return true;
}

// fast_path passes the TCP and UDP packets that need only their flow, whose key has the pod's address:
// that was checked when the pod first sent from it. No call sees the context, so it stays in registers.
static __always_inline bool fast_path(struct __sk_buff *skb, bool ipv4, enum direction dir)
{
	struct packet_ctx c = {.dir = dir, .ifindex = skb->ifindex, .key.pod = skb->ifindex};
	// A SYN is always evaluated, and a DNS answer may have to go to the daemon.
	if (!parse_in_place(skb, ipv4, &c.packet) || c.packet.flags == SYN || (dir == INGRESS && c.packet.sport == DNS_PORT))
		return false;
	struct flow_key key;
	key_for(&key, skb->ifindex, &c.packet, dir);
	barrier(); // or the addresses would be kept twice
	struct flow *flow = direct_lookup(&key) ?: lookup(&answered, CURRENT, &key);
	if (!flow || !init_ctx(&c) || !still_allowed(&key, flow) || expired(&c, flow))
		return false;
	if (dir == INGRESS && sender_may_differ(&flow->query, key.protocol) && skb->ingress_ifindex &&
	    !surely_same_sender(skb, &key.remote, &flow->query))
		return false;
	if ((c.packet.flags & (FIN | SYN | RST) || !is_live(flow)) && !advance_direct(&c, &key, flow))
		return false;
	touch(&c, flow, dir);
	if (dir == EGRESS)
		tag_known(skb, &c, &key);
	return true;
}

// The kernel has taken a VLAN tag out of a pod's frame by now.
static __always_inline __be16 ethertype(const struct __sk_buff *skb, enum direction dir)
{
	return dir == EGRESS && skb->vlan_present ? bpf_htons(ETH_P_8021Q) : skb->protocol;
}

// slow_path handles all other packets.
static __always_inline bool slow_path(struct __sk_buff *skb, struct packet_ctx *c, enum direction dir)
{
	__be16 type = ethertype(skb, dir);
	if (type == bpf_htons(ETH_P_ARP))
		return dir == INGRESS || check_arp(skb, c);
	if (type == bpf_htons(ETH_P_IP) || type == bpf_htons(ETH_P_IPV6))
		parse_tc(skb, NULL, type == bpf_htons(ETH_P_IP), &c->packet);
	key_for(&c->key, skb->ifindex, &c->packet, dir);
	hide_from_verifier(c->packet);
	hide_from_verifier(c->key);
	if (!load_endpoint(c, skb->ifindex)) {
		count(OUTCOME_NO_ENDPOINT);
		return false;
	}
	if (c->packet.kind == KIND_MALFORMED) {
		report_invalid(c, OUTCOME_MALFORMED);
		return false;
	}
	bool passed = dir == EGRESS ? check_egress(skb, c) : check_ingress(skb, c);
	if (c->packet.fragment && c->packet.kind != KIND_LATER_FRAGMENT)
		save_first_fragment(c, passed);
	return passed;
}

static __always_inline int on_veth(struct __sk_buff *skb, enum direction dir)
{
	// UNSPEC goes on to the next program or filter, under tcx and clsact alike.
	__be16 type = ethertype(skb, dir);
	if (type == bpf_htons(ETH_P_IP) ? fast_path(skb, true, dir) : type == bpf_htons(ETH_P_IPV6) && fast_path(skb, false, dir))
		return TC_ACT_UNSPEC;

	struct packet_ctx c = {.dir = dir, .ifindex = skb->ifindex, .incoming = skb->ingress_ifindex};
	if (dir == EGRESS)
		skb->tc_index = 0; // whatever the pod put there
	if (!init_ctx(&c))
		return TC_ACT_SHOT;
	if (!slow_path(skb, &c, dir) && !c.state->disabled)
		return TC_ACT_SHOT;
	return dir == INGRESS ? deliver_to_pod(skb, &c) : TC_ACT_UNSPEC;
}
