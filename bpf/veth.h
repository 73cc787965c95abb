// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// from_pod and to_pod: the hooks on the host's end of a pod's veth.
#pragma once

#include <linux/if_ether.h>
#include <linux/pkt_cls.h>

#include "admit.h"
#include "dns.h"
#include "sender.h"

// What the flow tables say of a packet.
enum standing {
	UNKNOWN,
	VOUCHED,
	HAIRPIN, // vouched, and on its way back to the pod that sends it
	FORBIDDEN,
};

// An error belongs to the flow that it quotes, if it goes to that packet's sender.
static __noinline bool key_for_quoted(struct __sk_buff *skb, struct visit *v)
{
	struct packet quoted = {};
	parse_tc(skb, &v->packet, is_ipv4(&v->packet.src), &quoted);
	blur(quoted);
	if (quoted.kind != KIND_PLAIN || !same_addr(&quoted.src, &v->packet.dst))
		return false;
	key_for(&v->key, v->key.pod, &quoted, !v->way);
	blur(v->key);
	return true;
}

static __noinline enum standing error_standing(struct __sk_buff *skb, struct visit *v)
{
	if (!key_for_quoted(skb, v))
		return UNKNOWN;
	struct found found;
	find(v, &found);
	review(v, &found);
	key_for(&v->key, v->key.pod, &v->packet, v->way);
	blur(v->key);
	return found.flow && !is_cut(v, found.flow) ? VOUCHED : UNKNOWN;
}

static __noinline enum standing flow_standing(struct __sk_buff *skb, struct visit *v)
{
	if (v->packet.flags == SYN)
		return UNKNOWN;
	struct found found;
	find_for_packet(v, &found);
	review(v, &found);
	if (!found.flow)
		return UNKNOWN;
	if (v->way == INGRESS && needs_its_sender(found.flow, INGRESS) && from_another_sender(skb, v, found.flow)) {
		// The pod's answers would now go to the newcomer. A connection stays: nothing could reopen it.
		if (!has_handshake(v->packet.protocol))
			forget(v, &found);
		return UNKNOWN;
	}
	// The pod's own datagrams can meet another backend next time.
	bool may_move = v->way == EGRESS && v->packet.opens && found.flow->question.direction == EGRESS;
	if (is_cut(v, found.flow)) {
		if (may_move)
			return UNKNOWN;
		count(OUTCOME_DENIED);
		return FORBIDDEN;
	}
	if (may_move)
		leave_by_source(v, 0);
	bool hairpin = v->way == EGRESS && needs_its_sender(found.flow, EGRESS);
	if (hairpin)
		leave_hairpin(v, &found.flow->question, HAIRPIN_EXPECTED);
	track(v, &found);
	return hairpin ? HAIRPIN : VOUCHED;
}

static __always_inline enum standing standing(struct __sk_buff *skb, struct visit *v)
{
	switch (v->packet.kind) {
	case KIND_LATER_FRAGMENT:
		return first_fragment_passed(v) ? VOUCHED : UNKNOWN;
	case KIND_ICMP_ERROR:
		return error_standing(skb, v);
	default:
		return flow_standing(skb, v);
	}
}

static __always_inline bool owns_source(const struct visit *v)
{
	const struct addr *src = &v->packet.src;
	struct local *local = bpf_map_lookup_elem(&locals, src);
	if ((local && local->owner == v->owner) || v->flags & ENDPOINT_ROUTES)
		return true;
	bool link_local = (src->word[0] & bpf_htonl(0xffc00000)) == bpf_htonl(0xfe800000);
	bool unspecified = !(src->word[0] | src->word[1] | src->word[2] | src->word[3]);
	return link_local || (unspecified && v->packet.kind == KIND_NEIGHBOUR);
}

// A frame for another port of the bridge may never see netfilter.
static __always_inline bool meets_netfilter(struct __sk_buff *skb, const struct visit *v)
{
	if (!(v->flags & ENDPOINT_BRIDGED))
		return true;
	__u16 mac[3];
	return !bpf_skb_load_bytes(skb, 0, mac, sizeof(mac)) && mac[0] == v->bridge_mac[0] &&
	       mac[1] == v->bridge_mac[1] && mac[2] == v->bridge_mac[2];
}

// A connection keeps its backend for life, so only datagrams and hairpins need a slot.
static __always_inline void tag_known(struct __sk_buff *skb, const struct visit *v, enum standing known)
{
	skb->tc_index = TAG_KNOWN | (v->packet.opens || known == HAIRPIN ? leave_slot(v) : 0);
}

static __noinline int defer(struct __sk_buff *skb, const struct visit *v)
{
	__u16 slot = leave_slot(v);
	skb->tc_index = slot;
	return leave_by_source(v, slot);
}

static __always_inline bool leaving(struct __sk_buff *skb, struct visit *v)
{
	bool poses_as_router = v->packet.kind == KIND_ROUTER && !(v->flags & ENDPOINT_ROUTES);
	if (poses_as_router || !owns_source(v)) {
		report_unjudged(v, OUTCOME_SPOOFED);
		return false;
	}
	// The verdict stops discovery that the node forwards.
	if (v->packet.kind == KIND_NEIGHBOUR) {
		defer(skb, v);
		return true;
	}

	enum standing known = standing(skb, v);
	if (known == FORBIDDEN)
		return false;
	if (known == UNKNOWN && v->packet.kind != KIND_ICMP_ERROR && meets_netfilter(skb, v)) {
		defer(skb, v);
		if (v->egress_rules & RESTRICTS && !lenient(v))
			skb->mark |= v->state->unjudged_mark;
		return true;
	}
	if (known == UNKNOWN) {
		struct question q;
		ask_egress(v, &q);
		if (!admit_packet(v, &q))
			return false;
	}
	tag_known(skb, v, known);
	return true;
}

static __always_inline bool arriving(struct __sk_buff *skb, struct visit *v)
{
	if (v->packet.kind == KIND_NEIGHBOUR || v->packet.kind == KIND_ROUTER)
		return true;
	enum standing known = standing(skb, v);
	if (known != UNKNOWN)
		return known == VOUCHED;
	// An answer that has outlived its flow must not pass for the node's own packet.
	if (released(skb))
		return false;
	struct question q = {
		.peer = v->packet.src,
		.port = policy_port(&v->packet),
		.protocol = v->packet.protocol,
		.direction = INGRESS,
		.relation = sender(skb, v),
	};
	if (q.relation == RELATION_SELF)
		q.peer = v->packet.dst; // its source has been masqueraded
	blur(q);
	return admit_packet(v, &q);
}

// suffices reports whether a flow vouches for a whole packet, with no further question.
static __always_inline bool suffices(const struct __sk_buff *skb, const struct visit *v, const struct flow *flow, enum direction way)
{
	return flow && READ_ONCE(flow->epoch) == READ_ONCE(v->state->epoch) && !flow->cut && !expired(v, flow) &&
	       !(needs_its_sender(flow, way) && skb->ingress_ifindex);
}

// A SYN is always judged, and a DNS answer may have to go to the daemon. Other packets need no more
// than their flow: its key has the pod's address, which was checked when the pod first sent from it.
static __always_inline bool needs_examining(const struct visit *v, enum direction way)
{
	return v->packet.flags == SYN || (way == INGRESS && v->packet.sport == DNS_PORT);
}

// routine passes TCP in mid-course. Its visit is its own, and no call sees it,
// so the compiler keeps it in registers. A seated flow needs no call at all.
static __always_inline bool routine(struct __sk_buff *skb, bool ipv4, enum direction way)
{
	struct visit v = {};
	if (!parse_usual(skb, ipv4, &v.packet) || v.packet.protocol != IPPROTO_TCP ||
	    v.packet.flags & (FIN | SYN | RST) || needs_examining(&v, way))
		return false;
	struct flow_key key;
	key_for(&key, skb->ifindex, &v.packet, way);
	barrier(); // or the addresses would be kept twice
	struct flow *flow = seated(&key) ?: lookup(&answered, CURRENT, &key);
	if (!begin(&v) || !suffices(skb, &v, flow, way) || !is_live(flow))
		return false;
	touch(&v, flow, way);
	if (way == EGRESS)
		tag_known(skb, &v, VOUCHED);
	return true;
}

// established passes the other packets that need no more than their flow.
static __always_inline bool established(const struct __sk_buff *skb, const struct visit *v, enum direction way)
{
	__u8 flags = v->packet.flags;
	if (needs_examining(v, way))
		return false;
	bool ordinary = !(flags & (FIN | SYN | RST));
	struct found found = {seated(&v->key), SEATED};
	if (!found.flow && ordinary)
		found = (struct found){lookup(&answered, CURRENT, &v->key), ANSWERED};
	struct flow *flow = found.flow;
	if (!suffices(skb, v, flow, way))
		return false;
	if (ordinary && is_live(flow)) {
		touch(v, flow, way);
		return true;
	}
	// The rest of a seated connection's handshake, and its close.
	bool checked = way == INGRESS || flow->question.direction == EGRESS || flow->sent[EGRESS];
	if (v->packet.protocol != IPPROTO_TCP || !checked || (flags & SYN && flow->stage != STAGE_HANDSHAKE))
		return false;
	barrier();
	if (!seated(&v->key))
		return false;
	track(v, &found);
	return true;
}

// examine is for all other packets.
static __always_inline bool examine(struct __sk_buff *skb, struct visit *v, enum direction way)
{
	blur(v->packet);
	blur(v->key);
	if (!enter(v, skb->ifindex)) {
		count(OUTCOME_NO_ENDPOINT);
		return false;
	}
	if (v->packet.kind == KIND_MALFORMED) {
		report_unjudged(v, OUTCOME_MALFORMED);
		return false;
	}
	bool passed = way == EGRESS ? leaving(skb, v) : arriving(skb, v);
	if (v->packet.fragment && v->packet.kind != KIND_LATER_FRAGMENT)
		note_first_fragment(v, passed);
	return passed;
}

// Inline, an old verifier would check these again for each way out of established.
static __noinline bool examine_leaving(struct __sk_buff *skb, struct visit *v)
{
	return examine(skb, v, EGRESS);
}

static __noinline bool examine_arriving(struct __sk_buff *skb, struct visit *v)
{
	return examine(skb, v, INGRESS);
}

// The kernel has taken a VLAN tag out of a pod's frame by now.
static __always_inline __be16 ethertype(const struct __sk_buff *skb, enum direction way)
{
	return way == EGRESS && skb->vlan_present ? bpf_htons(ETH_P_8021Q) : skb->protocol;
}

static __always_inline bool passes(struct __sk_buff *skb, struct visit *v, enum direction way)
{
	__be16 type = ethertype(skb, way);
	if (type == bpf_htons(ETH_P_ARP))
		return true;
	bool ipv4 = type == bpf_htons(ETH_P_IP), ip = ipv4 || type == bpf_htons(ETH_P_IPV6);
	if (ip && !parse_usual(skb, ipv4, &v->packet))
		parse_tc(skb, NULL, ipv4, &v->packet);
	key_for(&v->key, skb->ifindex, &v->packet, way);
	if (v->packet.kind == KIND_PLAIN && !v->packet.fragment && established(skb, v, way)) {
		if (way == EGRESS)
			tag_known(skb, v, VOUCHED);
		return true;
	}
	return way == EGRESS ? examine_leaving(skb, v) : examine_arriving(skb, v);
}

static __always_inline int on_veth(struct __sk_buff *skb, enum direction way)
{
	// UNSPEC goes on to the next program or filter, under tcx and clsact alike.
	__be16 type = ethertype(skb, way);
	if (type == bpf_htons(ETH_P_IP) ? routine(skb, true, way) : type == bpf_htons(ETH_P_IPV6) && routine(skb, false, way))
		return TC_ACT_UNSPEC;

	struct visit v = {.way = way, .ifindex = skb->ifindex};
	if (way == EGRESS)
		skb->tc_index = 0; // whatever the pod put there
	if (!begin(&v))
		return TC_ACT_SHOT;
	if (!passes(skb, &v, way) && !v.state->disabled)
		return TC_ACT_SHOT;
	return way == INGRESS ? hand_to_pod(skb, &v) : TC_ACT_UNSPEC;
}
