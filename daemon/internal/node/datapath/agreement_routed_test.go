package datapath

import (
	"net/netip"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/internal/must"
)

// TestEvaluatorAndRoutedKernelAgree sends first packets from routed pods of random
// clusters, so that from_pod defers them to the verdict program. Each must leave
// the node if and only if the evaluator allows it between its true ends.
//
// The packets are real, since a test run can give the netfilter program neither
// a tag nor an incoming interface.
func TestEvaluatorAndRoutedKernelAgree(t *testing.T) {
	// Auto is the netfilter link wherever the kernel has it.
	for _, hook := range []Hook{Auto, XtBPF} {
		t.Run(string(hook), func(t *testing.T) {
			r := newRouter(t)
			config := testConfig(t)
			config.VerdictHook, config.withoutBTF = hook, hook == XtBPF
			a := &agreement{d: mustOpen(t, config), veths: r.veths, seen: map[string]int{}}
			for _, ifindex := range r.veths {
				must.NoError(t, a.d.Attach(ifindex))
			}
			_, err := a.d.AttachVerdict()
			must.NoError(t, err)
			t.Log(a.d.Hooks())

			a.eachStep(t, func(s step) {
				for _, subject := range s.subjects() {
					subject.checkRouted(r)
				}
			})
			kinds := []string{"Admin allow", "Admin deny", "NetworkPolicy allow", "Baseline allow", "Baseline deny", "isolated", "self", "open", "by name", "denied by the receiver"}
			for _, family := range []string{"IPv4 ", "IPv6 "} {
				for _, path := range []string{"direct", "invalid", "translated", "masqueraded", "hairpin"} {
					kinds = append(kinds, family+path+" allowed", family+path+" denied")
				}
			}
			a.wantKinds(t, kinds...)
		})
	}
}

// checkRouted sends to every address, both directly and through a Service.
func (s subject) checkRouted(r *router) {
	direct, translated := s.probe(), s.probe()
	// Not every kernel can translate the ports of SCTP.
	if translated.protocol != model.UDP {
		translated.protocol = model.TCP
	}
	translated.port = max(translated.port, 1)
	badChecksum, masquerade := s.oneIn(3), s.oneIn(2)

	for _, addr := range allAddrs {
		if addr.IsLinkLocalUnicast() {
			continue // the node does not forward to it
		}
		hairpin := s.owns(addr)
		// A Service's port is the other probe's, so that a verdict on the port before NAT would often differ.
		s.checkPacket(r, packet{
			protocol: translated.protocol, from: r.source(s.addrFor(addr), translated),
			to:      netip.AddrPortFrom(serviceAddrs[bit[uint8](addr.Is6())], max(direct.port, 1)),
			backend: netip.AddrPortFrom(addr, translated.port), masquerade: masquerade || hairpin, hairpin: hairpin,
		})
		if !hairpin { // a pod's own address is reached through its loopback interface
			s.checkPacket(r, packet{
				protocol: direct.protocol, from: r.source(s.addrFor(addr), direct),
				to: netip.AddrPortFrom(addr, direct.port), badChecksum: badChecksum,
			})
		}
	}
}

func (s subject) checkPacket(r *router, p packet) {
	to := p.destination()
	query := policy.Query{
		From: model.Party{Addr: p.from.Addr(), Pod: s.sandbox.Pod}, To: s.state.Owner(to.Addr()),
		Protocol: p.protocol, Port: to.Port(), Domains: s.freshNames(s.sandbox.Pod, to.Addr()), Forwarded: true,
	}
	exit, relation := r.uplink, Peer
	if local, ok := s.tables.Locals[to.Addr()]; ok {
		exit = local.Ifindex
	}
	if p.hairpin {
		exit, relation = s.ifindex, Self
	}
	result := policy.Evaluate(s.state, query)
	egress, ingress := result.Enforced[model.Egress], result.Enforced[model.Ingress]
	wantFlow := s.owns(p.from.Addr()) && egress.Allowed
	wantPassed := wantFlow && (exit == r.uplink || ingress.Allowed)

	arrivedFrom, passed := r.forward(s.t, s.ifindex, exit, p)
	sender := conversation{d: s.d, ifindex: s.ifindex, protocol: uint8(p.protocol), local: p.from, remote: p.to}
	flow, opened := s.d.Query(sender.tuple())
	sender.erase()
	if passed && exit != r.uplink {
		receiver := conversation{d: s.d, ifindex: exit, protocol: uint8(p.protocol), local: to, remote: arrivedFrom}
		inbound, _ := s.d.Query(receiver.tuple())
		receiver.erase()
		if p.masquerade && (!inbound.Masqueraded || netip.AddrPortFrom(inbound.Peer, inbound.PeerPort) != p.from) {
			s.t.Fatalf("%v: the receiver's flow has %+v", p, inbound)
		}
	}

	if passed != wantPassed {
		s.t.Fatalf("%v: the evaluator says %+v for egress and %+v for ingress, and the packet passed: %v", p, egress, ingress, passed)
	}
	// Replies find the flow by the tuple before NAT, and a change of policy evaluates it by the one after.
	// This also shows the verdict program's own decision where the receiver would drop the packet anyway.
	want := Query{Egress: true, Peer: to.Addr(), Port: to.Port(), Protocol: uint8(p.protocol), Relation: relation}
	if opened != wantFlow || opened && flow != want {
		s.t.Fatalf("%v: the evaluator says %+v, and a flow was opened: %v, as %+v", p, egress, opened, flow)
	}

	if s.owns(p.from.Addr()) {
		s.tally(egress, result.Audited[model.Egress], model.Egress)
		s.seen[p.path()+map[bool]string{true: " allowed", false: " denied"}[egress.Allowed]]++
		s.seen["denied by the receiver"] += int(bit[uint8](wantFlow && !wantPassed))
	}
}
