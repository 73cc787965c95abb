// Package adminv1 is version 1 of latchd's admin API.
package adminv1

// The words in verdict fields. Only a Flow can be cut.
const (
	VerdictAllow = "allow"
	VerdictDeny  = "deny"
	VerdictCut   = "cut"
)

// The words in direction fields.
const (
	DirectionIngress = "ingress"
	DirectionEgress  = "egress"
)

// The words in Party.Kind.
const (
	KindPod      = "pod"
	KindNode     = "node"
	KindExternal = "external"
)

// The words in Decision.Reason.
const (
	ReasonRule        = "rule"
	ReasonIsolated    = "isolated"
	ReasonNotIsolated = "not-isolated"
	ReasonNotAPod     = "not-a-pod"
	ReasonOwnNode     = "own-node"
	ReasonSelf        = "self"
)

// The words in Choice.Factor.
const (
	FactorSender           = "sender"
	FactorSenderPlacement  = "sender-placement"
	FactorNode             = "node"
	FactorBackend          = "backend"
	FactorBackendPlacement = "backend-placement"
	FactorReceiver         = "receiver"
	FactorAddress          = "address"
	FactorAssumedAddress   = "assumed-address"
)

// The further words in Flow.Reason.
const (
	ReasonSpoofed        = "spoofed"
	ReasonMalformed      = "malformed"
	ReasonOrphanFragment = "orphan-fragment"
	ReasonUnknown        = "unknown"
)

// The words in Endpoint.Ingress and Endpoint.Egress.
const (
	ExposureOpen     = "open"
	ExposureFiltered = "filtered"
	ExposureIsolated = "isolated"
	ExposurePartial  = "partial"
)

// The words in Period.Limit.
const (
	LimitSince   = "since"
	LimitStart   = "start"
	LimitHistory = "history"
)

// FilterAudit is the verdict by which a filter selects the flows that have an Audit.
const FilterAudit = "audit"

// VerdictUnknown is for a user who may not read all that decides.
const VerdictUnknown = "unknown"
