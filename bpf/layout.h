// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The keys and values of the pinned maps. They outlive the program that made
// them: a change of size or meaning needs a new pin format and a migration.
#pragma once

#include <linux/types.h>

// An IPv6 address, or an IPv4 one mapped into ::ffff:0:0/96.
struct addr {
	__be32 word[4];
};

enum direction {
	INGRESS,
	EGRESS,
};

// ---- Policy

// A decision is a rule's rank in its rule set, shifted left by two, and an
// action. The lower of two decisions is the one that takes precedence.
enum action {
	ACTION_DENY,
	ACTION_ACCEPT,
	ACTION_ISOLATE, // deny, except from a pod to itself
	ACTION_PASS,    // leave it to the lower tiers
};
#define ACTION_OF(decision) ((decision) & 3)
#define NO_DECISION 0xffffffff

// The first matching rule of the Admin tier, and of the tiers below it. They
// stay apart because a Pass found by identity must mask a Deny found by CIDR.
struct decisions {
	__u32 admin;
	__u32 lower;
};

struct row {
	struct decisions enforced;
	struct decisions audited;
};

// Pods' identities are odd. This one's rows serve pods that have none of their own.
#define ANY_POD 1
// In nets, this rule set maps the addresses that did not fit in addresses to their overflow identity.
#define OVERFLOW_NETS 2
// In a result, this rule set means a denial by the rules behind a hostPort.
#define HOST_PORT_RULES 1
// The low bits of a rule set's number say if it denies anything, and if it names domains.
#define RESTRICTS 1
#define NAMES_DOMAINS 2

struct binding {
	__u64 identity;
	__u64 owner; // tells a pod from the next one to get its address
};

// Addresses and endpoints hold two versions, and the epoch picks one. So any
// number of writes take effect together, when the daemon raises the epoch.
struct address {
	__u64 since;
	struct binding now;
	struct binding before;
};

enum endpoint_flag {
	ENDPOINT_BRIDGED = 1,  // a bridge's port
	ENDPOINT_ROUTES = 2,   // may send from any address
	ENDPOINT_LEARNING = 4, // being adopted: tracked, but not yet denied
	ENDPOINT_BY_ADDRESS = 8, // has no hooks, and need not be an interface (byaddress.h)
	ENDPOINT_REJECTS = 16,   // the daemon answers what policy denies
};

// One host-side veth, or a pod that has none.
struct endpoint {
	__u64 since;
	__u64 now[2]; // rule sets, by direction
	__u64 before[2];
	__u64 owner;
	__u32 pod; // the index of the pod's first veth, which keys its flows
	__u32 flags;
	__u8 bridge_mac[6];
	__u8 pad[2];
};

// Where an address on this node lives.
struct local {
	__u64 owner;
	__u32 ifindex;
	__u32 pad;
};

struct peer_key {
	__u64 ruleset;
	__u64 identity;
};

struct net_key {
	__u32 prefixlen;
	__u32 is_ipv4; // keeps ::/0 from matching mapped addresses
	__u64 ruleset;
	struct addr addr;
};

struct port_key {
	__u32 prefixlen;
	__u32 zero;
	__u64 table;
	__u8 protocol;
	__u8 port[2]; // big-endian, so that ranges are prefixes
	__u8 pad[5];
};

// An address that a pod has learned from DNS.
struct name_key {
	__u64 ruleset;
	__u64 owner;
	struct addr addr;
};

// Port tables. The second includes expired names, which still allow open flows.
struct name_tables {
	__u64 opening;
	__u64 ongoing;
};

// A port that a node forwards to a pod with Admin Deny rules. It leads to a number for those rules, its target.
struct host_port {
	__u64 node;       // its owner number
	struct addr addr; // zero for all of the node's addresses
	__u16 port;
	__u8 protocol;
	__u8 pad[5];
};

// A pod on this node that a target's rules deny.
struct denial {
	__u64 target;
	__u64 sender;
};

// ---- Flows

// A flow as its pod sees it, the same for both directions.
struct flow_key {
	__u32 pod;
	struct addr local;
	struct addr remote;
	__u16 local_port;
	__u16 remote_port;
	__u8 protocol;
	__u8 echo; // for ICMP echoes, one more than the requests' direction
	__u8 pad[2];
};

// A flow's stage picks its timeout.
enum stage {
	STAGE_HANDSHAKE,
	STAGE_ESTABLISHED,
	STAGE_HALF_CLOSED,
	STAGE_CLOSED,
	STAGE_RESET,
	STAGE_DATAGRAM,
	STAGE_STREAM,
	STAGE_OTHER,
	STAGES,
};

// Who a flow's other end is, where its address does not tell.
enum relation {
	RELATION_PEER,
	RELATION_NODE, // the node itself opened the flow
	RELATION_SELF, // the pod reached itself through a Service
};

// How the packet that opened an inbound flow came.
enum via {
	VIA_NOTHING,
	VIA_MASQUERADE,
	VIA_NETWORK, // from the node itself, by way of another host
};

enum sent {
	SENT_ACK = 1, // or any packet of a protocol that has no handshake
	SENT_FIN = 2,
};

// The input of a policy lookup.
struct query {
	struct addr peer; // behind a Service, the backend; behind masquerade, the client
	__u16 port;       // the destination port after NAT
	__u8 protocol;
	__u8 direction;
	__u8 relation;
	__u8 via;
	__u16 peer_port; // an inbound packet's source port before NAT, if its address was replaced
};

struct flow {
	__u64 epoch;  // the last in which it was evaluated and allowed, or zero. Counts only while it is not cut.
	__u64 opened; // in jiffies
	__u64 seen;
	__u64 owner;
	__u64 peer_owner;
	struct query query;
	__u32 acked;  // the pod's latest TCP acknowledgement
	__u8 sent[2]; // by the packets' direction: two CPUs never share a byte
	__u8 stage;
	__u8 cut; // now forbidden; kept so that neither end can reopen it
	__u8 over_quota;
	__u8 superseded; // in the direct table, while a SYN on its ports waits in a hash table
	__u8 pad[6];
};

// An entry of the direct-mapped flow table. It is empty while key.pod is zero.
struct direct_entry {
	__u32 lockers; // CPUs that hold it or are trying to; see try_lock
	struct flow_key key;
	struct flow flow;
};

// What one pod has used. The rates count within the second that began at window.
struct usage {
	__s64 flows;
	__u64 window;
	__s32 unanswered;
	__u32 events[2]; // for packets dropped, and passed
	__u32 dns_answers;
};

// A pre-NAT tuple: a packet as from_pod saw it, before any translation.
struct prenat {
	__u64 seen;
	struct flow_key key;
	__u32 ifindex;
	__u32 fingerprint;
	__u32 pad;
};

// A sender's pre-NAT tuple, kept until the verdict program has seen its packet.
struct sender_entry {
	__u32 lockers; // CPUs that hold it or are trying to; see try_lock
	__u32 index;   // the packet's index in the ring; zero while the entry is free
	struct prenat tuple;
};

// ---- Shared with the daemon through memory

struct state {
	__u64 epoch;
	__u32 disabled;
	__u32 hz;
	__u32 timeouts[STAGES]; // in jiffies
	__u32 ring_per_cpu;
	__u32 deferred_mark;
	__u32 pod_quota;     // answered flows that a pod may have
	__u32 pod_reserve;   // and may have even above the high-water mark
	__u32 high_water;       // the total from which pods are held to their reserve
	__u32 pending_share; // unanswered flows a second before a pod counts as flooding
	__u32 event_rate;
	__u32 dns_ifindex; // the daemon's tap device
	__u64 dns_lease;   // until when the daemon promises to pass answers on
	__u8 salt[16];     // keys the daemon's hashes
	__u32 direct_entries;  // how many entries of the direct table new flows may take
	__u32 by_address; // nonzero if any endpoint is enforced by address
	__u64 event_window;    // when the second began in which the node made node_events
	__u32 node_events;
	__u32 node_event_rate; // past it, a pod gets only its first few
	__s64 flows;           // off the cache lines that every packet reads
};

// The epoch of the last change that could affect a flow, by the flow's pod and by its peer's
// address. Those that share an entry cost each other an evaluation, and nothing else.
#define POD_BITS 12
#define PEER_BITS 16
struct marks {
	__u64 pods[1 << POD_BITS];
	__u64 peers[1 << PEER_BITS];
};

// ---- Reports

// Each outcome has a counter, and those that concern one flow make an event.
enum outcome {
	OUTCOME_ALLOWED,
	OUTCOME_DENIED,
	OUTCOME_CUT,
	OUTCOME_MALFORMED,
	OUTCOME_SPOOFED,
	OUTCOME_ORPHAN_FRAGMENT,
	OUTCOME_NO_ENDPOINT,
	OUTCOME_OVER_QUOTA,
	OUTCOME_EVENTS_LOST,
	OUTCOMES,
	OUTCOME_STILL_CUT, // a further packet of a cut flow, which the daemon only answers
};

// The output of a policy lookup.
struct result {
	__u64 epoch;
	__u64 ruleset;
	__u64 peer_owner;
	__u32 enforced;
	__u32 audited;
};

struct event {
	__u64 time; // CLOCK_MONOTONIC
	struct result result;
	struct query query;
	struct flow_key key;
	__u32 outcome;
	// What a refusal needs of the packet. The events of an older program end before this.
	__u32 seq;
	__u32 ack;
	__u32 incoming;
	__u8 flags;
	__u8 dir;
	__u8 reject;
	__u8 pad;
};
