package datapath

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// TestEvaluatorTablesAndKernelAgree changes random clusters step by step. After
// each step the evaluator, the compiled tables, the kernel's lookup and the
// programs on real frames must give the same verdicts by the same rules, and
// the tables in the kernel must be those of a fresh compile.
func TestEvaluatorTablesAndKernelAgree(t *testing.T) {
	d := mustOpen(t, testConfig(t))
	veths := mustVeths(t, sandboxCount)
	seen := map[string]int{}
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t)
		for n := range sandboxCount {
			w.sandbox(n, false)
		}
		for range 20 {
			w.change()
		}
		compiler, written := compile.New(d.Salt(), d.RowBudget(), d.AddressRoom()), tables.New()
		if err := d.Replace(written); err != nil {
			t.Fatal(err)
		}
		for range 8 {
			change := compiler.Update(w.state)
			want := withVeths(compiler.Tables(), d, compiler, w, veths)
			change.Endpoints, change.Locals = tables.DiffMap(written.Endpoints, want.Endpoints), tables.DiffMap(written.Locals, want.Locals)
			if err := d.Apply(change); err != nil {
				t.Fatal(err)
			}
			written = want

			anew := compile.New(d.Salt(), d.RowBudget(), d.AddressRoom())
			anew.Update(w.fresh())
			wantTables(t, d, withVeths(anew.Tables(), d, anew, w, veths))
			wantTables(t, d, want)

			probes := several(w, 4, 4, func() probe {
				protocol := pick(w, model.TCP, model.UDP, model.SCTP, model.TCP, gre)
				if protocol == gre {
					return probe{protocol, 0}
				}
				return probe{protocol, pick(w, portNumbers...) + pick[uint16](w, 0, 0, 1, 65535)}
			})
			for n, ifindex := range veths {
				if sandbox := w.sandboxes[sandboxID(n)]; sandbox != nil {
					subject{t, d, compiler, w.state, want, sandbox, ifindex, seen}.check(probes)
				}
			}
			several(w, 1, 4, func() bool { w.change(); return true })
		}
	})
	// A generator that went astray would make all of the above say nothing.
	for _, kind := range []string{"Admin allow", "Admin deny", "NetworkPolicy allow", "Baseline allow", "Baseline deny", "isolated", "self", "open", "passed", "audit differs", "by name"} {
		if seen[kind] == 0 && meetsEveryKind {
			t.Errorf("no verdict was of the kind %q", kind)
		}
	}
	t.Log(seen)
}

const gre model.Protocol = 47

type probe struct {
	protocol model.Protocol
	port     uint16
}

// withVeths makes each sandbox a bridge's port, whose frames from_pod judges itself.
func withVeths(t tables.Tables, d *Datapath, c *compile.Compiler, w *world, veths []int) tables.Tables {
	for n, ifindex := range veths {
		sandbox := w.sandboxes[sandboxID(n)]
		if sandbox == nil {
			continue
		}
		owner := compile.Salt(d.Salt()).Owner(sandbox.Pod.ID())
		t.Endpoints[ifindex] = tables.Endpoint{RuleSets: c.RuleSets(sandbox.Pod.ID()), Owner: owner, Pod: ifindex, Bridge: bridgeMAC}
		for _, addr := range sandbox.Addrs {
			if w.state.Owner(addr).Pod.Same(sandbox.Pod) {
				t.Locals[addr] = tables.Local{Owner: owner, Ifindex: ifindex}
			}
		}
	}
	return t
}

// subject checks the verdicts for one sandbox.
type subject struct {
	t        *rapid.T
	d        *Datapath
	compiler *compile.Compiler
	state    *model.State
	tables   tables.Tables
	sandbox  *model.Sandbox
	ifindex  int
	seen     map[string]int
}

func (s subject) check(probes []probe) {
	for _, addr := range allAddrs {
		own := s.sandbox.Addrs[bit[uint8](addr.Is6())]
		for _, p := range probes {
			for _, direction := range []model.Direction{model.Ingress, model.Egress} {
				s.checkOne(own, addr, p, direction)
			}
		}
	}
}

func (s subject) checkOne(own, addr netip.Addr, p probe, direction model.Direction) {
	self, peer := model.Party{Addr: own, Pod: s.sandbox.Pod}, s.state.Owner(addr)
	query := policy.Query{From: peer, To: self, Protocol: p.protocol, Port: p.port, Forwarded: true}
	q := Query{Egress: direction == model.Egress, Peer: addr, Port: p.port, Protocol: uint8(p.protocol)}
	if q.Egress {
		query.From, query.To = self, peer
		if names := s.state.Resolved(model.Resolution{Pod: self.Pod.ID(), Addr: addr}); names != nil {
			query.Domains = names.Fresh
		}
	}
	if peer.Pod.Same(self.Pod) {
		q.Relation = Self
	}
	result := policy.Evaluate(s.state, query)
	want, wantAudited := result.Enforced[direction], result.Audited[direction]
	s.tally(want, wantAudited, direction)

	compiled := lookUp(s.tables, s.ifindex, q)
	allowed, ruling, err := s.d.Evaluate(s.ifindex, q)
	if err != nil || ruling != compiled || allowed != want.Allowed {
		s.t.Fatalf("%+v: the evaluator says %+v, the tables %+v, the kernel %v %+v (%v)", q, want, compiled, allowed, ruling, err)
	}
	s.sameRule(q, ruling.RuleSet, ruling.Enforced, want)
	s.sameRule(q, ruling.RuleSet, ruling.Audited, wantAudited)

	if !q.Egress && !inboundFrames {
		return
	}
	// Another pod may have taken the sandbox's address, and then it may send nothing.
	sends := s.state.Owner(own).Pod.Same(self.Pod)
	if passed := s.send(own, q); passed != (want.Allowed && (sends || !q.Egress)) {
		s.t.Fatalf("%+v: the evaluator says %+v, and the frame passed: %v", q, want, passed)
	}
}

// send runs a first packet through a veth's program, as a flow of its own.
func (s subject) send(own netip.Addr, q Query) bool {
	c := conversation{t: s.t, d: s.d, ifindex: s.ifindex, protocol: q.Protocol, hairpin: q.Relation == Self}
	if q.Egress {
		c.local, c.remote = netip.AddrPortFrom(own, 40000), netip.AddrPortFrom(q.Peer, q.Port)
	} else {
		c.local, c.remote = netip.AddrPortFrom(own, q.Port), netip.AddrPortFrom(q.Peer, 40000)
	}
	if q.Protocol == uint8(gre) {
		c.local, c.remote = netip.AddrPortFrom(own, 0), netip.AddrPortFrom(q.Peer, 0)
	}
	if c.hairpin && !q.Egress {
		c.local = netip.AddrPortFrom(q.Peer, c.local.Port())
	}
	defer c.erase()
	return c.send(q.Egress, syn)
}

func (s subject) sameRule(q Query, set tables.RuleSet, got tables.Decision, want policy.Decision) {
	origin, known := s.compiler.Origin(set, got)
	var wantOrigin compile.Origin
	// A Pass in the last tier is what let the connection through, so the kernel names it.
	if last := len(want.Passed) - 1; last >= 0 && want.Passed[last].Policy.Tier == model.TierBaseline {
		want.Reason, want.Rule = policy.ByRule, want.Passed[last]
	}
	switch want.Reason {
	case policy.ByRule:
		wantOrigin = compile.Origin{Tier: want.Rule.Policy.Tier, Policy: want.Rule.Policy.Key, Index: want.Rule.Index}
	case policy.Isolated, policy.Self:
		wantOrigin.Tier = model.TierNetworkPolicy
		for _, p := range want.Isolating {
			wantOrigin.Isolating = append(wantOrigin.Isolating, p.Key)
		}
	default:
		wantOrigin.Tier = model.TierBaseline
	}
	if !known || q.Allows(got) != want.Allowed || !reflect.DeepEqual(origin, wantOrigin) {
		s.t.Fatalf("%+v: the kernel says %v by %+v, the evaluator %v by %+v", q, q.Allows(got), origin, want.Allowed, wantOrigin)
	}
}

func (s subject) tally(d, audited policy.Decision, direction model.Direction) {
	kind := map[policy.Reason]string{policy.Isolated: "isolated", policy.Self: "self", policy.NotIsolated: "open"}[d.Reason]
	if d.Reason == policy.ByRule {
		kind = fmt.Sprint(d.Rule.Policy.Tier, map[bool]string{true: " allow", false: " deny"}[d.Allowed])
		if r := d.Rule.In(direction); len(r.Peers) > 0 && !slices.ContainsFunc(r.Peers, func(p model.Peer) bool { return p.Domain == "" }) {
			s.seen["by name"]++
		}
	}
	s.seen[kind]++
	s.seen["passed"] += len(d.Passed)
	s.seen["audit differs"] += int(bit[uint8](d.Allowed != audited.Allowed))
}

// lookUp reads the tables the slow way, as they are meant.
func lookUp(t tables.Tables, ifindex int, q Query) Result {
	endpoint := t.Endpoints[ifindex]
	set := endpoint.RuleSets[bit[uint8](q.Egress)]
	identity := t.Addresses[q.Peer].Identity
	for key, value := range t.Nets {
		if identity == 0 && key.RuleSet == tables.OverflowNets && key.Net.Contains(q.Peer) {
			identity = tables.Identity(value)
		}
	}
	byPeer, own := t.Peers[tables.PeerKey{RuleSet: set, Identity: identity}]
	if !own {
		byPeer = t.Peers[tables.PeerKey{RuleSet: set, Identity: identity & tables.AnyPod}]
	}
	var byNet tables.PortTable
	for bits := range q.Peer.BitLen() + 1 {
		if table, ok := t.Nets[tables.NetKey{RuleSet: set, Net: netip.PrefixFrom(q.Peer, bits).Masked()}]; ok {
			byNet = table
		}
	}
	byName := t.Names[tables.NameKey{RuleSet: set, Owner: endpoint.Owner, Addr: q.Peer}].Opening

	best := tables.EmptyRow
	for _, table := range []tables.PortTable{byPeer, byNet, byName} {
		for bits := 24; bits >= 0; bits-- {
			point := (uint32(q.Protocol)<<16 | uint32(q.Port)) >> (24 - bits) << (24 - bits)
			if row, ok := t.Ports[tables.PortKey{Table: table, Protocol: uint8(point >> 16), Port: uint16(point), Bits: uint8(bits)}]; ok {
				best = best.Merge(row)
				break
			}
		}
	}
	settle := func(d tables.Decisions) tables.Decision {
		if d.Admin.Action() == tables.Pass {
			return d.Lower
		}
		return d.Admin
	}
	return Result{set, settle(best.Enforced), settle(best.Audited)}
}
