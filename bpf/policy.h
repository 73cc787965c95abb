// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Policy evaluation, in a fixed number of map lookups.
#pragma once

#include "context.h"

#define KEY_BITS(key) (8 * (sizeof(key) - sizeof((key).prefixlen)))

// min_u32 has no branch, since the verifier would follow every combination of them.
static __always_inline __u32 min_u32(__u32 a, __u32 b)
{
	__s64 difference = (__s64)a - b, negative = difference >> 63;
	asm volatile("" : "+r"(negative));
	return b + (difference & negative);
}

// match_port looks the query up in a port table, and keeps in best the decisions that take precedence.
static __noinline int match_port(struct row *best, const __u64 *table, const struct query *q)
{
	if (!table)
		return 0;
	struct port_key key = {
		.prefixlen = KEY_BITS(key),
		.table = *table,
		.protocol = q->protocol,
		.port = {q->port >> 8, q->port},
	};
	struct row *row = bpf_map_lookup_elem(&ports, &key);
	if (!row)
		return 0;
	best->enforced.admin = min_u32(best->enforced.admin, row->enforced.admin);
	best->enforced.lower = min_u32(best->enforced.lower, row->enforced.lower);
	best->audited.admin = min_u32(best->audited.admin, row->audited.admin);
	best->audited.lower = min_u32(best->audited.lower, row->audited.lower);
	return 0;
}

static __always_inline __u64 *table_by_identity(__u64 ruleset, __u64 identity)
{
	if (!identity)
		return NULL;
	struct peer_key key = {ruleset, identity};
	__u64 *table = bpf_map_lookup_elem(&peers, &key);
	if (table || !(identity & ANY_POD))
		return table;
	key.identity = ANY_POD;
	return bpf_map_lookup_elem(&peers, &key);
}

static __always_inline __u64 *table_by_net(__u64 ruleset, const struct addr *addr)
{
	struct net_key key = {.prefixlen = KEY_BITS(key), .is_ipv4 = is_ipv4(addr), .ruleset = ruleset, .addr = *addr};
	return bpf_map_lookup_elem(&nets, &key);
}

static __always_inline __u64 *table_by_name(const struct packet_ctx *c, __u64 ruleset, const struct addr *addr, bool ongoing)
{
	if (!(ruleset & NAMES_DOMAINS))
		return NULL;
	struct name_key key = {ruleset, c->owner, *addr};
	struct name_tables *tables = bpf_map_lookup_elem(&names, &key);
	if (!tables)
		return NULL;
	return ongoing ? &tables->ongoing : &tables->opening;
}

static __always_inline __u32 final_decision(const struct decisions *d)
{
	return ACTION_OF(d->admin) == ACTION_PASS ? d->lower : d->admin;
}

// may_be_node is false for pods and external addresses.
static __always_inline bool may_be_node(const struct addr *addr)
{
	struct address *address = bpf_map_lookup_elem(&addresses, addr);
	return address && !(address->now.identity & ANY_POD);
}

static __always_inline bool denied_behind(const struct packet_ctx *c, const struct host_port *port)
{
	__u64 *target = bpf_map_lookup_elem(&host_ports, port);
	if (!target)
		return false;
	struct denial key = {*target, c->owner};
	return bpf_map_lookup_elem(&denials, &key);
}

// A pod that dials another node's hostPort may be masqueraded on its way, so that only
// this node knows who it is. It therefore applies the Admin Deny rules of the pod behind the port.
static __noinline int match_host_port(const struct packet_ctx *c, const struct query *q, struct result *r)
{
	if (ACTION_OF(r->enforced) != ACTION_ACCEPT || !r->peer_owner || !may_be_node(&q->peer))
		return 0;
	struct host_port port = {.node = r->peer_owner, .port = q->port, .protocol = q->protocol};
	bool denied = denied_behind(c, &port);
	port.addr = q->peer;
	if (denied || denied_behind(c, &port)) {
		r->ruleset = HOST_PORT_RULES;
		r->enforced = r->audited = ACTION_DENY;
	}
	return 0;
}

// lookup_policy answers q as of r->epoch. Whatever is missing leaves NO_DECISION, which denies.
static __noinline int lookup_policy(const struct packet_ctx *c, const struct query *q, bool ongoing, struct result *r)
{
	r->ruleset = r->peer_owner = 0;
	struct endpoint *endpoint = bpf_map_lookup_elem(&endpoints, &c->ifindex);
	if (endpoint) {
		const __u64 *rulesets = r->epoch >= endpoint->since ? endpoint->now : endpoint->before;
		r->ruleset = rulesets[q->direction & 1];
	}

	__u64 identity = 0;
	struct address *address = bpf_map_lookup_elem(&addresses, &q->peer);
	if (address) {
		const struct binding *binding = r->epoch >= address->since ? &address->now : &address->before;
		identity = binding->identity;
		r->peer_owner = binding->owner;
	}
	if (!identity) {
		const __u64 *overflowed = table_by_net(OVERFLOW_NETS, &q->peer);
		identity = overflowed ? *overflowed : 0;
	}

	struct row best = {{NO_DECISION, NO_DECISION}, {NO_DECISION, NO_DECISION}};
	hide_from_verifier(best);
	hide_from_verifier(*r);
	match_port(&best, table_by_identity(r->ruleset, identity), q);
	match_port(&best, table_by_net(r->ruleset, &q->peer), q);
	match_port(&best, table_by_name(c, r->ruleset, &q->peer, ongoing), q);
	r->enforced = final_decision(&best.enforced);
	r->audited = final_decision(&best.audited);
	return 0;
}

// evaluate reports whether policy allows q, for a new or an ongoing flow, and says why in r.
static __noinline bool evaluate(const struct packet_ctx *c, const struct query *q, bool ongoing, struct result *r)
{
	*r = (struct result){READ_ONCE(c->state->epoch), 0, 0, ACTION_ACCEPT, ACTION_ACCEPT};
	// The daemon deletes old rows as soon as it has raised the epoch, so a
	// result counts only if the epoch did not change meanwhile.
#pragma nounroll
	for (int tries = 0; tries < 3 && q->relation != RELATION_NODE; tries++) {
		r->epoch = READ_ONCE(c->state->epoch);
		load_fence(c->key.pod);
		lookup_policy(c, q, ongoing, r);
		load_fence(c->key.pod);
		if (r->epoch == READ_ONCE(c->state->epoch))
			break;
	}
	if (q->direction == EGRESS)
		match_host_port(c, q, r);
	hide_from_verifier(*r);
	enum action action = ACTION_OF(r->enforced);
	return action == ACTION_ACCEPT || (action == ACTION_ISOLATE && q->relation == RELATION_SELF);
}
