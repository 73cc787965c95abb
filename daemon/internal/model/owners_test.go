package model

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"pgregory.net/rapid"
)

var (
	addrA = netip.MustParseAddr("10.0.0.1")
	addrB = netip.MustParseAddr("10.0.0.2")
)

// podAt returns a pod whose status has listed addrs since a given second.
func podAt(name, uid string, since int64, addrs ...netip.Addr) *Pod {
	pod := &Pod{Key: Key{"shop", name}, UID: uid}
	for _, addr := range addrs {
		pod.Claims = append(pod.Claims, Claim{Addr: addr, Since: Second(since)})
	}
	return pod
}

func edited(pod *Pod, edit func(*Pod)) *Pod {
	pod = new(*pod)
	edit(pod)
	return pod
}

func (s *State) put(pod *Pod)    { s.Apply(Update{Pods: map[Key]*Pod{pod.Key: pod}}) }
func (s *State) delete(pod *Pod) { s.Apply(Update{Pods: map[Key]*Pod{pod.Key: nil}}) }

func wantOwner(t *testing.T, s *State, addr netip.Addr, want *Pod) {
	t.Helper()
	if got := s.Owner(addr).Pod; got != want {
		t.Errorf("%s belongs to %#v, want %#v", addr, got, want)
	}
}

func TestALocalPodOwnsItsAddressForAsLongAsItsSandboxLasts(t *testing.T) {
	s := NewState()
	pending := podAt("web", "1", 0)
	s.put(pending)
	wantOwner(t, s, addrA, nil)

	s.SetSandbox("box", &Sandbox{Pod: pending, Addrs: []netip.Addr{addrA}})
	wantOwner(t, s, addrA, pending)

	running := edited(podAt("web", "1", 1, addrA), func(p *Pod) { p.Labels = LabelsOf(labels.Set{"app": "web"}) })
	s.put(running)
	wantOwner(t, s, addrA, running)

	terminating := edited(running, func(p *Pod) { p.Terminating = true })
	s.put(terminating)
	s.delete(terminating)
	wantOwner(t, s, addrA, terminating)

	s.SetSandbox("box", nil)
	if addrs := slices.Collect(s.Addrs()); len(addrs) > 0 {
		t.Errorf("%v still have owners", addrs)
	}
}

func TestANamesakeInheritsNothing(t *testing.T) {
	s := NewState()
	old, namesake := podAt("web", "1", 1, addrA), podAt("web", "2", 2, addrB)
	s.put(old)
	s.SetSandbox("box", &Sandbox{Pod: old, Addrs: []netip.Addr{addrA}})
	s.put(namesake)
	wantOwner(t, s, addrA, old)
	if got := s.AddrsOf(namesake); !slices.Equal(got, []netip.Addr{addrB}) {
		t.Errorf("the namesake has %v, want only %v", got, addrB)
	}
}

func TestASandboxKnowsBetterThanAnyStatus(t *testing.T) {
	s := NewState()
	local, remote := podAt("local", "1", 1, addrB), podAt("remote", "2", 99, addrA)
	s.put(local)
	s.put(remote)
	s.SetSandbox("box", &Sandbox{Pod: local, Addrs: []netip.Addr{addrA}})
	wantOwner(t, s, addrA, local)
	wantOwner(t, s, addrB, nil)
}

func TestAReusedAddressGoesToItsLikeliestOwner(t *testing.T) {
	older, newer := podAt("a", "1", 1, addrA), podAt("b", "2", 2, addrA)
	for name, c := range map[string]struct{ loser, winner *Pod }{
		"the later claim":          {older, newer},
		"not a terminating pod":    {edited(newer, func(p *Pod) { p.Terminating = true }), older},
		"never a host-network pod": {edited(newer, func(p *Pod) { p.HostNetwork = true }), older},
	} {
		t.Run(name, func(t *testing.T) {
			for _, order := range [][]*Pod{{c.loser, c.winner}, {c.winner, c.loser}} {
				s := NewState()
				s.put(order[0])
				s.put(order[1])
				wantOwner(t, s, addrA, c.winner)
				s.delete(c.loser)
				wantOwner(t, s, addrA, c.winner)
			}
		})
	}
}

func TestANodesAddressIsNoPods(t *testing.T) {
	s, node := NewState(), &Node{Name: "node1", Addrs: []netip.Addr{addrA}}
	s.put(podAt("stale", "1", 1, addrA))
	s.Apply(Update{Nodes: map[string]*Node{"node1": node}})
	if got := s.Owner(addrA); got.Node != node || got.Pod != nil {
		t.Errorf("owner = %+v, want the node", got)
	}
}

func TestANodeDoesNotOwnWhatItLendsToItsPods(t *testing.T) {
	s, pod := NewState(), edited(podAt("web", "1", 1, addrA), func(p *Pod) { p.Node = "node1" })
	s.put(pod)
	s.Apply(Update{Nodes: map[string]*Node{"node1": {Name: "node1", Addrs: []netip.Addr{addrA}}}})
	if got := s.Owner(addrA); got.Pod != pod {
		t.Errorf("owner = %+v, want the pod", got)
	}
}

// owners describes each address's owner, with all that decides its identity.
func owners(s *State) map[netip.Addr]string {
	found := map[netip.Addr]string{}
	for addr := range s.Addrs() {
		if owner := s.Owner(addr); owner.Node != nil {
			found[addr] = fmt.Sprint(owner.Node.Name, owner.Evidence)
		} else {
			found[addr] = fmt.Sprint(owner.Pod.Key, owner.Pod.UID, owner.Pod.Labels, s.Namespace(owner.Pod.Namespace).Labels)
		}
	}
	return found
}

func TestOwnersDependOnWhatIsThereAndEveryChangeIsReported(t *testing.T) {
	addrs := rapid.SliceOfNDistinct(rapid.SampledFrom([]netip.Addr{addrA, addrB, addrB.Next()}), 0, 2, rapid.ID)
	word := rapid.SampledFrom([]string{"a", "b", "c"})
	rapid.Check(t, func(t *rapid.T) {
		s := NewState()
		before := owners(s)
		t.Repeat(map[string]func(*rapid.T){
			"pod": func(t *rapid.T) {
				pod := podAt(word.Draw(t, "name"), word.Draw(t, "uid"), rapid.Int64Range(0, 2).Draw(t, "since"), addrs.Draw(t, "addrs")...)
				pod.Labels, pod.Terminating = LabelsOf(labels.Set{"app": word.Draw(t, "app")}), rapid.Bool().Draw(t, "terminating")
				s.put(pod)
			},
			"delete": func(t *rapid.T) { s.delete(podAt(word.Draw(t, "name"), "", 0)) },
			"add": func(t *rapid.T) {
				if pod := s.Pod(Key{"shop", word.Draw(t, "name")}); pod != nil {
					id := word.Draw(t, "id")
					s.SetSandbox(id, &Sandbox{Pod: pod, Addrs: addrs.Draw(t, "addrs"), Since: time.Unix(int64(id[0]), 0)})
				}
			},
			"del": func(t *rapid.T) { s.SetSandbox(word.Draw(t, "id"), nil) },
			"node": func(t *rapid.T) {
				node := &Node{Name: word.Draw(t, "name"), Addrs: addrs.Draw(t, "addrs"), Reported: addrs.Draw(t, "reported")}
				s.Apply(Update{Nodes: map[string]*Node{node.Name: node}})
			},
			"namespace": func(t *rapid.T) {
				s.Apply(Update{Namespaces: map[string]*Namespace{"shop": {Name: "shop", Labels: LabelsOf(labels.Set{"team": word.Draw(t, "team")})}}})
			},
			"": func(t *rapid.T) {
				after, changes := owners(s), s.TakeChanges()
				for _, addr := range []netip.Addr{addrA, addrB, addrB.Next()} {
					if before[addr] != after[addr] && !changes.Addrs[addr] {
						t.Fatalf("%s went from %q to %q unreported", addr, before[addr], after[addr])
					}
				}
				before = after

				fresh := NewState()
				fresh.Apply(Update{Namespaces: maps.Collect(s.namespaces.All()), Nodes: maps.Collect(s.nodes.All())})
				for id, sandbox := range s.Sandboxes() {
					fresh.SetSandbox(id, sandbox)
				}
				for pod := range s.Pods() {
					fresh.put(pod)
				}
				if want := owners(fresh); !maps.Equal(after, want) {
					t.Fatalf("owners = %v, but from scratch %v", after, want)
				}
			},
		})
	})
}
