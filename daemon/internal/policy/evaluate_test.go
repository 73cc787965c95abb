package policy

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
)

const (
	in  = model.Ingress
	out = model.Egress
)

var addr = netip.MustParseAddr

// world returns a small cluster under the given policies.
func world(policies ...*model.Policy) *model.State {
	u := model.Update{
		Pods: map[model.Key]*model.Pod{}, Policies: map[model.ObjectID]*model.Policy{},
		Namespaces: map[string]*model.Namespace{
			"shop":  {Name: "shop", Labels: model.LabelsOf(labels.Set{"team": "shop"})},
			"ops":   {Name: "ops", Labels: model.LabelsOf(labels.Set{"team": "ops"})},
			"trial": {Name: "trial", Labels: model.LabelsOf(labels.Set{model.ModeLabel: model.ModeAudit})},
		},
		Nodes: map[string]*model.Node{
			"a": {Name: "a", Labels: model.LabelsOf(labels.Set{"role": "worker"}), Addrs: []netip.Addr{addr("192.0.2.1")}},
			"b": {Name: "b", Labels: model.LabelsOf(labels.Set{"role": "control"}), Addrs: []netip.Addr{addr("192.0.2.2")}},
		},
	}
	add := func(ns, name, address string, ports ...model.NamedPort) *model.Pod {
		pod := &model.Pod{Key: model.Key{Namespace: ns, Name: name}, Labels: model.LabelsOf(labels.Set{"app": name}), Node: "a", Ports: ports}
		if address != "" {
			pod.Claims = []model.Claim{{Addr: addr(address)}}
		}
		u.Pods[pod.Key] = pod
		return pod
	}
	add("shop", "web", "10.0.0.1", model.NamedPort{Name: "http", Protocol: model.TCP, Port: 8080})
	add("shop", "db", "10.0.0.2", model.NamedPort{Name: "http", Protocol: model.TCP, Port: 9090},
		model.NamedPort{Name: "stats", Protocol: model.UDP, Port: 8125})
	add("shop", "unborn", "")
	add("ops", "web", "10.0.1.1")
	add("trial", "web", "10.0.2.1")
	agent := add("shop", "agent", "192.0.2.2")
	agent.HostNetwork, agent.Node = true, "b"
	for _, p := range policies {
		u.Policies[p.ObjectID()] = p
	}
	s := model.NewState()
	s.Apply(u)
	return s
}

func selector(text string) labels.Selector {
	s, err := labels.Parse(text)
	if err != nil {
		panic(err)
	}
	return s
}

// np is a NetworkPolicy on all of a namespace that isolates one direction.
func np(key string, dir model.Direction, rules ...model.Rule) *model.Policy {
	ns, name, _ := strings.Cut(key, "/")
	p := &model.Policy{Kind: model.KindNetworkPolicy, Key: model.Key{Namespace: ns, Name: name}, Tier: model.TierNetworkPolicy, Subject: *local(ns, "").Pods}
	p.Sides[dir] = model.Side{Isolates: true, Rules: rules}
	return p
}

// cnp is a ClusterNetworkPolicy on every pod.
func cnp(name string, tier model.Tier, priority int32, dir model.Direction, rules ...model.Rule) *model.Policy {
	p := &model.Policy{Kind: model.KindClusterPolicy, Key: model.Key{Name: name}, Tier: tier, Priority: priority, Subject: *pods("", "").Pods}
	p.Sides[dir].Rules = rules
	return p
}

func with(p *model.Policy, edit func(*model.Policy)) *model.Policy { edit(p); return p }

func audit(p *model.Policy) *model.Policy { p.Audit = true; return p }

func rule(action model.Action, peers ...model.Peer) model.Rule {
	return model.Rule{Action: action, AnyPeer: len(peers) == 0, Peers: peers, AnyPort: true}
}

func accept(peers ...model.Peer) model.Rule { return rule(model.Accept, peers...) }

func on(r model.Rule, ports ...model.Port) model.Rule {
	r.AnyPort, r.Ports = false, ports
	return r
}

func tcp(first, last uint16) model.Port {
	return model.Port{Protocol: model.TCP, First: first, Last: last}
}

func local(ns, sel string) model.Peer {
	return model.Peer{Pods: &model.PodSelector{Namespace: ns, Pods: selector(sel)}}
}

func pods(namespaces, sel string) model.Peer {
	return model.Peer{Pods: &model.PodSelector{Namespaces: selector(namespaces), Pods: selector(sel)}}
}

func block(network string, except ...string) model.Peer {
	b := &model.Block{Net: netip.MustParsePrefix(network)}
	for _, e := range except {
		b.Except = append(b.Except, netip.MustParsePrefix(e))
	}
	return model.Peer{Block: b}
}

// query reads "FROM TO PROTOCOL PORT [DOMAIN]".
func query(t *testing.T, s *model.State, text string) Query {
	t.Helper()
	party := func(name string) model.Party {
		ns, name, isPod := strings.Cut(name, "/")
		if !isPod {
			return s.Owner(addr(ns))
		}
		pod := s.Pod(model.Key{Namespace: ns, Name: name})
		if len(pod.Claims) == 0 {
			return partyOf(s, pod, netip.Addr{})
		}
		return partyOf(s, pod, pod.Claims[0].Addr)
	}
	f := strings.Fields(text)
	protocol, err := model.ParseProtocol(f[2])
	if err != nil {
		t.Fatal(err)
	}
	q := Query{From: party(f[0]), To: party(f[1]), Protocol: protocol, Domains: f[4:]}
	if _, err := fmt.Sscan(f[3], &q.Port); err != nil {
		t.Fatal(err)
	}
	return q
}

// brief writes a decision as its Pass rules, its verdict and its cause.
func brief(d Decision) string {
	var words []string
	for _, ref := range d.Passed {
		words = append(words, fmt.Sprintf("pass %s#%d", ref.Policy.Name, ref.Index))
	}
	words = append(words, map[bool]string{true: "allow", false: "deny"}[d.Allowed])
	if d.Reason == ByRule {
		return strings.Join(append(words, fmt.Sprintf("%s#%d", d.Rule.Policy.Name, d.Rule.Index)), " ")
	}
	words = append(words, map[Reason]string{Isolated: "isolated", NotIsolated: "open", NotAPod: "no-pod", OwnNode: "own-node", Self: "self"}[d.Reason])
	for _, p := range d.Isolating {
		words = append(words, p.Name)
	}
	return strings.Join(words, " ")
}

func TestDecisions(t *testing.T) {
	type policies = []*model.Policy
	type answers = map[string]string
	admin, baseline := model.TierAdmin, model.TierBaseline
	tests := []struct {
		name     string
		dir      model.Direction
		policies policies
		want     answers
	}{
		{"isolation is per pod and direction", in, policies{np("shop/b", in), np("shop/a", in), np("ops/out", out)}, answers{
			"ops/web shop/web tcp 80":    "deny isolated a b",
			"shop/web ops/web tcp 80":    "allow open",
			"shop/web 192.0.2.99 tcp 80": "allow no-pod",
		}},
		{"rules count only in a direction that the policy isolates", in, policies{
			np("shop/a", in), with(np("shop/b", in, accept()), func(p *model.Policy) { p.Sides[in].Isolates = false }),
		}, answers{"ops/web shop/web tcp 80": "deny isolated a"}},
		{"allowances add up and the first is named", in, policies{
			np("shop/b", in, on(accept(), tcp(80, 81))), np("shop/a", in, on(accept(), tcp(1, 1)), on(accept(), tcp(80, 80))),
		}, answers{
			"ops/web shop/web tcp 80": "allow a#1",
			"ops/web shop/web tcp 81": "allow b#0",
			"ops/web shop/web tcp 79": "deny isolated a b",
			"ops/web shop/web tcp 82": "deny isolated a b",
			"ops/web shop/web udp 80": "deny isolated a b",
		}},
		{"a pod selector alone keeps to its namespace", in, policies{np("shop/a", in, accept(local("shop", "app=web")))}, answers{
			"shop/web shop/db tcp 80": "allow a#0",
			"ops/web shop/db tcp 80":  "deny isolated a",
		}},
		{"selectors in one peer intersect, and peer and port must both match", in, policies{
			np("shop/a", in, on(accept(pods("team=ops", "app=web")), tcp(80, 80)), on(accept(pods("team notin (ops,shop)", "")), tcp(81, 81))),
		}, answers{
			"ops/web shop/db tcp 80":   "allow a#0",
			"shop/web shop/db tcp 80":  "deny isolated a",
			"ops/web shop/db tcp 81":   "deny isolated a",
			"trial/web shop/db tcp 81": "allow a#1",
		}},
		{"every namespace is not everywhere", out, policies{np("shop/a", out, accept(pods("", "")))}, answers{
			"shop/web ops/web tcp 80":     "allow a#0",
			"shop/web 203.0.113.7 tcp 80": "deny isolated a",
			"shop/web shop/agent tcp 80":  "deny isolated a",
			"shop/web 192.0.2.1 tcp 80":   "deny isolated a",
			"shop/agent ops/web tcp 80":   "allow no-pod",
		}},
		{"an exception narrows only its own block", out, policies{
			np("shop/a", out, accept(block("0.0.0.0/0", "198.51.100.0/24")), on(accept(block("0.0.0.0/0")), tcp(53, 53))),
		}, answers{
			"shop/web 198.51.100.7 tcp 53": "allow a#1",
			"shop/web 198.51.100.7 tcp 80": "deny isolated a",
			"shop/web 203.0.113.7 tcp 80":  "allow a#0",
			"shop/web ops/web tcp 80":      "allow a#0",
			"shop/web 192.0.2.2 tcp 80":    "allow a#0",
			"shop/web 2001:db8::1 tcp 53":  "deny isolated a",
			"shop/web shop/unborn tcp 53":  "allow a#1",
			"shop/web shop/unborn tcp 80":  "deny isolated a",
		}},
		{"all of IPv6 holds none of IPv4", out, policies{np("shop/a", out, accept(block("::/0")))}, answers{
			"shop/web 2001:db8::1 tcp 80": "allow a#0",
			"shop/web 203.0.113.7 tcp 80": "deny isolated a",
			"shop/web shop/unborn tcp 80": "deny isolated a",
		}},
		{"named ports resolve on the destination, under a block too", out, policies{
			np("shop/a", out, on(accept(block("0.0.0.0/0")), model.Port{Protocol: model.TCP, Name: "http"}, model.Port{Protocol: model.TCP, Name: "stats"})),
		}, answers{
			"shop/web shop/db tcp 9090":     "allow a#0",
			"shop/db shop/web tcp 8080":     "allow a#0",
			"shop/web shop/db tcp 8080":     "deny isolated a",
			"shop/web shop/db udp 9090":     "deny isolated a",
			"shop/web shop/db udp 8125":     "deny isolated a",
			"shop/web 203.0.113.7 tcp 8080": "deny isolated a",
		}},
		{"a name without a protocol takes the pod's", in, policies{cnp("c", admin, 0, in, on(rule(model.Deny), model.Port{Name: "stats"}))}, answers{
			"ops/web shop/db udp 8125": "deny c#0",
			"ops/web shop/db tcp 8125": "allow open",
		}},
		{"other protocols pass only by a rule without ports", in, policies{np("shop/a", in, on(accept(), tcp(0, 65535)), accept(local("shop", "")))}, answers{
			"ops/web shop/db icmp 0":  "deny isolated a",
			"shop/web shop/db icmp 0": "allow a#1",
			"shop/web shop/db 47 0":   "allow a#1",
		}},
		{"lists of which nothing was understood match nothing", in, policies{
			np("shop/a", in, model.Rule{Action: model.Accept, AnyPort: true}, on(accept()), accept(model.Peer{})),
		}, answers{"ops/web shop/db tcp 80": "deny isolated a"}},
		{"only the pod's own node is always let in", in, policies{cnp("c", admin, 0, in, rule(model.Deny))}, answers{
			"192.0.2.1 shop/db tcp 80":  "allow own-node",
			"192.0.2.2 shop/db tcp 80":  "deny c#0",
			"shop/agent shop/db tcp 80": "deny c#0",
		}},
		{"a pod reaches itself despite isolation, but not despite a cluster policy", in, policies{
			np("shop/a", in), cnp("c", admin, 0, in, on(rule(model.Deny), tcp(22, 22))), cnp("d", baseline, 0, in, rule(model.Deny)),
		}, answers{
			"shop/db shop/db tcp 80": "allow self a",
			"shop/db shop/db tcp 22": "deny c#0",
			"ops/web ops/web tcp 80": "deny d#0",
		}},
		{"tiers run in order and Pass skips the rest of one", in, policies{
			cnp("late", admin, 9, in, on(rule(model.Deny), tcp(1, 9))),
			cnp("soon", admin, 1, in, on(accept(), tcp(1, 1)), on(rule(model.Pass), tcp(1, 4))),
			np("shop/a", in, on(accept(), tcp(2, 2), tcp(5, 5))),
			cnp("base", baseline, 0, in, on(rule(model.Pass), tcp(4, 4)), on(accept(), tcp(3, 3)), rule(model.Deny)),
		}, answers{
			"ops/web shop/db tcp 1":  "allow soon#0",
			"ops/web shop/db tcp 2":  "pass soon#1 allow a#0",
			"ops/web shop/db tcp 3":  "pass soon#1 deny isolated a",
			"ops/web shop/db tcp 5":  "deny late#0",
			"shop/db ops/web tcp 2":  "pass soon#1 deny base#2",
			"shop/db ops/web tcp 3":  "pass soon#1 allow base#1",
			"shop/db ops/web tcp 4":  "pass soon#1 pass base#0 allow open",
			"shop/db ops/web tcp 10": "deny base#2",
		}},
		{"equal priorities go by name", in, policies{cnp("b", admin, 5, in, accept()), cnp("a", admin, 5, in, rule(model.Deny))}, answers{
			"ops/web shop/db tcp 80": "deny a#0",
		}},
		{"a nodes peer matches nodes and their hostNetwork pods", out, policies{
			cnp("c", admin, 0, out, rule(model.Deny, model.Peer{Nodes: selector("role=control")})),
		}, answers{
			"shop/web 192.0.2.2 tcp 80":  "deny c#0",
			"shop/web shop/agent tcp 80": "deny c#0",
			"shop/web 192.0.2.1 tcp 80":  "allow open",
			"shop/web shop/db tcp 80":    "allow open",
		}},
		{"domains match what the sender resolved", out, policies{
			cnp("c", admin, 0, out, accept(model.Peer{Domain: "example.com"}), accept(model.Peer{Domain: "*.example.org"}), rule(model.Deny)),
		}, answers{
			"shop/web 203.0.113.7 tcp 443":                        "deny c#2",
			"shop/web 203.0.113.7 tcp 443 other.net Example.COM.": "allow c#0",
			"shop/web 203.0.113.7 tcp 443 www.example.com":        "deny c#2",
			"shop/web 203.0.113.7 tcp 443 a.b.example.org":        "allow c#1",
			"shop/web 203.0.113.7 tcp 443 example.org":            "deny c#2",
			"shop/web 203.0.113.7 tcp 443 badexample.org":         "deny c#2",
		}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			s := world(tt.policies...)
			for text, want := range tt.want {
				r := Evaluate(s, query(t, s, text))
				if enforced, audited := brief(r.Enforced[tt.dir]), brief(r.Audited[tt.dir]); enforced != want || audited != want {
					t.Errorf("%s: enforced %q, audited %q, want %q", text, enforced, audited, want)
				}
			}
		})
	}
}

func TestBothSidesMustAllow(t *testing.T) {
	s := world(np("shop/a", out, on(accept(), tcp(1, 2))), np("ops/a", in, on(accept(), tcp(2, 3))))
	for port, want := range []bool{false, false, true, false} {
		if got := Evaluate(s, query(t, s, fmt.Sprint("shop/web ops/web tcp ", port))).Enforced.Allowed(); got != want {
			t.Errorf("port %d: allowed is %v", port, got)
		}
	}
	if (Verdict{}).Allowed() {
		t.Error("the zero verdict allows")
	}
}

func TestMasqueradedTrafficIsNotTheNodes(t *testing.T) {
	s := world(np("shop/a", in))
	q := query(t, s, "192.0.2.1 shop/db tcp 80")
	q.Forwarded = true
	if got := brief(Evaluate(s, q).Enforced[in]); got != "deny isolated a" {
		t.Errorf("got %q", got)
	}
}

func TestAuditNeitherWidensNorNarrows(t *testing.T) {
	denyAll := cnp("c", model.TierAdmin, 0, in, rule(model.Deny))
	tests := []struct {
		name, to, enforced, audited string
		state                       *model.State
	}{
		{"audited isolation", "shop/web", "allow open", "deny isolated a", world(audit(np("shop/a", in)))},
		{"audited allowance", "shop/web", "deny isolated a", "allow b#0", world(np("shop/a", in), audit(np("shop/b", in, accept())))},
		{"audited namespace", "trial/web", "allow open", "deny isolated a", world(np("trial/a", in))},
		{"a namespace cannot lift a cluster policy", "trial/web", "deny c#0", "deny c#0", world(denyAll)},
	}
	for _, tt := range tests {
		r := Evaluate(tt.state, query(t, tt.state, "ops/web "+tt.to+" tcp 80"))
		if enforced, audited := brief(r.Enforced[in]), brief(r.Audited[in]); enforced != tt.enforced || audited != tt.audited {
			t.Errorf("%s: enforced %q, audited %q", tt.name, enforced, audited)
		}
	}
}

func TestNearestRulesSayWhyTheyMissed(t *testing.T) {
	s := world(np("shop/a", in,
		accept(model.Peer{Nodes: selector("")}),
		accept(block("10.0.0.0/8", "10.0.1.0/24")),
		accept(block("172.16.0.0/12"), pods("team=ops", "app=api,tier")),
		accept(local("shop", "app=web")),
		on(accept(pods("", "")), tcp(81, 90), model.Port{Protocol: model.TCP, Name: "http"}),
		on(accept(pods("team=shop", "")), tcp(22, 22)),
	), cnp("base", model.TierBaseline, 0, in, rule(model.Deny), accept()))
	q := query(t, s, "ops/web shop/db tcp 80")
	enforced, _ := Applying(s, q.To)
	var got []string
	for _, near := range Nearest(s, q, in, enforced) {
		for _, miss := range near.Misses {
			got = append(got, fmt.Sprintf("%s#%d %s", near.Rule.Policy.Name, near.Rule.Index, miss.Detail))
		}
	}
	want := `base#1 it matches, but an earlier rule or tier decides first
a#4 it covers 81-90/TCP, http/TCP (9090/TCP on shop/db), not 80/TCP
a#2 pod ops/web needs app=api but has app=web, and needs tier but has no label tier
a#3 it looks only in namespace shop, not ops
a#1 10.0.1.1 is in the exception 10.0.1.0/24
a#5 namespace ops needs team=shop but has team=ops
a#5 it covers 22/TCP, not 80/TCP
a#0 it selects nodes, and the peer is not one`
	if text := strings.Join(got, "\n"); text != want {
		t.Errorf("got:\n%s\nwant:\n%s", text, want)
	}
}

// partyOf returns pod as one end of a connection, at addr if that is known.
// A pod on the host's network is its node.
func partyOf(s *model.State, pod *model.Pod, addr netip.Addr) model.Party {
	if !pod.HostNetwork {
		return model.Party{Addr: addr, Pod: pod}
	}
	node := s.Node(pod.Node)
	if node == nil {
		node = &model.Node{Name: pod.Node}
	}
	return model.Party{Addr: addr, Node: node}
}
