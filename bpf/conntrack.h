// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Reading the kernel's conntrack entry of a packet, which stays attached until the packet leaves the node.
#pragma once

#include "parse.h"

#include <bpf/bpf_core_read.h>

// The loader finds these fields in the running kernel. Without BTF they stay as declared
// here, which is where 64-bit kernels have them unless their spinlocks are larger than usual.
struct sk_buff {
	__u8 before[104];
	unsigned long _nfct;
	// Only the netfilter link reads these, and it needs BTF.
	unsigned char *data;
	int skb_iif;
	__u16 tc_index;
} __attribute__((preserve_access_index));

struct nf_conntrack_tuple {
	struct {
		struct addr addr;
		__be16 port;
		__u16 other;
	} src, dst;
};

struct nf_conntrack_tuple_hash {
	__u64 before[2];
	struct nf_conntrack_tuple tuple;
} __attribute__((preserve_access_index));

struct nf_conn {
	__u64 before[2];
	struct nf_conntrack_tuple_hash tuplehash[2]; // as packets arrive, in each direction
} __attribute__((preserve_access_index));

// The low bits of _nfct. The rest points to the entry.
#define CT_INFO_MASK 7
#define CT_NEW 2
#define CT_IS_REPLY 3 // and above
#define CT_UNTRACKED 7

extern void *bpf_rdonly_cast(const void *object, __u32 type) __ksym __weak;

// Set by the daemon where the kernel has that function. It is quicker than the helper, and lockdown allows it.
volatile const bool reads_by_cast;

static __always_inline void read_kernel(struct addr *to, const void *from)
{
	if (reads_by_cast)
		*to = *(const struct addr *)bpf_rdonly_cast(from, bpf_core_type_id_kernel(struct in6_addr));
	else
		bpf_probe_read_kernel(to, sizeof(*to), from);
}

static __always_inline void read_address(struct addr *to, const struct addr *from, bool ipv4)
{
	read_kernel(to, from);
	if (ipv4)
		*to = mapped(to->word[0]);
}

// undo_source_nat puts in q the source that the packet had when it entered the node, if NAT has replaced it.
static __noinline int undo_source_nat(const struct __sk_buff *skb, const struct addr *present, struct query *q)
{
	if (!bpf_core_field_exists(struct sk_buff, _nfct))
		return 0;
	struct addr read, source;
	read_kernel(&read, (void *)skb + bpf_core_field_offset(struct sk_buff, _nfct));
	void *entry = (void *)((__u64)read.word[1] << 32 | (read.word[0] & ~CT_INFO_MASK));
	if (!entry)
		return 0;
	bool reply = (read.word[0] & CT_INFO_MASK) >= CT_IS_REPLY, ipv4 = is_ipv4(present);
	struct nf_conntrack_tuple *first = entry + bpf_core_field_offset(struct nf_conn, tuplehash[0].tuple);
	struct nf_conntrack_tuple *second = entry + bpf_core_field_offset(struct nf_conn, tuplehash[1].tuple);
	struct nf_conntrack_tuple *arrived = reply ? second : first, *answer = reply ? first : second;
	read_address(&source, &arrived->src.addr, ipv4);
	if (same_addr(&source, present))
		return 0;
	// Answers go to the source that the packet has now. If not, these are not its tuples.
	read_address(&read, &answer->dst.addr, ipv4);
	if (!same_addr(&read, present))
		return 0;
	read_kernel(&read, &arrived->src.port);
	q->peer = source;
	q->peer_port = bpf_ntohs(read.word[0]);
	q->via = reply ? VIA_NOTHING : VIA_MASQUERADE;
	return 0;
}
