package analyze

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/internal/must"
)

var reportTime = metav1.NewTime(time.Date(2030, 1, 2, 3, 4, 5, 0, time.UTC))

// seen is between Deployments, written NAMESPACE/NAME, or addresses. Both sides have the verdict.
func seen(verdict v1alpha1.Verdict, from, to string, port int32) v1alpha1.Connection {
	end := func(text string) v1alpha1.End {
		if namespace, name, ok := strings.Cut(text, "/"); ok {
			return v1alpha1.End{Namespace: namespace, Workload: "Deployment/" + name}
		}
		return v1alpha1.End{Address: text}
	}
	return v1alpha1.Connection{
		From: end(from), To: end(to), Protocol: "TCP", Port: port, Verdict: verdict, Count: 3, FirstSeen: reportTime, LastSeen: reportTime,
		Egress: &v1alpha1.Decision{Verdict: verdict}, Ingress: &v1alpha1.Decision{Verdict: verdict},
	}
}

func observed(namespace string, connections ...v1alpha1.Connection) Observed {
	return Observed{namespace, v1alpha1.Coverage{Since: metav1.NewTime(reportTime.Add(-time.Hour)), Until: reportTime}, connections}
}

func latchPolicy(key, spec string) string {
	return fmt.Sprintf("{apiVersion: latch-policy.github.io/v1alpha1, kind: LatchNetworkPolicy, %s, spec: {%s}}", metadata(key, ""), spec)
}

func TestLintFindsUnusedRulesAndOpenWorkloads(t *testing.T) {
	s := stateOf(t, deployment("shop/web", "app: web"), deployment("shop/old", "app: old"), deployment("shop/db", "app: db"),
		networkPolicy("shop/db", app("db")+", ingress: [{from: [{"+app("web")+"}], ports: [{port: 5432}]}, {from: [{"+app("old")+"}]}, {ports: [{port: 9187}]}]"))
	report := observed("shop", seen(v1alpha1.VerdictAllow, "shop/web", "shop/db", 5432), seen(v1alpha1.VerdictDeny, "shop/web", "shop/db", 22))
	var got []string
	for _, f := range must.Get(Lint(t.Context(), s, must.Get(ParseDNS("none")), Options{Running: true, Observed: []Observed{report}})).Findings {
		got = append(got, fmt.Sprint(f.Check, " ", f.Where()))
	}
	slices.Sort(got)
	wantLines(t, got, "not-isolated Deployment shop/db", "not-isolated Deployment shop/old", "not-isolated Deployment shop/web",
		"unused-rule NetworkPolicy shop/db ingress[1]", "unused-rule NetworkPolicy shop/db ingress[2]")
}

func TestSuggestNamesDomainsServicesAndNodes(t *testing.T) {
	s := stateOf(t, replica("shop/web-0", "Deployment/web", "app: web", "10.0.0.1"),
		"{apiVersion: v1, kind: Node, metadata: {name: edge, labels: {kubernetes.io/hostname: edge}}, status: {addresses: [{type: InternalIP, address: 192.0.2.1}]}}",
		service("default/kubernetes", "ports: [{name: https, port: 443}]"),
		"{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: k, labels: {kubernetes.io/service-name: kubernetes}}, "+
			"addressType: IPv4, ports: [{name: https, port: 6443}], endpoints: [{addresses: [198.51.100.1]}]}")
	byName, toAPI, fromNode := seen(v1alpha1.VerdictAllow, "shop/web", "203.0.113.7", 443), seen(v1alpha1.VerdictAllow, "shop/web", "198.51.100.1", 6443), seen(v1alpha1.VerdictAllow, "192.0.2.1", "shop/web", 8080)
	byName.Domain, toAPI.Service, fromNode.From.Node = "api.example", "default/kubernetes", "edge"
	recording := &Recording{Reports: []Observed{observed("shop", byName, toAPI, fromNode)}}
	suggestion := must.Get(Suggest(s, recording, SuggestOptions{Namespaces: []string{"shop"}, Latch: true, DNS: must.Get(ParseDNS("none"))}))
	text := string(must.Get(yaml.Marshal(suggestion.Policies[0])))
	for _, want := range []string{"kind: LatchNetworkPolicy", "- api.example", "name: kubernetes", "kubernetes.io/hostname: edge"} {
		if !strings.Contains(text, want) || strings.Contains(text, "ipBlock") {
			t.Fatalf("want %q and no address in:\n%s", want, text)
		}
	}
}

func TestAServicePeerOpensItsBackendsTargetPorts(t *testing.T) {
	s := stateOf(t, deployment("shop/web", "app: web"), deployment("data/db", "app: db"), deployment("data/other", "app: other"),
		service("data/db", "selector: {app: db}, ports: [{name: a, port: 80, targetPort: http}, {name: b, port: 81, targetPort: 9000}, {name: c, port: 82}]"),
		latchPolicy("shop/web", app("web")+", policyTypes: [Egress], egress: [{to: [{service: {namespace: data, name: db}}, {service: {name: absent}}], ports: [{port: 8000, endPort: 9000}]}]"))
	var got []string
	for r := range must.Get(NewMatrix(t.Context(), s, Options{})).Reaches() {
		if r.From == "shop/web" {
			got = append(got, r.To+" "+r.Ports.String())
		}
	}
	wantLines(t, got, "data/db 8080/TCP, 9000/TCP", "service:data/db 80-81/TCP")
	findings := must.Get(Lint(t.Context(), s, must.Get(ParseDNS("none")), Options{})).Findings
	if !slices.ContainsFunc(findings, func(f Finding) bool { return strings.Contains(f.Message, "no Service shop/absent") }) {
		t.Errorf("lint misses the absent Service: %v", findings)
	}
}

func TestSuggestWarnsThatAReportHasOneAddressOfADomain(t *testing.T) {
	s, byName := stateOf(t, deployment("shop/web", "app: web")), seen(v1alpha1.VerdictAllow, "shop/web", "203.0.113.7", 443)
	byName.Domain = "api.example"
	recording := &Recording{Reports: []Observed{observed("shop", byName, seen(v1alpha1.VerdictAllow, "shop/web", "203.0.113.8", 443))}}
	opts := SuggestOptions{Namespaces: []string{"shop"}, DNS: must.Get(ParseDNS("none"))}
	wantLines(t, must.Get(Suggest(s, recording, opts)).Warnings,
		"api.example is allowed only at 203.0.113.7: a report keeps just a domain's latest address; --kind LatchNetworkPolicy allows it by name")
	opts.Latch = true
	wantLines(t, must.Get(Suggest(s, recording, opts)).Warnings)
}

func TestAnAuditReplacesTheOtherNamespacesAllow(t *testing.T) {
	type entries = []v1alpha1.Connection
	allow, audit := seen(v1alpha1.VerdictAllow, "lab/debug", "shop/db", 80), seen(v1alpha1.VerdictAudit, "lab/debug", "shop/db", 80)
	lifted := allow
	lifted.LastSeen = metav1.NewTime(reportTime.Add(time.Minute))
	for _, tt := range []struct {
		sent, arrived entries
		want          []string
	}{
		{entries{allow}, entries{audit}, []string{"audit shop/db"}},
		{entries{audit}, entries{allow}, []string{"audit shop/db"}},
		{entries{lifted}, entries{audit, lifted}, []string{"allow shop/db", "audit shop/db"}},
		{entries{audit, lifted}, entries{audit, lifted}, []string{"audit shop/db", "allow shop/db"}},
	} {
		for i := range tt.sent {
			tt.sent[i].Service = "shop/db"
		}
		var got []string
		for _, c := range distinct([]Observed{observed("shop", tt.arrived...), observed("lab", tt.sent...)}) {
			got = append(got, fmt.Sprint(c.Verdict, " ", c.Service))
		}
		wantLines(t, got, tt.want...)
	}
}
