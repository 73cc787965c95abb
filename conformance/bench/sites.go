package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

// A site is a node with a Service and two pods. Policy i lets one team talk to
// the enforced pods on one port, and only the middle policy suits these two.
type site struct {
	layout
	node           *lab.Node
	client, server *lab.Pod
}

// A layout is what is enforced, whichever engine does it.
type layout struct {
	policies int
	enforced ends
}

// ends says on which pods the node enforces policy. To the engine the other is a pod of another node.
type ends string

const (
	bothEnds  ends = "both pods"
	clientEnd ends = "client"
	serverEnd ends = "server"
)

func (e ends) has(end ends) bool { return e == end || e == bothEnds }

const teams = 100

var clusterIP = netip.MustParseAddrPort("10.96.0.10:80")

func teamOf(policy int) int    { return policy % teams }
func portOf(policy int) uint16 { return uint16(10000 + policy) }

// memberOf returns the address of a team's pod on some other node.
func memberOf(team int) netip.Addr { return netip.AddrFrom4([4]byte{10, 200, 0, byte(1 + team)}) }

func (s *site) direct(f lab.Family) netip.AddrPort {
	return netip.AddrPortFrom(s.server.Addr(f), portOf(s.policies/2))
}

func newSite(t lab.T, l layout, latch bool) *site {
	s := &site{layout: l, node: lab.New(t).AddNode(lab.NodeConfig{NoLatch: true, NoDaemon: !latch})}
	primary := s.node.Chain
	start := func(end ends) *lab.Pod {
		pod, err := s.node.NewSandbox(lab.PodSpec{Name: string(end), Labels: lab.Labels{"team": fmt.Sprint("t", teamOf(l.policies/2))}})
		must.NoError(t, err)
		s.node.Chain = primary
		if latch && l.enforced.has(end) {
			s.node.Chain = append(primary, s.node.LatchPlugin())
		} else {
			pod.Object.Spec.NodeName = "other"
		}
		must.NoError(t, errors.Join(pod.WriteObject(), pod.Add(), pod.Publish()))
		return pod
	}
	s.client, s.server = start(clientEnd), start(serverEnd)
	service := proxy.Service{Protocol: unix.IPPROTO_TCP, Frontend: clusterIP, Backends: []netip.AddrPort{s.direct(lab.IPv4)}}
	must.NoError(t, s.node.Do(func() error { return proxy.Sync(proxy.IPTables, []proxy.Service{service}) }))
	return s
}

func (s *site) enforcedPods() (pods []*lab.Pod) {
	if s.enforced.has(clientEnd) {
		pods = append(pods, s.client)
	}
	if s.enforced.has(serverEnd) {
		pods = append(pods, s.server)
	}
	return pods
}

func openSite(t lab.T, l layout) *site { return newSite(t, l, false) }

func latchSite(t lab.T, l layout) *site {
	s := newSite(t, l, true)
	s.node.Write("policies.yaml", s.manifests())
	s.node.Restart(logDenials(s.node)...)
	s.wantEnforced(t)
	return s
}

func flowLog(n *lab.Node) string { return filepath.Join(n.Dir, "flows.jsonl") }

func logDenials(n *lab.Node) []string {
	return []string{"--flow-log", flowLog(n), "--flow-log-verdicts", "deny"}
}

func (s *site) manifests() string {
	var text strings.Builder
	for i := range s.policies {
		fmt.Fprintf(&text, `---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: policy-%d}
spec:
  podSelector: {}
  ingress: [{from: [{podSelector: {matchLabels: {team: t%d}}}], ports: [{port: %d}]}]
  egress: [{to: [{podSelector: {matchLabels: {team: t%[2]d}}}], ports: [{port: %d}]}]
`, i, teamOf(i), portOf(i))
	}
	for team := range teams {
		fmt.Fprintf(&text, "---\napiVersion: v1\nkind: Pod\nmetadata: {name: member-%d, labels: {team: t%[1]d}}\nspec: {nodeName: other}\nstatus: {podIP: %s}\n",
			team, memberOf(team))
	}
	return text.String()
}

// iptablesSite has a chain for each direction, and a set for each selector. Known
// connections skip the chains, and the first policy that matches ends the walk.
func iptablesSite(t lab.T, l layout) *site {
	s := openSite(t, l)
	client, server := s.client.Addr(lab.IPv4), s.server.Addr(lab.IPv4)
	var sets, rules strings.Builder
	for team := range teams {
		fmt.Fprintf(&sets, "create t%d hash:ip\nadd t%[1]d %s\n", team, memberOf(team))
	}
	fmt.Fprintf(&sets, "add t%d %s\nadd t%[1]d %[3]s\n", teamOf(l.policies/2), client, server)
	s.feed(t, sets.String(), "ipset", "restore")

	rules.WriteString("*filter\n:egress - [0:0]\n:ingress - [0:0]\n-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n")
	for _, pod := range s.enforcedPods() {
		fmt.Fprintf(&rules, "-A FORWARD -s %s -j egress\n-A FORWARD -d %[1]s -j ingress\n", pod.Addr(lab.IPv4))
	}
	for chain, peer := range map[string]string{"egress": "dst", "ingress": "src"} {
		for i := range l.policies {
			fmt.Fprintf(&rules, "-A %s -p tcp -m set --match-set t%d %s -m tcp --dport %d -j RETURN\n", chain, teamOf(i), peer, portOf(i))
		}
		fmt.Fprintf(&rules, "-A %s -j DROP\n", chain)
	}
	s.feed(t, rules.String()+"COMMIT\n", "iptables-nft-restore", "--noflush")
	s.wantEnforced(t)
	return s
}

func (s *site) feed(t lab.T, input, program string, args ...string) {
	cmd := exec.Command(program, args...)
	cmd.Stdin = strings.NewReader(input)
	if out := s.node.ExecCmd(cmd); out.Code != 0 {
		t.Fatalf("%s: %s", program, out)
	}
}

// wantEnforced keeps a site that filters nothing from posting a good figure.
func (s *site) wantEnforced(t lab.T) {
	lab.Expect(t, lab.Deny(s.client, s.server, lab.TCP(9)).Over(lab.IPv4))
}
