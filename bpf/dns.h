// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// DNS answers to a pod under a domain-name rule go by way of the daemon, which
// allows their addresses and then sends them on.
#pragma once

#include "visit.h"

#define DNS_PORT 53
#define DNS_RELEASED_MARK 0x1a7c0000 // on answers that the daemon sends on
#define DNS_ANSWERS_PER_SECOND 4096  // for one pod, so that it cannot hold up the others

// held_for_daemon reports whether the daemon has a copy of the packet and will
// deliver it. Its device goes when it dies, and its lease when it hangs.
static __noinline bool held_for_daemon(struct __sk_buff *skb, const struct visit *v)
{
	const struct packet *p = &v->packet;
	if (p->sport != DNS_PORT || (p->protocol != IPPROTO_UDP && p->protocol != IPPROTO_TCP))
		return false;
	if (skb->mark == DNS_RELEASED_MARK && !skb->ingress_ifindex)
		return false;
	struct usage *used = pod_usage(v);
	if (!v->state->dns_ifindex || !used || used->dns_answers++ >= DNS_ANSWERS_PER_SECOND)
		return false;
	return !bpf_clone_redirect(skb, v->state->dns_ifindex, 0) && (__s64)(v->state->dns_lease - v->now) > 0;
}
