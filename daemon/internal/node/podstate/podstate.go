// Package podstate gives each pod on the node its one state, and publishes that.
package podstate

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/internal/printable"
)

// The reasons for each state. docs/pod-states.md explains them.
const (
	// Pending
	NoSandbox = "NoSandbox"
	Attaching = "Attaching"
	Adopting  = "Adopting"
	// Degraded
	PolicyOutdated      = "PolicyOutdated"
	SourceStale         = "SourceStale"
	PolicyNotUnderstood = "PolicyNotUnderstood"
	OverLimit           = "OverLimit"
	ConnectionsUnknown  = "ConnectionsUnknown"
	// Unenforced
	Disabled     = "Disabled"
	HookMissing  = "HookMissing"
	Bypass       = "Bypass"
	OtherNetwork = "OtherNetwork"
	// OutsidePolicy is the reason only if there is no other.
	OutsidePolicy = "OutsidePolicy"
)

// staleAfter lets a watch break and resume, as they do, without a change to every pod's state.
const staleAfter = time.Minute

// Pod is one of a pod's sandboxes, or a pod that has none.
type Pod struct {
	*model.Pod
	Sandbox *reconcile.Sandbox
	Status  model.PodStatus
}

// Reader works out states from a snapshot, and from what affects every pod at once.
type Reader struct {
	Datapath      *datapath.Datapath
	Source        model.Source
	Health        *health.Health
	OutsidePolicy model.OutsidePolicy
	// DNSBypass says how a sandbox can look names up against its policy, or is empty.
	DNSBypass func(*model.State, *reconcile.Sandbox) string
}

// Sandboxes returns each sandbox, and each pod that is bound here and should get one, by name.
func (r Reader) Sandboxes(s *reconcile.Snapshot) []Pod {
	node := r.nodeStatuses(s)
	var all []Pod
	for _, sandbox := range s.Sandboxes {
		all = append(all, Pod{sandbox.Pod, sandbox, r.statusOf(s, sandbox, node)})
	}
	for pod := range s.Model.LocalPods() {
		if !pod.Finished && !s.Model.HasSandbox(pod) {
			all = append(all, Pod{Pod: pod, Status: status(model.Pending, NoSandbox, "it has no sandbox")})
		}
	}
	slices.SortStableFunc(all, func(a, b Pod) int { return cmp.Or(a.Compare(b.Key), cmp.Compare(a.UID, b.UID)) })
	return all
}

// Pods is Sandboxes with only the worst of each pod's.
func (r Reader) Pods(s *reconcile.Snapshot) (pods []Pod) {
	for _, p := range r.Sandboxes(s) {
		if last := len(pods) - 1; last < 0 || !pods[last].Same(p.Pod) {
			pods = append(pods, p)
		} else if p.Status.State > pods[last].Status.State {
			pods[last] = p
		}
	}
	return pods
}

// Of returns one sandbox's state.
func (r Reader) Of(s *reconcile.Snapshot, sandbox *reconcile.Sandbox) model.PodStatus {
	return r.statusOf(s, sandbox, r.nodeStatuses(s))
}

func status(state model.PodState, reason, message string) model.PodStatus {
	return model.PodStatus{State: state, Reason: reason, Message: printable.Text(fmt.Sprintf("%.500s", message))}
}

func (r Reader) nodeStatuses(s *reconcile.Snapshot) (found []model.PodStatus) {
	if r.Datapath.Disabled() {
		found = append(found, status(model.Unenforced, Disabled, "everything passes on this node until `latchd enable`"))
	}
	if err := r.Health.Err(health.Verdict); err != nil {
		found = append(found, status(model.Unenforced, HookMissing, err.Error()))
	}
	if s.Err != nil {
		found = append(found, status(model.Degraded, PolicyOutdated, s.Err.Error()))
	}
	switch source := r.Source.Status(); {
	case s.Stage != reconcile.Writing:
		found = append(found, status(model.Degraded, SourceStale, "latchd has yet to read "+source.Name+", so the policy is the last daemon's"))
	case !source.StaleSince.IsZero() && time.Since(source.StaleSince) > staleAfter:
		found = append(found, status(model.Degraded, SourceStale, "latchd has not followed "+source.Name+" since "+source.StaleSince.UTC().Format(time.RFC3339)))
	}
	return found
}

// statusOf returns the worst of all that can be said of a sandbox, and of equals the first.
func (r Reader) statusOf(s *reconcile.Snapshot, sandbox *reconcile.Sandbox, node []model.PodStatus) model.PodStatus {
	found := append(slices.Clip(node), model.PodStatus{State: model.Enforced})
	add := func(state model.PodState, reason, message string) {
		if message != "" {
			found = append(found, status(state, reason, message))
		}
	}
	switch sandbox.Phase {
	case reconcile.Attaching:
		add(model.Pending, Attaching, "its ADD is under way")
	case reconcile.Learning:
		add(model.Pending, Adopting, "it started without Latch, and is being adopted")
	case reconcile.Seeding, reconcile.Active:
		add(model.Degraded, ConnectionsUnknown, sandbox.Unseeded)
		add(model.Unenforced, Bypass, sandbox.Bypass)
		add(model.Unenforced, Bypass, r.DNSBypass(s.Model, sandbox))
		for _, i := range sandbox.Interfaces {
			add(model.Unenforced, HookMissing, i.Unhooked)
			// The kernel is asked, because the snapshot learns of another's program only at the next check.
			if err := r.Datapath.CheckOrder(i.Index); err != nil {
				add(model.Unenforced, HookMissing, fmt.Sprintf("%s: %v", i.Name, err))
			}
		}
		reason := OutsidePolicy
		if len(r.OutsidePolicy.Unlisted(sandbox.Pod)) > 0 {
			reason = OtherNetwork
		}
		add(model.Unenforced, reason, r.OutsidePolicy.Describe(sandbox.Pod))
	}
	add(model.Degraded, OverLimit, s.Compiled.Pod(sandbox.Pod.ID()).Degraded)
	var faults []string
	for _, p := range s.Faulty {
		if !s.Model.Audited(p) && p.Subject.Matches(s.Model.Namespace(sandbox.Pod.Namespace), sandbox.Pod) {
			faults = append(faults, p.ObjectID().String()+": "+p.Fault)
		}
	}
	slices.Sort(faults)
	add(model.Degraded, PolicyNotUnderstood, strings.Join(faults, "; "))
	return slices.MaxFunc(found, func(a, b model.PodStatus) int { return cmp.Compare(a.State, b.State) })
}
