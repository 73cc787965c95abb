package analyze

import (
	"fmt"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

const seeds = 100

// votes counts, for two ends and a probe, the connections for which something holds and does not.
type votes map[ballot][2]int

type ballot struct {
	from, to string
	probe
}

func (v votes) cast(b ballot, holds bool) {
	count := v[b]
	if holds {
		count[0]++
	} else {
		count[1]++
	}
	v[b] = count
}

// check wants a port listed if anything voted for it, and partial if not everything did.
func (v votes) check(t *testing.T, what string, listed map[[2]string][2]Ports) (partials int) {
	t.Helper()
	for b, count := range v {
		got := listed[[2]string{b.from, b.to}]
		partial := count[0] > 0 && count[1] > 0
		if got[0].Contains(b.protocol, b.port) != (count[0] > 0) || got[1].Contains(b.protocol, b.port) != partial {
			t.Fatalf("%s %v: the evaluator says yes %d times and no %d times, but the ports are %s, partly %s", what, b, count[0], count[1], got[0], got[1])
		}
		if partial {
			partials++
		}
	}
	return partials
}

func TestTheMatrixAgreesWithTheEvaluator(t *testing.T) {
	partials := 0
	for seed := range seeds {
		s, afterAudit := newWorld(seed).state(), seed%2 == 0
		m := must.Get(NewMatrix(t.Context(), s, Options{AfterAudit: afterAudit, narrow: new(seed % 10)}))
		listed, allowed := map[[2]string][2]Ports{}, votes{}
		for r := range m.Reaches() {
			listed[[2]string{r.From, r.To}] = [2]Ports{r.Ports, r.Partial}
		}
		eachConnection(s, m.Ends, func(from, to location) {
			for _, p := range probes() {
				allowed.cast(ballot{from.end, to.end, p}, evaluate(s, from, to, p, afterAudit))
			}
		})
		partials += allowed.check(t, fmt.Sprint("seed ", seed), listed)
	}
	if partials == 0 {
		t.Error("no world had replicas that differ")
	}
}

func TestDiffAgreesWithTheEvaluator(t *testing.T) {
	changes := map[Effect]int{}
	for seed := range seeds {
		w, afterAudit := newWorld(seed), seed%3 == 0
		before := w.state()
		proposal := Proposal{Objects: model.Update{Policies: w.policies(2)}, Prune: seed%7 == 0}
		if pod := before.Pod(model.Key{Namespace: "a", Name: "pod1"}); pod != nil {
			template := &model.Pod{Key: model.Key{Namespace: "a", Name: "w0"}, Workload: pod.Workload, Labels: model.LabelsOf(w.labels())}
			proposal.Objects.Pods = map[model.Key]*model.Pod{template.Key: template}
		}
		after := must.Get(proposal.After(before))
		d := must.Get(Diff(t.Context(), before, after, Options{AfterAudit: afterAudit, narrow: new(seed % 10)}))

		listed := map[Effect]map[[2]string][2]Ports{Opens: {}, Closes: {}}
		for c := range d.Changes() {
			listed[c.Effect][[2]string{c.From, c.To}] = [2]Ports{c.Ports, c.Partial}
			changes[c.Effect]++
			if len(c.Because) == 0 {
				t.Errorf("seed %d: no reason for %v", seed, c)
			}
		}
		opened, closed := votes{}, votes{}
		eachConnection(before, d.Ends, func(from, to location) {
			for _, p := range probes() {
				was, will := evaluate(before, from, to, p, false), evaluate(after, from, to, p, afterAudit)
				opened.cast(ballot{from.end, to.end, p}, !was && will)
				closed.cast(ballot{from.end, to.end, p}, was && !will)
			}
		})
		opened.check(t, fmt.Sprintf("seed %d opens", seed), listed[Opens])
		closed.check(t, fmt.Sprintf("seed %d closes", seed), listed[Closes])
	}
	if changes[Opens] == 0 || changes[Closes] == 0 {
		t.Errorf("the worlds changed too little: %v", changes)
	}
}

func TestRemovingAllShadowedRulesChangesNoVerdict(t *testing.T) {
	removed := 0
	for seed := range 2 * seeds {
		before := newWorld(seed).state()
		before.Apply(model.Update{Policies: newWorld(-seed).policies(6)})
		if seed%2 == 0 {
			before.Apply(model.Update{Policies: passThenDeny(newWorld(seed))})
		}
		findings := must.Get(Lint(t.Context(), before, DNS{}, Options{})).Findings
		pruned := map[model.ObjectID]*model.Policy{}
		for p := range before.Policies() {
			kept := *p
			kept.Sides[model.Ingress].Rules, kept.Sides[model.Egress].Rules = nil, nil
			for at := range rulesOf(p) {
				if slices.ContainsFunc(findings, func(f Finding) bool {
					return f.Check == CheckShadowed && f.Namespace == p.Namespace && f.Policy == p.Name && f.Path == at.path()
				}) {
					removed++
				} else {
					kept.Sides[at.dir].Rules = append(kept.Sides[at.dir].Rules, *at.rule())
				}
			}
			pruned[p.ObjectID()] = &kept
		}
		for _, afterAudit := range []bool{false, true} {
			if afterAudit {
				before.Apply(model.Update{Policies: enforcing(before)})
			}
			after := must.Get(Proposal{Objects: model.Update{Policies: pruned}}.After(before))
			if d := must.Get(Diff(t.Context(), before, after, Options{AfterAudit: afterAudit})); !d.Empty() {
				t.Fatalf("seed %d: without the rules in %v: %v", seed, findings, d.Table())
			}
		}
	}
	if removed < seeds/2 {
		t.Errorf("only %d rules were shadowed", removed)
	}
}

// passThenDeny is a common shape that chance seldom makes: the admin passes a part on, and denies the rest.
func passThenDeny(w world) map[model.ObjectID]*model.Policy {
	p := &model.Policy{Kind: model.KindClusterPolicy, Key: model.Key{Name: "wall"}, Subject: model.PodSelector{Namespaces: labels.Everything(), Pods: labels.Everything()}}
	pass := w.rule(p, model.Ingress)
	pass.Action = model.Pass
	p.Sides[model.Ingress].Rules = []model.Rule{pass, {Action: model.Deny, AnyPeer: true, AnyPort: true}}
	return map[model.ObjectID]*model.Policy{p.ObjectID(): p}
}

func enforcing(s *model.State) map[model.ObjectID]*model.Policy {
	all := map[model.ObjectID]*model.Policy{}
	for p := range s.Policies() {
		enforced := *p
		enforced.Audit, all[p.ObjectID()] = false, &enforced
	}
	return all
}
