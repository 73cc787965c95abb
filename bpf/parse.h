// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Packets to plain values. Nothing here decides anything.
#pragma once

#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "maps.h"

enum kind {
	KIND_MALFORMED,
	KIND_PLAIN,
	KIND_LATER_FRAGMENT, // has no ports
	KIND_ICMP_ERROR,     // quotes another packet, at payload
	KIND_NEIGHBOUR,      // IPv6 neighbour and listener discovery
	KIND_ROUTER,         // the part of it that only routers send
};

// TCP's flags, to which SCTP's chunks are mapped too.
#define FIN 0x01
#define SYN 0x02
#define RST 0x04
#define ACK 0x10

struct packet {
	struct addr src, dst;
	__u32 seq, ack;    // for UDP, seq is the datagram's length
	__u32 fragment_id;
	__u32 serial; // IPv4's identification, or IPv6's flow label
	__u16 sport, dport; // an echo's identifier is the requester's port
	__u16 payload;
	__u8 protocol;
	__u8 kind;
	__u8 flags;
	bool fragment;
	bool echo;
	bool opens; // may start a flow
};

// Each type of program reads packets its own way. The choice is a constant,
// so only one branch of load is compiled.
enum reader {
	READ_TC,
	READ_SOCKET_FILTER,
	READ_DYNPTR,
};

#define ETH_HEADER 14
#define MAX_EXTENSION_HEADERS 8

// load copies from an offset after the start of the IP header.
static __always_inline bool load(enum reader reader, void *from, __u32 offset, void *to, __u32 len)
{
	switch (reader) {
	case READ_TC:
		return !bpf_skb_load_bytes(from, ETH_HEADER + offset, to, len);
	case READ_SOCKET_FILTER: // the relative helper cannot read paged data
		return !bpf_skb_load_bytes(from, offset, to, len);
	case READ_DYNPTR:
		return !bpf_dynptr_read(to, len, from, offset, 0);
	}
}

static __always_inline bool same_addr(const struct addr *a, const struct addr *b)
{
	return a->word[3] == b->word[3] && a->word[2] == b->word[2] && a->word[1] == b->word[1] &&
	       a->word[0] == b->word[0];
}

static __always_inline struct addr mapped(__be32 ipv4)
{
	return (struct addr){{0, 0, bpf_htonl(0xffff), ipv4}};
}

static __always_inline bool is_ipv4(const struct addr *a)
{
	return !a->word[0] && !a->word[1] && a->word[2] == bpf_htonl(0xffff);
}

static __always_inline bool has_handshake(__u8 protocol)
{
	return protocol == IPPROTO_TCP || protocol == IPPROTO_SCTP;
}

// policy_port is the port that rules see: none, for a protocol without ports.
static __always_inline __u16 policy_port(const struct packet *p)
{
	return has_handshake(p->protocol) || p->protocol == IPPROTO_UDP ? p->dport : 0;
}

// Where the transport header lies, according to the network header.
struct extent {
	__u32 start, end;
	__u8 hops;
	bool later_fragment;
	bool unbounded; // a length of zero, as a packet that is too large for the field has
};

// within_length reports whether the next bytes are within the IP length. The receiver ignores padding.
static __always_inline bool within_length(const struct packet *p, const struct extent *at, __u32 len)
{
	return at->start + len <= at->end || (at->unbounded && !p->fragment);
}

static __always_inline void take_ipv4(struct packet *p, const struct iphdr *ip)
{
	p->src = mapped(ip->saddr);
	p->dst = mapped(ip->daddr);
	p->protocol = ip->protocol;
	p->fragment_id = p->serial = ip->id;
}

// A mapped address would borrow an IPv4 pod's identity, so it is refused.
static __always_inline bool take_ipv6(struct packet *p, const struct ipv6hdr *ip)
{
	p->src = *(const struct addr *)&ip->saddr;
	p->dst = *(const struct addr *)&ip->daddr;
	p->protocol = ip->nexthdr;
	p->serial = (ip->flow_lbl[0] & 0xf) << 16 | ip->flow_lbl[1] << 8 | ip->flow_lbl[2];
	return !is_ipv4(&p->src) && !is_ipv4(&p->dst);
}

static __always_inline bool parse_ipv4(enum reader reader, void *from, struct packet *p, struct extent *at)
{
	struct iphdr ip;
	if (!load(reader, from, at->start, &ip, sizeof(ip)) || ip.version != 4 || ip.ihl < 5)
		return false;
	take_ipv4(p, &ip);
	p->fragment = ip.frag_off & bpf_htons(0x3fff);
	at->later_fragment = ip.frag_off & bpf_htons(0x1fff);
	at->end = at->start + bpf_ntohs(ip.tot_len);
	at->unbounded = !ip.tot_len;
	at->start += ip.ihl * 4;
	// A fragment at offset 8 could rewrite the TCP flags that were evaluated.
	return ip.protocol != IPPROTO_TCP || (ip.frag_off & bpf_htons(0x1fff)) != bpf_htons(1);
}

static __always_inline bool parse_ipv6(enum reader reader, void *from, struct packet *p, struct extent *at)
{
	struct ipv6hdr ip;
	if (!load(reader, from, at->start, &ip, sizeof(ip)) || ip.version != 6 || !take_ipv6(p, &ip))
		return false;
	at->hops = ip.hop_limit;
	at->start += sizeof(ip);
	at->end = at->start + bpf_ntohs(ip.payload_len);
	at->unbounded = !ip.payload_len;
	return true;
}

static __always_inline bool is_extension(__u8 type)
{
	return type == IPPROTO_HOPOPTS || type == IPPROTO_ROUTING || type == IPPROTO_DSTOPTS || type == IPPROTO_FRAGMENT;
}

static __always_inline bool skip_extensions(enum reader reader, void *from, struct packet *p, struct extent *at)
{
#pragma nounroll
	for (int i = 0; i < MAX_EXTENSION_HEADERS; i++) {
		struct {
			__u8 next, length;
			__be16 offset;
			__u32 id;
		} header;
		if (!load(reader, from, at->start, &header, sizeof(header)))
			return false;
		at->start += 8;
		if (p->protocol != IPPROTO_FRAGMENT) {
			at->start += header.length * 8;
		} else if (p->fragment) {
			return false;
		} else {
			p->fragment = true;
			p->fragment_id = header.id;
			at->later_fragment = header.offset & bpf_htons(0xfff8);
		}
		p->protocol = header.next;
		hide_from_verifier(*at);
		hide_from_verifier(*p);
		if (at->later_fragment || !is_extension(p->protocol))
			return true;
	}
	return false;
}

static __always_inline enum kind echo(struct packet *p, bool request, __u16 id)
{
	p->echo = true;
	p->opens = request;
	if (request)
		p->sport = id;
	else
		p->dport = id;
	return KIND_PLAIN;
}

static __always_inline enum kind icmp4_kind(struct packet *p, __u8 type, __u16 id)
{
	if (type == 8 || type == 0)
		return echo(p, type == 8, id);
	// Unreachable, quench, redirect, time exceeded, parameter problem.
	return (type >= 3 && type <= 5) || type == 11 || type == 12 ? KIND_ICMP_ERROR : KIND_PLAIN;
}

// Discovery counts only with the hop limit that proves it has crossed no router.
static __always_inline enum kind icmp6_kind(struct packet *p, __u8 type, __u16 id, __u8 hops)
{
	if (type == 128 || type == 129)
		return echo(p, type == 128, id);
	if (type < 128)
		return KIND_ICMP_ERROR;
	if (p->fragment)
		return KIND_PLAIN;
	if (hops == 255 && type >= 133 && type <= 137)
		return type == 134 || type == 137 ? KIND_ROUTER : KIND_NEIGHBOUR;
	// A bridge that snoops needs listener reports to deliver solicitations.
	bool multicast = (p->dst.word[0] & bpf_htonl(0xff000000)) == bpf_htonl(0xff000000);
	return hops == 1 && multicast && (type <= 132 || type == 143) ? KIND_NEIGHBOUR : KIND_PLAIN;
}

static __always_inline __u8 sctp_flags(__u8 chunk)
{
	switch (chunk) {
	case 1: // INIT
		return SYN;
	case 2: // INIT ACK
		return SYN | ACK;
	case 6:  // ABORT
	case 14: // SHUTDOWN COMPLETE
		return RST;
	default:
		return ACK;
	}
}

// The start of a transport header.
union transport {
	__u8 byte[20];
	__be16 half[10];
	__be32 word[5];
};

static __always_inline void take_ports(struct packet *p, __u8 protocol, const union transport *h)
{
	p->sport = bpf_ntohs(h->half[0]);
	p->dport = bpf_ntohs(h->half[1]);
	if (protocol == IPPROTO_TCP) {
		p->seq = bpf_ntohl(h->word[1]);
		p->ack = bpf_ntohl(h->word[2]);
		p->flags = h->byte[13] & (FIN | SYN | RST | ACK);
	} else if (protocol == IPPROTO_SCTP) {
		p->flags = sctp_flags(h->byte[12]);
	} else {
		p->seq = h->half[2];
	}
	p->opens = protocol == IPPROTO_UDP || p->flags == SYN;
}

// An error quotes as little as eight bytes of the transport header.
static __always_inline enum kind parse_transport(enum reader reader, void *from, struct packet *p,
						 const struct extent *at, bool quoted)
{
	union transport h = {};
	bool icmp = p->protocol == (is_ipv4(&p->src) ? IPPROTO_ICMP : IPPROTO_ICMPV6);
	if (!icmp && !has_handshake(p->protocol) && p->protocol != IPPROTO_UDP) {
		p->opens = true;
		return KIND_PLAIN;
	}

	__u32 len = 8;
	if (!quoted && has_handshake(p->protocol))
		len = p->protocol == IPPROTO_TCP ? 20 : 16;
	if ((!quoted && !within_length(p, at, len)) || !load(reader, from, at->start, &h, len))
		return KIND_MALFORMED;

	if (icmp) {
		p->payload = at->start + 8;
		if (p->protocol == IPPROTO_ICMP)
			return icmp4_kind(p, h.byte[0], bpf_ntohs(h.half[2]));
		return icmp6_kind(p, h.byte[0], bpf_ntohs(h.half[2]), at->hops);
	}
	take_ports(p, p->protocol, &h);
	return KIND_PLAIN;
}

// parse fills the zeroed p, from the packet itself or from the one that an error quotes.
static __always_inline void parse(enum reader reader, void *from, const struct packet *error, bool ipv4,
				  struct packet *p)
{
	struct extent at = {.start = error ? error->payload : 0};
	if (!(ipv4 ? parse_ipv4(reader, from, p, &at) : parse_ipv6(reader, from, p, &at)))
		p->kind = KIND_MALFORMED;
	else if (!ipv4 && is_extension(p->protocol) && !skip_extensions(reader, from, p, &at))
		p->kind = KIND_MALFORMED;
	else if (!error && !within_length(p, &at, 0))
		p->kind = KIND_MALFORMED;
	else if (at.later_fragment)
		p->kind = KIND_LATER_FRAGMENT;
	else
		p->kind = parse_transport(reader, from, p, &at, error);
}

// A parser is a function of its own, so that old verifiers can forget how it
// came by its result and check what follows only once.
#define PARSER(name, reader)                                                                            \
	static __noinline int name(void *from, const struct packet *error, bool ipv4, struct packet *p) \
	{                                                                                               \
		parse(reader, from, error, ipv4, p);                                                    \
		return 0;                                                                               \
	}

PARSER(parse_tc, READ_TC)
PARSER(parse_socket_filter, READ_SOCKET_FILTER)
PARSER(parse_dynptr, READ_DYNPTR)

static __always_inline bool parse_transport_in_place(struct packet *p, const union transport *h, const void *end, long claimed)
{
	if (p->protocol == IPPROTO_TCP && (void *)(h + 1) <= end && claimed >= 20)
		take_ports(p, IPPROTO_TCP, h);
	else if (p->protocol == IPPROTO_UDP && (void *)&h->byte[8] <= end && claimed >= 8)
		take_ports(p, IPPROTO_UDP, h);
	else
		return false;
	p->kind = KIND_PLAIN;
	return true;
}

// parse_in_place reads whole TCP and UDP packets with bare IP headers, without a call.
static __always_inline bool parse_in_place(struct __sk_buff *skb, bool ipv4, struct packet *p)
{
	void *start = (void *)(long)skb->data + ETH_HEADER, *end = (void *)(long)skb->data_end;
	if (ipv4) {
		const struct iphdr *ip = start;
		if ((void *)(ip + 1) > end || ip->version != 4 || ip->ihl != 5 || ip->frag_off & bpf_htons(0x3fff))
			return false;
		take_ipv4(p, ip);
		return parse_transport_in_place(p, (void *)(ip + 1), end, bpf_ntohs(ip->tot_len) - (long)sizeof(*ip));
	}
	const struct ipv6hdr *ip = start;
	return (void *)(ip + 1) <= end && ip->version == 6 && take_ipv6(p, ip) &&
	       parse_transport_in_place(p, (void *)(ip + 1), end, bpf_ntohs(ip->payload_len));
}

// key_for names p's flow for the pod that it is entering or leaving.
static __always_inline void key_for(struct flow_key *key, __u32 pod, const struct packet *p, enum direction dir)
{
	*key = (struct flow_key){
		.pod = pod,
		.local = dir == EGRESS ? p->src : p->dst,
		.remote = dir == EGRESS ? p->dst : p->src,
		.local_port = dir == EGRESS ? p->sport : p->dport,
		.remote_port = dir == EGRESS ? p->dport : p->sport,
		.protocol = p->protocol,
		.echo = p->echo ? 1 + (p->opens ? dir : !dir) : 0,
	};
}
