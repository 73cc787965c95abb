// Package hubv1 has the gRPC services between latchd and latch-hub.
package hubv1

import "time"

const (
	// Name is the audience of a daemon's token and the DNS name in a replica's certificate.
	// It also names the hub's service account, its Lease and the ConfigMap of its certificates.
	Name = "latch-hub"
	// DaemonAccount is the daemons' service account, in the hub's namespace.
	DaemonAccount = "latch"
	// DaemonSet runs the daemons, in the same namespace.
	DaemonSet = "latch"
	// DefaultNamespace is where Latch is installed unless a flag says otherwise.
	DefaultNamespace = "kube-system"
	// MaxRequest is the size in bytes of the largest message that the hub accepts.
	MaxRequest = 4 << 20
)

// What daemon and hub agree on for FeedService.
const (
	// FeedInterval is the longest that a replica stays silent.
	FeedInterval = time.Second
	// MaxSilence is how long a daemon waits for a message before it leaves the replica.
	MaxSilence = 4 * time.Second
	// MaxLag is how long a daemon stays with a replica that is stale, or lacks a change that the daemon knows of.
	MaxLag = 5 * time.Second
)

// What daemon and hub agree on for StatusService.
const (
	// AcknowledgeInterval is the longest that a daemon stays silent.
	AcknowledgeInterval = 5 * time.Second
	// SurveyTimeout is how long the hub waits for the daemons' answers.
	SurveyTimeout = 5 * time.Second
	// MaxDegraded bounds the policies in a DegradedPolicies.
	MaxDegraded = 256
	// MaxCause bounds the characters of a Cause's reason and message.
	MaxCause = 400
)

// ReasonNodeAudit is the reason of a node that audits every policy. It degrades only the policies that are not in audit mode themselves.
const ReasonNodeAudit = "NodeInAuditMode"

// What daemon and hub agree on for ReportService.
const (
	// ReportInterval is the longest that a daemon keeps its counts to itself.
	ReportInterval = 5 * time.Minute
	// MaxConnections bounds the connections in one request.
	MaxConnections = 1000
)
