package ack

import (
	"fmt"
	"maps"
	"slices"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/podstate"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// maxPerNamespace keeps one namespace's policies from using up hubv1.MaxDegraded.
const maxPerNamespace = 16

func cause(reason, message string) *hubv1.Cause {
	return &hubv1.Cause{Reason: reason, Message: fmt.Sprintf("%.*s", hubv1.MaxCause, message)}
}

// acknowledgement returns what there is to say now. Every tenant can read the causes, so they quote none of the node's errors.
func (r Reporter) acknowledgement() *hubv1.AcknowledgeRequest {
	// Until then, pods that ran before the daemon may not be adopted.
	started := r.Node.Health.HasStarted()
	s := r.Node.Loop.Snapshot()
	ack := &hubv1.AcknowledgeRequest{}
	if started {
		ack.Versions = s.Versions
		ack.Degraded, ack.Unenforced = degraded(s)
	}
	switch {
	case r.Node.Datapath.Disabled():
		ack.Unenforced = cause(podstate.Disabled, "everything passes there until `latchd enable`")
	case r.Node.Health.Err(health.Verdict) != nil:
		ack.Unenforced = cause(podstate.HookMissing, "the program that gives verdicts is not attached")
	case s.Model.AuditAll:
		ack.Unenforced = cause(hubv1.ReasonNodeAudit, "its daemon runs with --audit, so what policy denies passes")
	}
	switch {
	case !started:
		ack.Stalled = cause("Starting", "its daemon has yet to read the cluster and adopt the running pods")
	case s.Err != nil:
		ack.Stalled = cause(podstate.PolicyOutdated, "a write to its kernel has failed")
	case !r.Node.Source.Status().StaleSince.IsZero():
		ack.Stalled = cause(podstate.SourceStale, "its daemon cannot follow the cluster")
	}
	return ack
}

// degraded lists the policies that are not enforced as written. If they are too many, it returns a cause for the whole node.
func degraded(s *reconcile.Snapshot) (*hubv1.DegradedPolicies, *hubv1.Cause) {
	causes := map[model.ObjectID]*hubv1.Cause{}
	for _, warning := range s.Compiled.Warnings {
		causes[warning.Object] = cause(podstate.OverLimit, warning.Message)
	}
	for _, p := range s.Faulty {
		causes[p.ObjectID()] = cause(podstate.PolicyNotUnderstood, p.Fault)
	}
	counts := map[string]int{}
	for id := range causes {
		counts[id.Namespace]++
	}
	maps.DeleteFunc(causes, func(id model.ObjectID, _ *hubv1.Cause) bool { return counts[id.Namespace] > maxPerNamespace })
	for namespace, n := range counts {
		if n > maxPerNamespace {
			causes[model.ObjectID{Key: model.Key{Namespace: namespace}}] = cause("TooManyDegraded",
				"too many policies beside it are not enforced as written to say which; each has an Event")
		}
	}
	list := &hubv1.DegradedPolicies{}
	if len(causes) > hubv1.MaxDegraded {
		return list, cause("TooManyDegraded", "too many policies are not enforced as written there to say which; each has an Event")
	}
	for _, id := range slices.SortedFunc(maps.Keys(causes), model.ObjectID.Compare) {
		list.Policies = append(list.Policies, &hubv1.DegradedPolicy{Kind: id.Kind, Namespace: id.Namespace, Name: id.Name, Cause: causes[id]})
	}
	return list, nil
}
