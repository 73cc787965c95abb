//go:build !guest

package datapath

import (
	"net/netip"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/internal/must"
)

var hostPortNumbers = []uint16{80, 8080}

// In random clusters the kernel must deny a connection to a node if the sender's egress does, or if
// an Admin rule would deny the same connection straight to the pod behind that port. Nothing else may.
func TestAdminRulesBehindHostPortsAreAppliedAtTheSender(t *testing.T) {
	a := &agreement{d: mustOpen(t, testConfig(t)), veths: mustVeths(t, sandboxCount), seen: map[string]int{}}
	a.eachStep(t, func(s step) {
		anew := a.newCompiler()
		anew.Update(s.fresh())
		wantTables(s.t, a.d, a.withVeths(anew, s.world))
		for _, subject := range s.subjects() {
			for _, addr := range nodeAddrs {
				for _, port := range hostPortNumbers {
					subject.checkHostPort(netip.AddrPortFrom(addr, port))
				}
			}
		}
		s.addHostPorts()
	})
	a.wantKinds(t, "denied behind a hostPort", "allowed to a hostPort")
}

func (w *world) addHostPorts() {
	u, pod, rules := model.NewUpdate(), w.pod(), w.clusterPolicy()
	pod.SetExtras(model.Extras{HostPorts: several(w, 1, 3, func() model.HostPort {
		socket := model.NodeSocket{Protocol: pick(w, model.TCP, model.TCP, model.UDP), Port: pick(w, hostPortNumbers...)}
		if w.oneIn(4) {
			socket.Addr = pick(w, nodeAddrs...)
		}
		return model.HostPort{NodeSocket: socket, ContainerPort: pick(w, portNumbers...)}
	})})
	pod.HostNetwork, rules.Tier = false, model.TierAdmin
	u.Pods[pod.Key], u.Policies[rules.ObjectID()] = pod, rules
	u.Nodes[pod.Node] = &model.Node{Name: pod.Node, Addrs: nodeAddrs[1:]}
	w.apply(u)
}

func (s subject) checkHostPort(to netip.AddrPort) {
	q := policy.Query{
		From: model.Party{Addr: s.addrFor(to.Addr()), Pod: s.sandbox.Pod}, To: s.state.Owner(to.Addr()),
		Protocol: model.TCP, Port: to.Port(), Domains: s.freshNames(s.sandbox.Pod, to.Addr()),
	}
	if q.To.Node == nil {
		return
	}
	verdict := policy.Evaluate(s.state, q).Enforced
	want := verdict[model.Egress].Allowed
	for socket, forward := range s.state.HostPorts(q.To.Node.Name) {
		if !want || socket.Protocol != q.Protocol || socket.Port != q.Port || socket.Addr.IsValid() && socket.Addr != to.Addr() {
			continue
		}
		direct := policy.Query{From: q.From, To: model.Party{Pod: forward.Pod}, Protocol: q.Protocol, Port: forward.Port}
		d := policy.Evaluate(s.state, direct).Enforced[model.Ingress]
		want = d.Allowed || d.Reason != policy.ByRule || d.Rule.Policy.Tier != model.TierAdmin
		s.seen[map[bool]string{false: "denied behind a hostPort", true: "allowed to a hostPort"}[want]]++
	}
	allowed, _, err := s.d.Evaluate(s.ifindex, Query{Egress: true, Peer: to.Addr(), Port: to.Port(), Protocol: uint8(q.Protocol)})
	must.NoError(s.t, err)
	if allowed != want || verdict.Allowed() != want {
		s.t.Fatalf("from %s to %s: the kernel allows it: %v, and the evaluator says %+v; want %v", s.sandbox.Pod.Key, to, allowed, verdict, want)
	}
}
