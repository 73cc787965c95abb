// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The programs' entry points. The architecture page shows where each is attached.

#include "byaddress.h"
#include "control.h"
#include "verdict.h"
#include "veth.h"

// The kernel knows no name for GPL-2.0 or Apache-2.0, and needs only the first.
char LICENSE[] SEC("license") = "GPL";

SEC("tc")
int latch_from_pod(struct __sk_buff *skb)
{
	return on_veth(skb, EGRESS);
}

SEC("tc")
int latch_to_pod(struct __sk_buff *skb)
{
	return on_veth(skb, INGRESS);
}

SEC("tc")
int latch_control(struct __sk_buff *skb)
{
	return run_command(skb);
}

// The verdict as a netfilter link. The loader finds these fields in the running kernel.
struct nf_hook_state {
	__u8 pf;
} __attribute__((preserve_access_index));

struct bpf_nf_ctx {
	const struct nf_hook_state *state;
	struct sk_buff *skb;
} __attribute__((preserve_access_index));

extern int bpf_dynptr_from_skb(struct __sk_buff *skb, __u64 flags, struct bpf_dynptr *to) __ksym;

// Reads the IP header without a helper call: netfilter keeps it in linear memory.
#define HEADER(skb, type) ((const type *)bpf_rdonly_cast((skb)->data, bpf_core_type_id_kernel(type)))

#define NFPROTO_IPV4 2
#define NF_DROP 0
#define NF_ACCEPT 1

static __always_inline bool link_allows(struct bpf_nf_ctx *ctx)
{
	struct sk_buff *skb = ctx->skb;
	__u32 info = bpf_core_field_exists(skb->_nfct) ? skb->_nfct & CT_INFO_MASK : 0;
	bool anew = info == CT_NEW || info == CT_UNTRACKED;
	if (!needs_verdict(skb->skb_iif, skb->tc_index, anew))
		return true;
	bool ipv4 = ctx->state->pf == NFPROTO_IPV4;
	if (!skb->tc_index && !anew &&
	    from_outside(ipv4 ? HEADER(skb, struct iphdr)->saddr : HEADER(skb, struct ipv6hdr)->saddr.in6_u.u6_addr32[3]))
		return true;
	struct bpf_dynptr packet;
	if (bpf_dynptr_from_skb((struct __sk_buff *)skb, 0, &packet))
		return false;
	return verdict(READ_DYNPTR, &packet, ipv4, skb->tc_index, anew);
}

SEC("netfilter")
int latch_verdict(struct bpf_nf_ctx *ctx)
{
	return link_allows(ctx) ? NF_ACCEPT : NF_DROP;
}

// Each form of the verdict has a variant for nodes with a pod that is enforced by
// address. It takes several times as long to verify, so it is loaded only there.
SEC("netfilter")
int latch_verdict_by_address(struct bpf_nf_ctx *ctx)
{
	if (!link_allows(ctx))
		return NF_DROP;
	if (!any_by_address())
		return NF_ACCEPT;
	struct bpf_dynptr packet;
	if (bpf_dynptr_from_skb((struct __sk_buff *)ctx->skb, 0, &packet))
		return NF_DROP;
	return verdict_by_address(READ_DYNPTR, &packet, ctx->state->pf == NFPROTO_IPV4, ctx->skb->skb_iif) ? NF_ACCEPT : NF_DROP;
}

// The verdict as xt_bpf matches, which match what must be dropped. They cannot
// see conntrack, so the rules around them pick one by the packet's state.
static __always_inline int match(struct __sk_buff *skb, bool anew)
{
	union {
		struct iphdr v4;
		__be32 word[6]; // up to the end of IPv6's source
	} header;
	if (!needs_verdict(skb->ingress_ifindex, skb->tc_index, anew) || !load(READ_SOCKET_FILTER, skb, 0, &header, sizeof(header.v4)))
		return false;
	bool ipv4 = header.v4.version == 4;
	if (!skb->tc_index && !anew && (ipv4 || load(READ_SOCKET_FILTER, skb, 0, &header, sizeof(header))) &&
	    from_outside(ipv4 ? header.v4.saddr : header.word[5]))
		return false;
	return !verdict(READ_SOCKET_FILTER, skb, ipv4, skb->tc_index, anew);
}

static __always_inline bool match_by_address(struct __sk_buff *skb)
{
	__u8 version;
	if (!any_by_address() || !load(READ_SOCKET_FILTER, skb, 0, &version, sizeof(version)))
		return false;
	return !verdict_by_address(READ_SOCKET_FILTER, skb, version >> 4 == 4, skb->ingress_ifindex);
}

SEC("socket")
int latch_match_new(struct __sk_buff *skb)
{
	return match(skb, true);
}

SEC("socket")
int latch_match_old(struct __sk_buff *skb)
{
	return match(skb, false);
}

SEC("socket")
int latch_match_new_by_address(struct __sk_buff *skb)
{
	return match(skb, true) || match_by_address(skb);
}

SEC("socket")
int latch_match_old_by_address(struct __sk_buff *skb)
{
	return match(skb, false) || match_by_address(skb);
}

// Names the types that no map mentions, so that Go gets them too.
struct {
	struct command command;
	struct event event;
	enum endpoint_flag endpoint_flag;
	enum generation generation;
	enum operation operation;
	enum outcome outcome;
	enum relation relation;
	enum sent sent;
	enum stage stage;
	enum via via;
} *exported_types;
