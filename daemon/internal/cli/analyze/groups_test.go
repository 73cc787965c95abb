package analyze

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

func (w world) services(n int) map[model.Key]*model.Service {
	all := map[model.Key]*model.Service{}
	for range n {
		svc := &model.Service{
			Key:      model.Key{Namespace: oneOf(w, worldNamespaces...), Name: fmt.Sprint("s", w.IntN(6))},
			Selector: oneOf(w, labels.Set{"app": "x"}, labels.Set{"app": "y"}, labels.Set{"tier": "1"}, labels.Set{"id": fmt.Sprint(w.IntN(16))}),
		}
		for _, port := range []uint16{53, 80}[w.IntN(2):] {
			svc.Ports = append(svc.Ports, oneOf(w,
				model.ServicePort{Protocol: model.TCP, Port: port, TargetName: "http"},
				model.ServicePort{Protocol: oneOf(w, model.TCP, model.UDP), Port: port, TargetPort: oneOf(w, worldPorts...)}))
		}
		all[svc.Key] = svc
	}
	return all
}

// crowd has enough workloads for groups to form, and rules that pick single ones out of them.
func (w world) crowd() *model.State {
	s, u := w.state(), model.NewUpdate()
	for i := range 16 {
		pod := &model.Pod{Key: model.Key{Namespace: oneOf(w, "a", "b", "c"), Name: fmt.Sprint("c", i)}, Labels: model.LabelsOf(labels.Merge(w.labels(), labels.Set{"id": fmt.Sprint(i)}))}
		pod.Workload = oneOf(w, "", "Job/"+pod.Name, "Job/"+pod.Name)
		pod.Ports = []model.NamedPort{{Name: "http", Protocol: model.TCP, Port: oneOf[uint16](w, 80, 80, 81)}}
		if w.IntN(3) > 0 {
			pod.Claims = []model.Claim{{Addr: netip.AddrFrom4([4]byte{10, 0, byte(w.IntN(2)), byte(100 + i)})}}
		}
		u.Pods[pod.Key] = pod
	}
	u.Services, u.Policies = w.services(6), w.narrowPolicies(4)
	s.Apply(u)
	return s
}

func (w world) narrowPolicies(n int) map[model.ObjectID]*model.Policy {
	all := w.policies(n)
	for _, key := range slices.SortedFunc(maps.Keys(all), model.ObjectID.Compare) {
		for _, s := range selectorsOf([]*model.Policy{all[key]}) {
			if w.IntN(2) == 0 {
				s.Pods = labels.SelectorFromSet(labels.Set{"id": fmt.Sprint(w.IntN(18))})
			}
		}
	}
	return all
}

// change proposes a little of everything, or one policy.
func (w world) change(s *model.State) *model.State {
	u := model.Update{Policies: w.narrowPolicies(1)}
	if w.IntN(2) == 0 {
		pod := &model.Pod{Key: model.Key{Namespace: "a", Name: fmt.Sprint("c", w.IntN(16))}, Labels: model.LabelsOf(w.labels())}
		pod.Workload = "Job/" + pod.Name
		u.Pods, u.Services = map[model.Key]*model.Pod{pod.Key: pod}, w.services(2)
	}
	if w.IntN(4) == 0 {
		u.Namespaces = map[string]*model.Namespace{"b": {Name: "b", Labels: model.LabelsOf(labels.Merge(w.labels(), labels.Set{"kubernetes.io/metadata.name": "b"}))}}
		u.Nodes = map[string]*model.Node{"b": {Name: "b", Labels: model.LabelsOf(w.labels()), Addrs: s.Node("b").Addrs}}
	}
	return must.Get(Proposal{Objects: u}.After(s))
}

func (w world) options() Options {
	return Options{Namespaces: oneOf(w, nil, nil, []string{"a"}), AfterAudit: w.IntN(2) == 0, narrow: new(oneOf(w, 0, 4, 20, 60))}
}

// spelledOut returns what a table says of each pair of ends.
func spelledOut(t *testing.T, table Table, ends []*End) map[[2]string]answer {
	var endsIn func(name string) []string
	endsIn = func(name string) (names []string) {
		for _, group := range table.Groups {
			for _, member := range group.Members {
				if group.Name == name {
					names = append(names, endsIn(member)...)
				}
			}
		}
		for _, end := range ends {
			if end.Name == strings.TrimPrefix(name, "rest of ") || end.wildcard() == name {
				names = append(names, end.Name)
			}
		}
		if len(names) == 0 {
			t.Fatalf("%s names no end", name)
		}
		return names
	}
	byGroup, byEnd := map[[2]string]answer{}, map[[2]string]answer{}
	for _, row := range table.Rows {
		into, receivers := byEnd, endsIn(row.To)
		if row.From[0] == '@' || row.To[0] == '@' {
			into = byGroup
		}
		for _, from := range endsIn(row.From) {
			for _, to := range receivers {
				found := into[[2]string{from, to}]
				if row.Effect == Closes {
					found.closed += row.Ports
				} else {
					found.open += row.Ports
				}
				into[[2]string{from, to}] = found
			}
		}
	}
	maps.Copy(byGroup, byEnd)
	return byGroup
}

// tally holds grouped results against those of every pair.
type tally struct{ answered, inGroups, overridden int }

func (c *tally) check(t *testing.T, seed int, a *answers, opts Options, evaluate func(from, to *End) answer) {
	t.Helper()
	tables := []map[[2]string]answer{spelledOut(t, a.tableWith(Opens, 2), a.ends), spelledOut(t, a.table(Opens), a.ends)}
	var want, got []string
	opens := false
	for i, from := range a.ends {
		for k, to := range a.ends {
			var own answer
			if opts.covers(from.Namespace) || opts.covers(to.Namespace) {
				own = evaluate(from, to)
			}
			if own != (answer{}) {
				want, opens = append(want, from.Name+" "+to.Name), opens || own.open != ""
				c.answered++
			}
			for _, table := range tables {
				if said := table[[2]string{from.Name, to.Name}]; said != own && !a.onlyItself(i, k) {
					t.Fatalf("seed %d: %s to %s is %v, but the table says %v", seed, from.Name, to.Name, own, said)
				}
			}
			if groups := a.groupsOf(i, k); a.byGroup[groups[0]][groups[1]] != (answer{}) && len(a.members[model.Egress][groups[0]]) > 1 {
				c.inGroups++
				if _, differs := a.byEnd[i][k]; differs && i != k {
					c.overridden++
				}
			}
		}
	}
	for from, to := range a.pairs() {
		got = append(got, from.Name+" "+to.Name)
	}
	if !slices.Equal(got, want) || a.count != len(want) || a.opens != opens {
		t.Fatalf("seed %d: %d pairs are listed and %d counted, want %d; opens is %t", seed, len(got), a.count, len(want), a.opens)
	}
}

func (c *tally) wantVariety(t *testing.T) {
	t.Logf("%+v", *c)
	if c.inGroups < c.answered/10 || c.overridden == 0 {
		t.Error("the worlds formed too few groups")
	}
}

func TestTheGroupedMatrixEqualsEvaluatingEveryPair(t *testing.T) {
	var c tally
	for seed := range seeds {
		w := newWorld(seed)
		opts := w.options()
		m := must.Get(NewMatrix(t.Context(), w.crowd(), opts))
		c.check(t, seed, m.answers, opts, func(from, to *End) answer {
			r := m.evaluator.reach(from, to)
			return answer{open: portsText(r.Ports, r.Partial)}
		})
	}
	c.wantVariety(t)
}

func TestTheGroupedDiffEqualsEvaluatingEveryPair(t *testing.T) {
	var c tally
	for seed := range seeds {
		w := newWorld(seed)
		opts, before := w.options(), w.crowd()
		d := must.Get(Diff(t.Context(), before, w.change(before), opts))
		c.check(t, seed, d.answers, opts, func(from, to *End) answer {
			opens, closes := d.compare(from, to, false)
			return answer{portsText(opens.Ports, opens.Partial), portsText(closes.Ports, closes.Partial)}
		})
	}
	c.wantVariety(t)
}

func TestGroupsChangeNoFinding(t *testing.T) {
	found := map[Check]int{}
	for seed := range seeds / 2 {
		w := newWorld(seed)
		opts, s := w.options(), w.crowd()
		places := func() (places []string) {
			for _, f := range must.Get(Lint(t.Context(), s, DNS{}, opts)).Findings {
				places = append(places, fmt.Sprint(seed, f.Check, f.Where()))
				found[f.Check]++
			}
			return places
		}
		grouped := places()
		opts.narrow = new(1 << 30)
		wantLines(t, grouped, places()...)
	}
	if found[CheckOneSided] == 0 || found[CheckServicePartial] == 0 {
		t.Errorf("the worlds had too few findings: %v", found)
	}
}

func TestServicesInTheMatrixAgreeWithTheEvaluator(t *testing.T) {
	partials := 0
	for seed := range seeds / 2 {
		w := newWorld(seed)
		s := w.state()
		s.Apply(model.Update{Services: w.services(6)})
		m := must.Get(NewMatrix(t.Context(), s, Options{narrow: new(seed % 10)}))
		listed, allowed := map[[2]string][2]Ports{}, votes{}
		for r := range m.Reaches() {
			listed[[2]string{r.From, r.To}] = [2]Ports{r.Ports, r.Partial}
		}
		eachConnection(s, m.Ends, func(from, to location) {
			for svc := range s.Services() {
				for _, port := range svc.Ports {
					for _, b := range s.Backends(svc, port) {
						if b.Addr == to.addr {
							allowed.cast(ballot{from.end, servicePrefix + svc.String(), probe{port.Protocol, port.Port}}, evaluate(s, from, to, probe{port.Protocol, b.Port}, false))
						}
					}
				}
			}
		})
		partials += allowed.check(t, fmt.Sprint("seed ", seed), listed)
	}
	if partials == 0 {
		t.Error("no Service had backends that differ")
	}
}

func TestADiffEvaluatesOnlyWhatTheChangeTouches(t *testing.T) {
	documents := largeCluster(20)
	before := stateOf(t, documents...)
	// Every object is proposed again, as in a pull request.
	after := must.Get(Proposal{Prune: true, Objects: objects(t, slices.DeleteFunc(documents, func(d string) bool {
		return strings.Contains(d, "NetworkPolicy, "+metadata("shop/db", ""))
	})...)}.After(before))
	d := must.Get(Diff(t.Context(), before, after, Options{}))
	var touched []string
	for i, end := range d.Ends {
		if d.answers.scopes[i]&changed != 0 {
			touched = append(touched, end.Name)
		}
	}
	wantLines(t, touched, "shop/db")
}
