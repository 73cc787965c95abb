// Package admin_test drives latchctl, the admin API and the metrics with real packets.
package admin_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) { lab.Main(m) }

// shop is a node on which web may reach backend, in another namespace, on TCP
// 4000, and neither admits anything else.
type shop struct {
	*lab.Lab
	node                    *lab.Node
	web, backend, untrusted *lab.Pod
}

const shopPolicies = `
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: web, namespace: shop}
spec:
  podSelector: {matchLabels: {app: web}}
  policyTypes: [Ingress, Egress]
  egress:
    - to: [{namespaceSelector: {}, podSelector: {matchLabels: {app: backend}}}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: backend, namespace: data}
spec:
  podSelector: {}
  ingress:
    - from: [{ipBlock: {cidr: 192.0.2.0/24}}]
    - from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: web}}}]
      ports: [{port: 4000}]
`

func newShop(t *testing.T, flags ...string) *shop {
	s := &shop{Lab: lab.New(t)}
	s.Write("shop.yaml", shopPolicies)
	s.node = s.AddNode(lab.NodeConfig{Flags: flags})
	s.web = addPod(s.node, "shop", "web")
	s.backend = addPod(s.node, "data", "backend")
	s.untrusted = addPod(s.node, "shop", "untrusted")
	return s
}

func addPod(n *lab.Node, namespace, app string) *lab.Pod {
	return n.AddPod(lab.PodSpec{Namespace: namespace, Name: app, Labels: lab.Labels{"app": app}})
}

func networkPolicy(namespace, name, labels, spec string) string {
	return fmt.Sprintf("{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: %s, name: %s, labels: {%s}}, spec: %s}", namespace, name, labels, spec)
}

// setService makes one Service the node's only one.
func setService(t *testing.T, n *lab.Node, s proxy.Service) {
	t.Helper()
	must.NoError(t, n.Do(func() error { return proxy.Sync(proxy.NFTables, []proxy.Service{s}) }))
}

func socket(p *lab.Pod, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(p.Addr(lab.IPv4), port)
}

// ctl runs latchctl, and checks its exit code and that it printed each of want.
func ctl(t *testing.T, n *lab.Node, line string, code int, want ...string) string {
	t.Helper()
	out := n.Ctl(strings.Fields(line)...)
	if out.Code != code {
		t.Fatalf("latchctl %s: want exit %d, got %s", line, code, out)
	}
	for _, text := range want {
		if !strings.Contains(out.Stdout+out.Stderr, text) {
			t.Errorf("latchctl %s: no %q in %s", line, text, out)
		}
	}
	return out.Stdout
}

func ctlJSON[M proto.Message](t *testing.T, n *lab.Node, line string, code int, m M) M {
	t.Helper()
	must.NoError(t, protojson.Unmarshal([]byte(ctl(t, n, line+" -o json", code)), m))
	return m
}

func parseFlows(t *testing.T, lines string) []*adminv1.Flow {
	t.Helper()
	var all []*adminv1.Flow
	for line := range strings.Lines(lines) {
		if strings.HasPrefix(line, "note: ") {
			continue // A follower's log has its standard error too.
		}
		flow := &adminv1.Flow{}
		must.NoError(t, protojson.Unmarshal([]byte(line), flow))
		all = append(all, flow)
	}
	return all
}

func flows(t *testing.T, n *lab.Node, filter string) []*adminv1.Flow {
	t.Helper()
	return parseFlows(t, ctl(t, n, "flows -o json "+filter, 0))
}

// brief writes what a record says of policy, without what varies between runs.
func brief(f *adminv1.Flow) string {
	end := func(p *adminv1.Party) string {
		return map[string]string{adminv1.KindPod: p.Pod, adminv1.KindNode: "node:" + p.Node, adminv1.KindExternal: p.Address}[p.Kind]
	}
	why := func(reason string, rule *adminv1.RuleRef, isolating []*adminv1.PolicyRef) string {
		if rule != nil {
			reason += fmt.Sprintf(" %s[%d]", rule.Policy.Name, *rule.Index)
		}
		for _, p := range isolating {
			reason += " " + p.Name
		}
		return reason
	}
	text := fmt.Sprintf("%s %s %s>%s %d/%s %s", f.Verdict, f.Direction, end(f.Source), end(f.Destination), f.Destination.Port, f.Protocol, why(f.Reason, f.Rule, f.Isolating))
	if a := f.Audit; a != nil {
		text += fmt.Sprintf(", would %s %s", a.Verdict, why(a.Reason, a.Rule, a.Isolating))
	}
	return text
}

// expectFlows checks that the filter selects these records, perhaps repeated, and no others.
func expectFlows(t *testing.T, n *lab.Node, filter string, want ...string) {
	t.Helper()
	slices.Sort(want)
	must.Eventually(t, func() error {
		var got []string
		for _, flow := range flows(t, n, filter) {
			got = append(got, brief(flow))
		}
		slices.Sort(got)
		got = slices.Compact(got)
		if !slices.Equal(got, want) {
			return fmt.Errorf("flows %s:\n%s\nwant:\n%s", filter, strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
		return nil
	})
}
