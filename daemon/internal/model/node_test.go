package model

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

func withNodes(nodes ...*Node) *State {
	s := NewState()
	s.Here = "here"
	for _, node := range nodes {
		s.Apply(Update{Nodes: map[string]*Node{node.Name: node}})
	}
	return s
}

func TestWhoIsBelievedAboutAnAddress(t *testing.T) {
	one, pod := []netip.Addr{addrA}, edited(podAt("web", "1", 1, addrA), func(p *Pod) { p.Node = "elsewhere" })
	leaving := edited(pod, func(p *Pod) { p.Terminating = true })
	// Each outranks those after it, although its name sorts after theirs.
	claims := []struct {
		node     *Node
		pod      *Pod
		evidence Evidence
	}{
		{node: &Node{Name: "z-primary", Addrs: one}},
		{pod: pod},
		{node: &Node{Name: "y-secondary", Addrs: []netip.Addr{addrB, addrA}}},
		{pod: leaving},
		{node: &Node{Name: "x-tunnel", Tunnels: one}},
		{node: &Node{Name: "w-gateway", PodCIDRs: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/24")}}},
		{node: &Node{Name: "v-local", Local: one}, evidence: Reported},
		{node: &Node{Name: "u-reported", Reported: one}, evidence: Reported},
	}
	s := NewState()
	for i := len(claims) - 1; i >= 0; i-- {
		c := claims[i]
		if c.pod != nil {
			s.put(c.pod)
		} else {
			s.Apply(Update{Nodes: map[string]*Node{c.node.Name: c.node}})
		}
		if got, want := s.Owner(addrA), (Party{addrA, c.pod, c.node, c.evidence}); got != want {
			t.Errorf("owner = %+v, want %+v", got, want)
		}
	}
}

func TestAReportCanOnlyDenyMore(t *testing.T) {
	honest := &Node{Name: "b", Labels: LabelsOf(labels.Set{"role": "control"}), Reported: []netip.Addr{addrA}}
	liar := &Node{Name: "a", Labels: LabelsOf(labels.Set{"role": "worker"}), Reported: []netip.Addr{addrA, addrB}}
	s := withNodes(honest, liar)
	for _, addr := range liar.Reported {
		if owner := s.Owner(addr); owner.IsNode(labels.Everything(), false) || !owner.IsNode(liar.Labels.Set().AsSelector(), true) {
			t.Errorf("%s should match its reporter's Deny rules, and no other kind", addr)
		}
	}
	if control := honest.Labels.Set().AsSelector(); !s.Owner(addrA).IsNode(control, true) || s.Owner(addrB).IsNode(control, true) {
		t.Errorf("a Deny of the honest node should match its address, and no other")
	}
}

func TestThisNodeKnowsBetterThanItsOwnReport(t *testing.T) {
	s := withNodes()
	s.SetLocalAddrs([]netip.Addr{addrA})
	for _, node := range []*Node{{Name: "here", Reported: []netip.Addr{addrB}}, nil} {
		s.Apply(Update{Nodes: map[string]*Node{"here": node}})
		if s.Owner(addrA).Node == nil || s.Owner(addrB).Node != nil {
			t.Errorf("with the object %+v, the owners are %v", node, owners(s))
		}
	}
}

func TestWhatIsKnownOrSharedIsNotReported(t *testing.T) {
	one := []netip.Addr{addrA}
	for _, c := range []struct {
		nodes []*Node
		want  int
	}{
		{[]*Node{{Name: "here", Addrs: one}}, 0},
		{[]*Node{{Name: "here", PodCIDRs: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/24")}}}, 0},
		{[]*Node{{Name: "a", Reported: one}, {Name: "b", Reported: one}}, 0},
		{[]*Node{{Name: "a", Reported: one}, {Name: "here", Reported: one}, {Name: "z", Reported: one}}, 1},
	} {
		s := withNodes(c.nodes...)
		s.SetLocalAddrs(one)
		if got := s.ToReport(one); len(got) != c.want {
			t.Errorf("with %+v first, %v would be reported", c.nodes[0], got)
		}
	}
}

func TestANodesAnnotationsAreBoundedAndChecked(t *testing.T) {
	var many []string
	for n := range MaxReported + 1 {
		many = append(many, fmt.Sprint("10.0.0.", n))
	}
	for _, c := range []struct {
		annotations       string
		reported, tunnels int
		fault             string
	}{
		{`latch/addresses: " 10.0.0.1, fd00::1,10.0.0.1,", projectcalico.org/IPv4IPIPTunnelAddr: 10.0.0.2`, 2, 1, ""},
		{`flannel.alpha.coreos.com/backend-type: vxlan`, 0, 1, ""},
		{`flannel.alpha.coreos.com/backend-type: host-gw`, 0, 0, ""},
		{`latch/addresses: "10.0.0.0/8,10.0.0.1"`, 1, 0, "metadata.annotations[latch/addresses]"},
		{`latch/addresses: "` + strings.Join(many, ",") + `"`, MaxReported, 0, "metadata.annotations[latch/addresses]"},
		{`projectcalico.org/IPv6VXLANTunnelAddr: none`, 0, 0, "metadata.annotations[projectcalico.org/IPv6VXLANTunnelAddr]"},
	} {
		in := decode[corev1.Node](t, "spec: {podCIDR: 10.1.0.0/24}\nmetadata: {annotations: {"+c.annotations+"}}")
		if node, fault := FromNode(in), fieldsOf(ValidateNode(in)); len(node.Reported) != c.reported || len(node.Tunnels) != c.tunnels || fault != c.fault {
			t.Errorf("{%s} gives %+v, with faults in %q", c.annotations, node, fault)
		}
	}
}
