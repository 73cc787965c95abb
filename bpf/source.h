// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The source check: a pod sends from its own addresses, and on a bridge it announces
// no others in ARP or neighbour discovery. A routed pod shares its link with no neighbour.
#pragma once

#include <linux/if_ether.h>

#include "events.h"

#define ICMP_HEADER 8
#define ROUTER_SOLICITATION 133
#define NEIGHBOUR_ADVERTISEMENT 136
#define REDIRECT 137

static __always_inline bool restricted_on_bridge(const struct packet_ctx *c)
{
	return (c->flags & (ENDPOINT_BRIDGED | ENDPOINT_ROUTES)) == ENDPOINT_BRIDGED;
}

// The kernel derives the bridge's link-local address from its MAC address (EUI-64).
static __always_inline bool is_bridge_link_local(const struct packet_ctx *c, const struct addr *a)
{
	const __u8 *mac = (const void *)c->bridge_mac;
	return c->flags & ENDPOINT_BRIDGED && bpf_ntohl(a->word[2]) == ((mac[0] ^ 2u) << 24 | mac[1] << 16 | mac[2] << 8 | 0xff) &&
	       bpf_ntohl(a->word[3]) == (0xfeu << 24 | mac[3] << 16 | mac[4] << 8 | mac[5]);
}

// Nobody records who has which link-local address, so a pod may use any but its gateway's.
static __always_inline bool may_use(const struct packet_ctx *c, const struct addr *a)
{
	struct local *local = bpf_map_lookup_elem(&locals, a);
	if (local && local->owner == c->owner)
		return true;
	bool link_local = (a->word[0] & bpf_htonl(0xffc00000)) == bpf_htonl(0xfe800000);
	return link_local && !is_bridge_link_local(c, a);
}

// forges_discovery reports whether an ICMPv6 message could change a neighbour's cache for another's address.
static __noinline bool forges_discovery(struct __sk_buff *skb, struct packet_ctx *c)
{
	const struct packet *p = &c->packet;
	__u8 type;
	if (!load(READ_TC, skb, p->payload - ICMP_HEADER, &type, sizeof(type)))
		return true;
	// A host ignores fragmented discovery (RFC 6980), but br_netfilter can reassemble it on the way.
	if (p->fragment)
		return type >= ROUTER_SOLICITATION && type <= REDIRECT;
	// An advertisement announces its target. The other messages announce their source.
	if (type != NEIGHBOUR_ADVERTISEMENT)
		return false;
	struct addr target;
	if (!load(READ_TC, skb, p->payload, &target, sizeof(target)))
		return true;
	if (may_use(c, &target))
		return false;
	c->key.local = target; // for the event
	return true;
}

// is_spoofed reports whether an IP packet claims another's address, or a router's role.
static __always_inline bool is_spoofed(struct __sk_buff *skb, struct packet_ctx *c)
{
	const struct packet *p = &c->packet;
	if (c->flags & ENDPOINT_ROUTES)
		return false;
	bool probe = p->kind == KIND_NEIGHBOUR && !(p->src.word[0] | p->src.word[1] | p->src.word[2] | p->src.word[3]);
	if (p->kind == KIND_ROUTER || !(probe || may_use(c, &p->src)))
		return true;
	bool icmpv6 = p->protocol == IPPROTO_ICMPV6 && p->payload;
	return icmpv6 && c->flags & ENDPOINT_BRIDGED && forges_discovery(skb, c);
}

// ARP for IPv4 over Ethernet.
struct arp {
	__be16 hardware, protocol;
	__u8 hardware_length, protocol_length;
	__be16 operation;
	__u8 sender_mac[ETH_ALEN];
	__be32 sender;
	__u8 target_mac[ETH_ALEN];
	__be32 target;
} __attribute__((packed, aligned(4)));

// check_arp passes a pod's ARP if the sender is the pod, or 0.0.0.0 as in an address probe.
static __noinline bool check_arp(struct __sk_buff *skb, struct packet_ctx *c)
{
	if (!load_endpoint(c, skb->ifindex)) {
		count(OUTCOME_NO_ENDPOINT);
		return false;
	}
	if (!restricted_on_bridge(c))
		return true;
	struct arp arp;
	if (!load(READ_TC, skb, 0, &arp, sizeof(arp)) || arp.protocol != bpf_htons(ETH_P_IP) ||
	    arp.hardware_length != ETH_ALEN || arp.protocol_length != sizeof(arp.sender)) {
		report_invalid(c, OUTCOME_MALFORMED);
		return false;
	}
	c->key.local = mapped(arp.sender);
	c->key.remote = mapped(arp.target);
	if (!arp.sender || may_use(c, &c->key.local))
		return true;
	report_invalid(c, OUTCOME_SPOOFED);
	return false;
}

// A bridge sends a pod its neighbour's packets when it floods, or when the pod has sent from
// a MAC address that is not reserved for the neighbour, such as a virtual machine's.
static __always_inline bool for_another_pod(const struct packet_ctx *c)
{
	if (!restricted_on_bridge(c))
		return false;
	struct local *local = bpf_map_lookup_elem(&locals, &c->packet.dst);
	return local && local->owner != c->owner;
}
