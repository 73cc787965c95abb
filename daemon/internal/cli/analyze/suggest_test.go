package analyze

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

var shop = []string{
	theNode,
	replica("shop/web-1-a", "ReplicaSet/web-1", "app: web, version: v1, pod-template-hash: '1'", "10.0.0.1"),
	replica("shop/web-2-a", "ReplicaSet/web-2", "app: web, version: v2, pod-template-hash: '2'", "10.0.0.2"),
	replica("shop/canary-1-a", "ReplicaSet/canary-1", "app: web, track: canary, pod-template-hash: '1'", "10.0.0.3"),
	replica("shop/db-0", "StatefulSet/db", "team: data, role: db, statefulset.kubernetes.io/pod-name: db-0", "10.0.0.4"),
	replica("shop/db-1", "StatefulSet/db", "team: data, role: db, statefulset.kubernetes.io/pod-name: db-1", "10.0.0.5"),
	replica("shop/default-deny", "", "team: data, role: tool", "10.0.0.6"),
	replica("edge/web", "", "app: web", "10.0.0.7"),
	replica("edge/other", "", "app: other", "10.0.0.8"),
	replica("kube-system/dns", "", "k8s-app: kube-dns, app: coredns", "10.0.0.9"),
}

func flow(s *model.State, verdict, direction, protocol, from, to string) *adminv1.Flow {
	return &adminv1.Flow{Verdict: verdict, Direction: direction, Protocol: protocol, Source: partyAt(s, from), Destination: partyAt(s, to)}
}

// suggested returns s with the policies that the flows suggest, read back as manifests.
func suggested(t *testing.T, s *model.State, opts SuggestOptions, flows ...*adminv1.Flow) (*model.State, *Suggestion) {
	t.Helper()
	var recording Recording
	for _, f := range flows {
		if err := recording.Add(f); err != nil {
			t.Fatal(err)
		}
	}
	suggestion := must.Get(Suggest(s, &recording, opts))
	var documents []string
	for _, p := range suggestion.Policies {
		documents = append(documents, string(must.Get(json.Marshal(p))))
	}
	return must.Get(Proposal{Objects: objects(t, documents...)}.After(s)), suggestion
}

func TestSuggestedPoliciesAllowExactlyWhatWasRecorded(t *testing.T) {
	s := stateOf(t, shop...)
	addrs := append(slices.SortedFunc(s.Addrs(), netip.Addr.Compare), netip.MustParseAddr("203.0.113.7"), netip.MustParseAddr("203.0.113.8"))
	nameOf := func(addr netip.Addr) string {
		if pod := s.Owner(addr).Pod; pod != nil {
			return workloadKey(pod).String()
		}
		return addr.String()
	}
	for seed := range 30 {
		w, recorded := newWorld(seed), map[ballot]bool{{"shop/Deployment/web", "shop/StatefulSet/db", probe{model.TCP, 80}}: true}
		flows := []*adminv1.Flow{flow(s, "allow", "egress", "TCP", "10.0.0.1:99", "10.0.0.4:80"), flow(s, "allow", "egress", "UDP", "10.0.0.1:99", "10.0.0.9:53")}
		for n := range 25 {
			from, to, p := oneOf(w, addrs...), oneOf(w, addrs...), probe{oneOf(w, portProtocols[:]...), oneOf(w, worldPorts...)}
			source, destination := netip.AddrPortFrom(from, uint16(1000+n)).String(), netip.AddrPortFrom(to, p.port).String()
			flows = append(flows, flow(s, "allow", "egress", p.protocol.String(), source, destination))
			if w.IntN(4) == 0 {
				flows = append(flows, flow(s, "deny", "ingress", p.protocol.String(), source, destination))
			} else if pod := s.Owner(from).Pod; from != to || pod != nil && pod.Workload != "" { // next time it may be another replica
				recorded[ballot{nameOf(from), nameOf(to), p}] = true
			}
		}
		after, suggestion := suggested(t, s, SuggestOptions{Namespaces: []string{"shop"}, DNS: must.Get(ParseDNS(DefaultDNS))}, flows...)
		wantLines(t, slices.DeleteFunc(suggestion.Warnings, func(w string) bool { return strings.Contains(w, "admits 192.0.2.1 (node node)") }))
		for _, from := range addrs {
			for _, to := range addrs {
				for _, p := range probes() {
					b := ballot{nameOf(from), nameOf(to), p}
					want := recorded[b] || b.to == "kube-system/dns" && dnsPorts.Contains(p.protocol, p.port) ||
						!strings.HasPrefix(b.from, "shop/") && !strings.HasPrefix(b.to, "shop/")
					if from != to && evaluate(after, location{addr: from}, location{addr: to}, p, false) != want {
						t.Fatalf("seed %d: %v: want allowed=%t", seed, b, want)
					}
				}
			}
		}
		if findings := must.Get(Lint(t.Context(), after, must.Get(ParseDNS(DefaultDNS)), Options{})).Findings; len(findings) > 0 {
			t.Fatalf("seed %d: lint finds %v", seed, findings)
		}
	}
}

func TestSuggestedSelectorsOutlastTheirPods(t *testing.T) {
	s := stateOf(t, shop...)
	after, _ := suggested(t, s, SuggestOptions{Namespaces: []string{"shop"}}, flow(s, "allow", "egress", "TCP", "10.0.0.1:99", "10.0.0.4:80"))
	var got []string
	for _, p := range policiesInOrder(after) {
		got = append(got, fmt.Sprintf("%s: %s", p.Name, p.Subject.Pods))
	}
	wantLines(t, got, "suggested-canary: app=web,track=canary", "suggested-db: role=db,team=data", "suggested-default-deny: ",
		"suggested-default-deny-2: role=tool,team=data", "suggested-web: app=web,!track")
}

func TestSuggestWarnsOfWhatItCannotExpress(t *testing.T) {
	s := stateOf(t, replica("shop/a", "", "app: x", "10.0.0.1"), replica("shop/b", "", "app: x", "10.0.0.2"), replica("shop/bare", "", "", "10.0.0.3"))
	gone := flow(s, "allow", "egress", "TCP", "10.0.0.1:1", "10.0.0.2:80")
	gone.Source.Pod = "gone"
	_, suggestion := suggested(t, s, SuggestOptions{Namespaces: []string{"shop"}}, gone, flow(s, "allow", "egress", "ICMP", "10.0.0.1:0", "203.0.113.7:0"))
	wantLines(t, suggestion.Warnings,
		"protocol ICMP from shop/a to 203.0.113.7 is left out: only a rule for every port could allow it",
		"shop/a gets the same access as shop/b: no stable label tells them apart",
		"shop/b gets the same access as shop/a: no stable label tells them apart",
		"shop/bare is allowed nothing: its pods share no stable label to select them by",
		"the connections of shop/gone are left out: it is not in the cluster, so its labels are unknown")
}

func TestAServiceThatWasDialledTooEarlyIsNotAnExternalAddress(t *testing.T) {
	s := stateOf(t, shop...)
	early, later := flow(s, "allow", "egress", "TCP", "10.0.0.6:1", "10.96.0.9:80"), flow(s, "allow", "egress", "TCP", "10.0.0.6:2", "10.0.0.4:5432")
	later.Service = "10.96.0.9:80"
	after, _ := suggested(t, s, SuggestOptions{Namespaces: []string{"shop"}}, early, later)
	wantLines(t, reachesFrom(t, after, "shop/default-deny"), "shop/db: 5432/TCP; partly none")
}

func TestOpenConnectionsCountAsRecorded(t *testing.T) {
	s := stateOf(t, shop...)
	unanswered := func(direction, from, to string) *adminv1.Connection {
		c := connection(s, direction, from, to)
		c.Evictable = true
		return c
	}
	var recording Recording
	for _, c := range []*adminv1.Connection{
		connection(s, "egress", "10.0.0.1:1", "10.0.0.4:1"), unanswered("egress", "10.0.0.1:2", "10.0.0.4:2"),
		unanswered("ingress", "10.0.0.1:3", "10.0.0.4:3"), unanswered("egress", "10.0.0.1:4", "203.0.113.7:4"), ownNodes(connection(s, "ingress", "192.0.2.1:5", "10.0.0.4:5")),
	} {
		if err := recording.AddConnection(c, time.Now()); err != nil {
			t.Fatal(err)
		}
	}
	var ports []string
	for s := range recording.connections {
		ports = append(ports, fmt.Sprint(s.to.Port()))
	}
	wantLines(t, slices.Sorted(slices.Values(ports)), "1", "3", "4")
}

func TestLockingDownTheResolversNamespaceKeepsDNSOpen(t *testing.T) {
	s, dns := stateOf(t, shop...), must.Get(ParseDNS(DefaultDNS))
	after, _ := suggested(t, s, SuggestOptions{Namespaces: []string{"kube-system"}, DNS: dns, IncludeDenied: true}, flow(s, "deny", "egress", "UDP", "10.0.0.9:1", "203.0.113.7:53"))
	wantLines(t, reachesFrom(t, after, "kube-system/dns"), "203.0.113.7/32: 53/UDP; partly none")
	if findings := must.Get(Lint(t.Context(), after, dns, Options{})).Findings; len(findings) > 0 {
		t.Error(findings)
	}
}

func TestAResolverOnTheHostsNetworkIsAllowedByItsAddresses(t *testing.T) {
	onHost := func(text string) string {
		return strings.Replace(text, "containers:", "hostNetwork: true, containers:", 1)
	}
	web, dns := replica("shop/web", "", "app: web", "10.0.0.1"), must.Get(ParseDNS(DefaultDNS))
	opts := SuggestOptions{Namespaces: []string{"shop"}, DNS: dns}
	s := stateOf(t, web, onHost(replica("kube-system/a", "", "k8s-app: kube-dns", "192.0.2.1")), onHost(replica("kube-system/b", "", "k8s-app: kube-dns", "192.0.2.2")))
	outward := flow(s, "allow", "egress", "TCP", "10.0.0.1:1", "203.0.113.7:443")
	after, suggestion := suggested(t, s, opts, outward)
	wantLines(t, suggestion.Warnings)
	wantLines(t, reachesFrom(t, after, "shop/web"), "nodes: 53/TCP, 53/UDP; partly none",
		"192.0.2.1/32: 53/TCP, 53/UDP; partly none", "192.0.2.2/32: 53/TCP, 53/UDP; partly none", "203.0.113.7/32: 443/TCP; partly none")
	if findings := must.Get(Lint(t.Context(), after, dns, Options{})).Findings; len(findings) > 0 {
		t.Error(findings)
	}

	s.Apply(objects(t, networkPolicy("shop/by-label", "podSelector: {}, egress: [{to: [{namespaceSelector: {}}]}]")))
	if findings := must.Get(Lint(t.Context(), s, dns, Options{})).Findings; len(findings) != 1 || findings[0].Check != CheckDNS {
		t.Errorf("a selector cannot reach the resolver, but lint finds %v", findings)
	}

	_, suggestion = suggested(t, stateOf(t, web, onHost(deployment("kube-system/dns", "k8s-app: kube-dns"))), opts, outward)
	wantLines(t, suggestion.Warnings, "DNS is not allowed: "+DefaultDNS+" is on the host's network, at no known address; --dns takes one")
}
