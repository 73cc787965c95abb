// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The programs' entry points. docs/architecture.md shows where each is attached.

#include "control.h"
#include "verdict.h"
#include "veth.h"

#include <bpf/bpf_core_read.h>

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
	return obey(skb);
}

// The verdict as a netfilter link. The loader finds these fields in the running kernel.
struct sk_buff {
	unsigned long _nfct;
	int skb_iif;
	__u16 tc_index;
} __attribute__((preserve_access_index));

struct bpf_nf_ctx {
	struct sk_buff *skb;
} __attribute__((preserve_access_index));

extern int bpf_dynptr_from_skb(struct __sk_buff *skb, __u64 flags, struct bpf_dynptr *to) __ksym;

#define NF_DROP 0
#define NF_ACCEPT 1
#define CT_INFO_MASK 7
#define CT_NEW 2
#define CT_UNTRACKED 7

SEC("netfilter")
int latch_verdict(struct bpf_nf_ctx *ctx)
{
	struct sk_buff *skb = ctx->skb;
	__u32 info = bpf_core_field_exists(skb->_nfct) ? skb->_nfct & CT_INFO_MASK : 0;
	bool anew = info == CT_NEW || info == CT_UNTRACKED;
	if (!needs_verdict(skb->skb_iif, skb->tc_index, anew))
		return NF_ACCEPT;
	struct bpf_dynptr packet;
	if (bpf_dynptr_from_skb((struct __sk_buff *)skb, 0, &packet))
		return NF_DROP;
	return verdict(READ_DYNPTR, &packet, skb->tc_index, anew) ? NF_ACCEPT : NF_DROP;
}

// The verdict as xt_bpf matches, which match what must be dropped. They cannot
// see conntrack, so the rules around them pick one by the packet's state.
static __always_inline int match(struct __sk_buff *skb, bool anew)
{
	return needs_verdict(skb->ingress_ifindex, skb->tc_index, anew) &&
	       !verdict(READ_SOCKET_FILTER, skb, skb->tc_index, anew);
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
} *exported_types;
