package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// The kind, and the name of the one TrafficReport in each namespace.
const (
	TrafficReportKind = "TrafficReport"
	TrafficReportName = "traffic"
)

// TrafficReport lists the distinct connections of one namespace's pods. Only the hub writes it.
type TrafficReport struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Coverage Coverage `json:"coverage"`
	// Connections has the denials first, newest first.
	Connections []Connection `json:"connections,omitempty"`
	// Compressed continues Connections, as gzipped JSON, if the report would otherwise pass its size limit.
	Compressed []byte `json:"compressed,omitempty"`
}

// Coverage says what a report is evidence of.
type Coverage struct {
	// Since and Until are the period. Until is the last write: a new connection
	// causes one within seconds, and a known one within an hour.
	Since metav1.Time `json:"since"`
	Until metav1.Time `json:"until"`
	// SilentNodes run pods of the namespace, and were not connected at the last write.
	SilentNodes int32 `json:"silentNodes,omitempty"`
	// Loss is absent if nothing was lost in the period.
	Loss *Loss `json:"loss,omitempty"`
}

// Loss counts what a report should have and does not.
type Loss struct {
	// Records are flow records that were sampled away or could not be attributed.
	Records int64 `json:"records,omitempty"`
	// Evicted are entries that were dropped to keep within a size limit.
	Evicted int64 `json:"evicted,omitempty"`
	// Last is the time of the latest loss.
	Last metav1.Time `json:"last"`
}

// Verdict is what happened to a connection.
type Verdict string

// The verdicts.
const (
	VerdictAllow Verdict = "allow"
	// VerdictAudit passed, and would be denied if audit mode ended.
	VerdictAudit Verdict = "audit"
	VerdictDeny  Verdict = "deny"
	// VerdictCut was open when a change of policy forbade it.
	VerdictCut Verdict = "cut"
)

// Connection stands for all connections that have the same ends, port and verdict.
type Connection struct {
	From End `json:"from"`
	// To is the backend, if a Service was dialled.
	To End `json:"to"`
	// Service was last dialled: NAMESPACE/NAME, or ADDRESS:PORT if no Service has that address.
	Service string `json:"service,omitempty"`
	// Domain is the name that the source resolved. To then has the latest of its addresses.
	Domain string `json:"domain,omitempty"`
	// Protocol is TCP, UDP, SCTP, ICMP, ICMPv6 or a number.
	Protocol string `json:"protocol"`
	// Port is To's port. With EndPort, the entry is a scan of some ports from Port to EndPort.
	Port    int32   `json:"port,omitempty"`
	EndPort int32   `json:"endPort,omitempty"`
	Verdict Verdict `json:"verdict"`
	// Egress and Ingress are the latest decisions for the source and the destination. One is
	// absent if its end is no pod, was not reached or left no record.
	Egress  *Decision `json:"egress,omitempty"`
	Ingress *Decision `json:"ingress,omitempty"`

	FirstSeen metav1.Time `json:"firstSeen"`
	LastSeen  metav1.Time `json:"lastSeen"`
	// Count is approximate. It counts connections, not packets or retries.
	Count int64 `json:"count"`
}

// Any stands for a name in an End that is hidden, unknown, or one of several.
const Any = "*"

// End is a workload (Namespace and Workload), a node (Node and Address), or something outside (Address).
type End struct {
	Namespace string `json:"namespace,omitempty"`
	// Workload is KIND/NAME, such as Deployment/web or CronJob/backup, or Pod/NAME for a pod without a controller.
	Workload string `json:"workload,omitempty"`
	Node     string `json:"node,omitempty"`
	// Address is an address, or the smallest network that holds several.
	Address string `json:"address,omitempty"`
}

// Decision is what the policies of one end said. For an end in another namespace it has only the verdict.
type Decision struct {
	Verdict Verdict `json:"verdict"`
	// Policy, as KIND/NAME, and Rule, from 0, name the rule that matched.
	Policy string `json:"policy,omitempty"`
	Rule   *int32 `json:"rule,omitempty"`
	// IsolatedBy are the first few policies, as KIND/NAME, that isolate the pod and had no matching rule.
	IsolatedBy []string `json:"isolatedBy,omitempty"`
}

// Stops reports whether the verdict kept packets from passing.
func (v Verdict) Stops() bool { return v == VerdictDeny || v == VerdictCut }

// IsPod reports whether e is one or more pods.
func (e End) IsPod() bool { return e.Namespace != "" }

// IsOutside reports whether e is neither a pod nor a node.
func (e End) IsOutside() bool { return e.Namespace == "" && e.Node == "" }
