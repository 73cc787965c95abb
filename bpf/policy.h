// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// Questions to rulings, in a fixed number of lookups.
#pragma once

#include "visit.h"

#define KEY_BITS(key) (8 * (sizeof(key) - sizeof((key).prefixlen)))

// lower has no branch, since the verifier would follow every combination of them.
static __always_inline __u32 lower(__u32 a, __u32 b)
{
	__s64 difference = (__s64)a - b, negative = difference >> 63;
	asm volatile("" : "+r"(negative));
	return b + (difference & negative);
}

// merge lets the row that table has for the question compete with the best so far.
static __noinline int merge(struct row *best, const __u64 *table, const struct question *q)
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
	best->enforced.admin = lower(best->enforced.admin, row->enforced.admin);
	best->enforced.lower = lower(best->enforced.lower, row->enforced.lower);
	best->audited.admin = lower(best->audited.admin, row->audited.admin);
	best->audited.lower = lower(best->audited.lower, row->audited.lower);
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

static __always_inline __u64 *table_by_name(const struct visit *v, __u64 ruleset, const struct addr *addr, bool ongoing)
{
	if (!(ruleset & NAMES_DOMAINS))
		return NULL;
	struct name_key key = {ruleset, v->owner, *addr};
	struct name_tables *tables = bpf_map_lookup_elem(&names, &key);
	if (!tables)
		return NULL;
	return ongoing ? &tables->ongoing : &tables->opening;
}

static __always_inline __u32 settle(const struct decisions *d)
{
	return ACTION_OF(d->admin) == ACTION_PASS ? d->lower : d->admin;
}

// consult answers q as of r->epoch. Whatever is missing leaves NO_DECISION, which denies.
static __noinline int consult(const struct visit *v, const struct question *q, bool ongoing, struct ruling *r)
{
	r->ruleset = r->peer_owner = 0;
	struct endpoint *endpoint = bpf_map_lookup_elem(&endpoints, &v->ifindex);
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
		const __u64 *unlisted = table_by_net(UNLISTED, &q->peer);
		identity = unlisted ? *unlisted : 0;
	}

	struct row best = {{NO_DECISION, NO_DECISION}, {NO_DECISION, NO_DECISION}};
	blur(best);
	blur(*r);
	merge(&best, table_by_identity(r->ruleset, identity), q);
	merge(&best, table_by_net(r->ruleset, &q->peer), q);
	merge(&best, table_by_name(v, r->ruleset, &q->peer, ongoing), q);
	r->enforced = settle(&best.enforced);
	r->audited = settle(&best.audited);
	return 0;
}

// judge reports whether policy allows q, for a new or an ongoing flow, and says why in r.
static __noinline bool judge(const struct visit *v, const struct question *q, bool ongoing, struct ruling *r)
{
	*r = (struct ruling){READ_ONCE(v->state->epoch), 0, 0, ACTION_ACCEPT, ACTION_ACCEPT};
	// The daemon collects old rows as soon as it has raised the epoch, so an
	// answer counts only if the epoch stood still meanwhile.
#pragma nounroll
	for (int tries = 0; tries < 3 && q->relation != RELATION_NODE; tries++) {
		r->epoch = READ_ONCE(v->state->epoch);
		consult(v, q, ongoing, r);
		if (r->epoch == READ_ONCE(v->state->epoch))
			break;
	}
	blur(*r);
	enum action action = ACTION_OF(r->enforced);
	return action == ACTION_ACCEPT || (action == ACTION_ISOLATE && q->relation == RELATION_SELF);
}
