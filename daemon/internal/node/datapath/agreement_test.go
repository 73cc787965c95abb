package datapath

import (
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/internal/must"
)

// TestEvaluatorTablesAndKernelAgree changes random clusters step by step. After
// each step the evaluator, the compiled tables, the kernel's lookup and the
// programs on a bridge's frames must give the same verdicts by the same rules, and
// the tables in the kernel must be those of a fresh compile.
func TestEvaluatorTablesAndKernelAgree(t *testing.T) {
	a := &agreement{d: mustOpen(t, testConfig(t)), veths: mustVeths(t, sandboxCount), bridge: bridgeMAC, seen: map[string]int{}}
	a.eachStep(t, func(s step) {
		anew := a.newCompiler()
		anew.Update(s.fresh())
		wantTables(s.t, a.d, a.withVeths(anew, s.world))
		wantTables(s.t, a.d, s.tables)

		probes := several(s.world, 4, 4, s.probe)
		for _, subject := range s.subjects() {
			subject.check(probes)
		}
	})
	a.wantKinds(t, "Admin allow", "Admin deny", "NetworkPolicy allow", "Baseline allow", "Baseline deny", "isolated", "self", "open", "passed", "audit differs", "by name",
		"by Service", "by a tenant's name", "by a tenant's node", model.KindAdminPolicy, model.KindBaselinePolicy)
}

// agreement is a datapath with a veth for each sandbox.
type agreement struct {
	d     *Datapath
	veths []int
	// bridge makes each veth a bridge's port, whose frames from_pod evaluates itself. Zero makes them routed.
	bridge [6]byte
	// seen counts the verdicts of each kind.
	seen map[string]int
}

// step is a random cluster whose tables are in the kernel.
type step struct {
	*agreement
	*world
	compiler *compile.Compiler
	tables   tables.Tables
}

// eachStep changes random clusters, and calls check whenever it has applied a change.
func (a *agreement) eachStep(t *testing.T, check func(step)) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t)
		for n := range sandboxCount {
			w.sandbox(n, false)
		}
		for range 30 {
			w.change()
		}
		compiler, written := a.newCompiler(), tables.New()
		must.NoError(t, a.d.Replace(written))
		for range 8 {
			change := compiler.Update(w.state)
			want := a.withVeths(compiler, w)
			change.Endpoints, change.Locals = tables.DiffMap(written.Endpoints, want.Endpoints), tables.DiffMap(written.Locals, want.Locals)
			must.NoError(t, a.d.Apply(change))
			names, err := a.d.ReadNames()
			must.NoError(t, err)
			must.NoError(t, a.d.ApplyNames(tables.Diff(names, w.learned(compiler.Result(), a.d.Salt()))))
			written = want
			check(step{a, w, compiler, want})
			several(w, 1, 4, func() bool { w.change(); return true })
		}
	})
}

func (a *agreement) newCompiler() *compile.Compiler {
	return compile.New(a.d.Salt(), a.d.RowBudget(), a.d.AddressRoom())
}

// wantKinds fails if the generator never led to some kind of verdict, which the test would then not cover.
func (a *agreement) wantKinds(t *testing.T, kinds ...string) {
	t.Helper()
	for _, kind := range kinds {
		if a.seen[kind] == 0 && meetsEveryKind {
			t.Errorf("no verdict was of the kind %q", kind)
		}
	}
	t.Log(a.seen)
}

const gre model.Protocol = 47

type probe struct {
	protocol model.Protocol
	port     uint16
}

func (w *world) probe() probe {
	protocol := pick(w, model.TCP, model.UDP, model.SCTP, model.TCP, gre)
	if protocol == gre {
		return probe{protocol, 0}
	}
	return probe{protocol, pick(w, portNumbers...) + pick[uint16](w, 0, 0, 1, 65535)}
}

// withVeths returns the compiler's tables, with an endpoint for each sandbox.
func (a *agreement) withVeths(c *compile.Compiler, w *world) tables.Tables {
	t := c.Result().Tables()
	learned := w.learned(c.Result(), a.d.Salt())
	t.Names = learned.Names
	maps.Copy(t.Ports, learned.Ports)
	for n, ifindex := range a.veths {
		sandbox := w.sandboxes[sandboxID(n)]
		if sandbox == nil {
			continue
		}
		owner := compile.Salt(a.d.Salt()).Owner(sandbox.Pod.ID())
		t.Endpoints[ifindex] = tables.Endpoint{RuleSets: c.Result().Pod(sandbox.Pod.ID()).RuleSets, Owner: owner, Pod: ifindex, Bridge: a.bridge}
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
	step
	sandbox *model.Sandbox
	ifindex int
}

func (s step) subjects() (all []subject) {
	for n, ifindex := range s.veths {
		if sandbox := s.sandboxes[sandboxID(n)]; sandbox != nil {
			all = append(all, subject{s, sandbox, ifindex})
		}
	}
	return all
}

// addrFor returns the sandbox's address of the peer's family.
func (s subject) addrFor(peer netip.Addr) netip.Addr { return s.sandbox.Addrs[bit[uint8](peer.Is6())] }

// owns is false if another pod has taken the sandbox's address. It may then send nothing from it, and gets nothing for it from a bridge.
func (s subject) owns(addr netip.Addr) bool { return s.state.Owner(addr).Pod.Same(s.sandbox.Pod) }

func (s subject) check(probes []probe) {
	for _, addr := range allAddrs {
		own := s.addrFor(addr)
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
		query.Domains = s.freshNames(self.Pod, addr)
	}
	if peer.Pod.Same(self.Pod) {
		q.Relation = Self
	}
	result := policy.Evaluate(s.state, query)
	want, wantAudited := result.Enforced[direction], result.Audited[direction]
	s.tally(want, wantAudited, direction)

	compiled := lookUp(s.tables, s.ifindex, q)
	allowed, got, err := s.d.Evaluate(s.ifindex, q)
	if err != nil || got != compiled || allowed != want.Allowed {
		s.t.Fatalf("%+v: the evaluator says %+v, the tables %+v, the kernel %v %+v (%v)", q, want, compiled, allowed, got, err)
	}
	s.sameRule(q, got.RuleSet, got.Enforced, want)
	s.sameRule(q, got.RuleSet, got.Audited, wantAudited)

	if !q.Egress && !inboundFrames {
		return
	}
	anyAddress := !q.Egress && (q.Relation == Self || s.bridge == [6]byte{})
	if passed := s.send(own, q); passed != (want.Allowed && (s.owns(own) || anyAddress)) {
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
	origin, known := s.compiler.Result().Origin(set, got)
	var wantOrigin compile.Origin
	// A Pass in the last tier is what let the connection through, so the kernel names it.
	if last := len(want.Passed) - 1; last >= 0 && want.Passed[last].Policy.Tier == model.TierBaseline {
		want.Reason, want.Rule = policy.ByRule, want.Passed[last]
	}
	switch want.Reason {
	case policy.ByRule:
		wantOrigin = compile.Origin{Tier: want.Rule.Policy.Tier, Policy: want.Rule.Policy.ObjectID(), Index: want.Rule.Index}
	case policy.Isolated, policy.Self:
		wantOrigin.Tier = model.TierNetworkPolicy
		for _, p := range want.Isolating {
			wantOrigin.Isolating = append(wantOrigin.Isolating, p.ObjectID())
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
		s.seen[d.Rule.Policy.Kind]++
		if r := d.Rule.In(direction); d.Rule.Policy.Kind == model.KindLatchPolicy && len(r.Peers) == 1 {
			s.seen["by Service"] += int(bit[uint8](r.Peers[0].Service != nil))
			s.seen["by a tenant's name"] += int(bit[uint8](r.Peers[0].Domain != ""))
			s.seen["by a tenant's node"] += int(bit[uint8](r.Peers[0].Nodes != nil))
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
	return Result{set, settle(best.Enforced), settle(best.Audited), t.Addresses[q.Peer].Owner != 0}
}
