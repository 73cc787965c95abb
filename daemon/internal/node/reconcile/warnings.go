package reconcile

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/health"
)

// maxListed keeps a problem readable when many objects share it.
const maxListed = 20

// warnings tell the operator and the author of each object that does not take effect as written.
type warnings struct {
	health *health.Health
	record func(model.Event)

	faulty []*model.Policy // replaced at each change, since snapshots share it
	modes  map[model.ObjectID]model.Event
	limits []model.Event
	// naming has the policies that name a Service.
	naming map[model.ObjectID]*model.Policy
	// services has what was wrong with those at the last check, and whether that has been reported.
	services map[model.Event]bool
}

// objectsChanged follows the policies and namespaces of an update.
func (w *warnings) objectsChanged(update model.Update) {
	if len(update.Policies)+len(update.Namespaces) == 0 {
		return
	}
	w.faulty = slices.DeleteFunc(slices.Clone(w.faulty), func(p *model.Policy) bool {
		_, changed := update.Policies[p.ObjectID()]
		return changed
	})
	for id, p := range update.Policies {
		if p == nil {
			p = &model.Policy{}
		}
		if p.Fault != "" {
			w.faulty = append(w.faulty, p)
		}
		delete(w.naming, id)
		if p.Services() != nil {
			w.naming[id] = p
		}
		w.setMode(id, p.UID, p.ModeProblem)
	}
	for name, ns := range update.Namespaces {
		if ns == nil {
			ns = &model.Namespace{}
		}
		w.setMode(model.ObjectID{Kind: model.KindNamespace, Key: model.Key{Name: name}}, ns.UID, ns.LabelProblem())
	}
	var lines []string
	for event := range maps.Values(w.modes) {
		lines = append(lines, event.Object.String()+": "+event.Message)
	}
	slices.Sort(lines)
	w.health.Report(health.Labels, summarize(lines))
}

func (w *warnings) setMode(id model.ObjectID, uid, problem string) {
	event := model.Event{Object: id, UID: uid, Reason: "InvalidMode", Message: problem}
	if problem == "" {
		delete(w.modes, id)
	} else if w.modes[id] != event {
		w.modes[id] = event
		w.record(event)
	}
}

// checkServices reports the service peers that allow nothing. It waits for a
// second check, since a policy is often applied just before its Service.
func (w *warnings) checkServices(state *model.State) {
	found := map[model.Event]bool{}
	var lines []string
	for id, p := range w.naming {
		message := unusableServices(state, p)
		if message == "" {
			continue
		}
		event := model.Event{Object: id, UID: p.UID, Reason: "UnusableService", Message: message}
		reported, known := w.services[event]
		found[event] = known
		if known {
			lines = append(lines, id.String()+": "+message)
		}
		if known && !reported {
			w.record(event)
		}
	}
	w.services = found
	slices.Sort(lines)
	w.health.Report(health.Services, summarize(lines))
}

// unusableServices describes the first such peer of a policy, and counts the others.
func unusableServices(state *model.State, p *model.Policy) string {
	var problems []string
	for i, rule := range p.Sides[model.Egress].Rules {
		for _, peer := range rule.Peers {
			if peer.Service != nil && state.ServiceProblem(&rule, *peer.Service) != "" {
				problems = append(problems, fmt.Sprintf("a peer of egress rule %d allows nothing: %s", i, state.ServiceProblem(&rule, *peer.Service)))
			}
		}
	}
	if len(problems) > 1 {
		return fmt.Sprintf("%s (and %d more)", problems[0], len(problems)-1)
	}
	return strings.Join(problems, "")
}

// compiled follows what is past a limit.
func (w *warnings) compiled(result *compile.Result) {
	w.health.Report(health.Limits, summarize(result.Problems))
	if slices.Equal(w.limits, result.Warnings) {
		return
	}
	known := make(map[model.Event]bool, len(w.limits))
	for _, event := range w.limits {
		known[event] = true
	}
	for _, event := range result.Warnings {
		if !known[event] {
			w.record(event)
		}
	}
	w.limits = result.Warnings
}

func summarize(lines []string) error {
	switch {
	case len(lines) == 0:
		return nil
	case len(lines) > maxListed:
		return fmt.Errorf("%s; and %d more", strings.Join(lines[:maxListed], "; "), len(lines)-maxListed)
	}
	return errors.New(strings.Join(lines, "; "))
}
