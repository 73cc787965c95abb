package datapath

import (
	"maps"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// TestTablesOverBudgetFailClosed compiles random clusters into far too few
// rows or addresses. The changes must still add up to the tables, nothing may pass that the
// evaluator denies, and only pods that are Degraded may lose anything.
func TestTablesOverBudgetFailClosed(t *testing.T) {
	veths := []int{1, 2, 3}
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t)
		for n := range sandboxCount {
			w.sandbox(n, false)
		}
		room := pick(w, 100, 100, 1, 5, 6, 7)
		compiler, sum := compile.New(compile.Salt{}, pick(w, 8, 16, 24, 32, 48, 1000), room), tables.New()
		for range 12 {
			several(w, 2, 8, func() bool { w.change(); return true })
			if pick(w, false, false, true) {
				compiler.Retry()
			}
			change := compiler.Update(w.state)
			for _, former := range change.Former {
				if _, changes := change.Addresses[former.Addr]; !changes || former.Binding != sum.Addresses[former.Addr] || len(change.Former) != len(change.Addresses) {
					t.Fatalf("a change of %+v replaces %+v, but in force is %+v", change.Addresses, change.Former, sum.Addresses)
				}
			}
			addUp(t, sum.Ports, change.Ports)
			addUp(t, sum.Peers, change.Peers)
			addUp(t, sum.Nets, change.Nets)
			addUp(t, sum.Addresses, change.Addresses)
			result := compiler.Result()
			all := result.Tables()
			if !reflect.DeepEqual(sum, all) {
				t.Fatalf("the changes lack %+v", tables.Diff(sum, all))
			}
			if owned := len(slices.Collect(w.state.Addrs())); len(all.Addresses) != min(owned, room) || owned > room && result.Problems == nil {
				t.Fatalf("the map has %d of %d addresses in a room of %d; the problems are %q", len(all.Addresses), owned, room, result.Problems)
			}
			learned := w.learned(result, compile.Salt{})
			all.Names = learned.Names
			maps.Copy(all.Ports, learned.Ports)
			p := probe{pick(w, protocols...), pick(w, portNumbers...)}
			for n, ifindex := range veths {
				if sandbox := w.sandboxes[sandboxID(n)]; sandbox != nil {
					pod := result.Pod(sandbox.Pod.ID())
					if pod.Degraded != "" && result.Problems == nil {
						t.Fatalf("there is no problem, but %s is degraded: %s", sandbox.Pod.Key, pod.Degraded)
					}
					all.Endpoints[ifindex] = tables.Endpoint{RuleSets: pod.RuleSets, Owner: compile.Salt{}.Owner(sandbox.Pod.ID())}
					checkClosed(t, w, all, sandbox, ifindex, p, pod.Degraded)
				}
			}
		}
	})
}

// TestOverloadNeedsAnEnforcedCause changes random clusters that have few rows. Whenever
// their enforced policies alone would fit, retries must leave no pod Degraded.
func TestOverloadNeedsAnEnforcedCause(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t)
		for n := range sandboxCount {
			w.sandbox(n, false)
		}
		budget := pick(w, 16, 24, 32, 48, 64)
		compiler := compile.New(compile.Salt{}, budget, 100)
		for range 12 {
			several(w, 2, 8, func() bool { w.change(); return true })
			compiler.Update(w.state)
			compiler.Retry()
			compiler.Update(w.state)

			enforced, anew := w.fresh(), compile.New(compile.Salt{}, budget, 100)
			for p := range w.state.Policies() {
				if w.state.Audited(p) {
					enforced.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{p.ObjectID(): nil}})
				}
			}
			anew.Update(enforced)
			for _, sandbox := range w.sandboxes {
				if sandbox == nil || anew.Result().Problems != nil {
					continue
				}
				if why := compiler.Result().Pod(sandbox.Pod.ID()).Degraded; why != "" {
					t.Fatalf("the enforced policies fit, but %s is degraded: %s", sandbox.Pod.Key, why)
				}
			}
		}
	})
}

func addUp[K, V comparable](t *rapid.T, sum, change map[K]V) {
	for key, value := range change {
		if _, there := sum[key]; !there && value == *new(V) {
			t.Fatalf("a change deletes %+v, which was never written", key)
		}
	}
	maps.Copy(sum, change)
	maps.DeleteFunc(sum, func(_ K, value V) bool { return value == *new(V) })
}

func checkClosed(t *rapid.T, w *world, all tables.Tables, sandbox *model.Sandbox, ifindex int, p probe, degraded string) {
	for _, addr := range allAddrs {
		self, peer := model.Party{Addr: sandbox.Addrs[bit[uint8](addr.Is6())], Pod: sandbox.Pod}, w.state.Owner(addr)
		for direction, query := range []policy.Query{{From: peer, To: self}, {From: self, To: peer}} {
			query.Protocol, query.Port, query.Forwarded = p.protocol, p.port, true
			q := Query{Egress: model.Direction(direction) == model.Egress, Peer: addr, Port: p.port, Protocol: uint8(p.protocol)}
			if q.Egress {
				query.Domains = w.freshNames(sandbox.Pod, addr)
			}
			if peer.Pod.Same(self.Pod) {
				q.Relation = Self
			}
			want, got := policy.Evaluate(w.state, query).Enforced[direction].Allowed, q.Allows(lookUp(all, ifindex, q).Enforced)
			if got != want && (got || degraded == "") {
				t.Fatalf("%+v for %s: the tables allow it: %v, the evaluator: %v; degraded: %q", q, sandbox.Pod.Key, got, want, degraded)
			}
		}
	}
}
