package analyze

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/internal/must"
)

func TestLint(t *testing.T) {
	workloads := []string{deployment("shop/web", "app: web"), deployment("shop/db", "app: db"), deployment("ops/probe", "app: probe")}
	const udp, tcp = "{port: 53, protocol: UDP}", "{port: 53}"
	toDNS := func(ports string) string {
		return "{to: [{" + inNamespace("kube-system") + "}], ports: [" + ports + "]}"
	}
	webEgress := func(rules ...string) string {
		return networkPolicy("shop/web", app("web")+", policyTypes: [Egress], egress: ["+strings.Join(rules, ",")+"]")
	}
	dbIngress := func(rules ...string) string {
		return networkPolicy("shop/db", app("db")+", ingress: ["+strings.Join(rules, ",")+"]")
	}
	dns, fromWeb, toDB := toDNS(udp+","+tcp), "{from: [{"+app("web")+"}], ports: [{port: 5432}]}", "{to: [{"+app("db")+"}], ports: [{port: 5432}]}"

	tests := []struct {
		name, dns string
		noPods    bool
		documents []string
		want      []string
	}{
		{name: "sound policies", documents: []string{webEgress(dns, toDB), dbIngress(fromWeb)}},
		{name: "ingress alone never blocks DNS", documents: []string{networkPolicy("shop/deny", "podSelector: {}")}},
		{name: "DNS forgotten under audit", documents: []string{auditedNamespace("shop"), webEgress(toDB)},
			want: []string{"dns-blocked web egress: shop/web cannot reach DNS (kube-system/k8s-app=kube-dns) on 53/TCP, 53/UDP"}},
		{name: "DNS without its protocol", documents: []string{webEgress(toDNS(tcp))}, want: []string{"dns-blocked web egress: shop/web cannot reach DNS (kube-system/k8s-app=kube-dns) on 53/UDP"}},
		{name: "DNS by the Service's address", want: []string{"dns-blocked web egress"}, documents: []string{
			replica("kube-system/dns", "", "k8s-app: kube-dns", "10.0.0.9"), webEgress("{to: [{ipBlock: {cidr: 10.96.0.10/32}}]}")}},
		{name: "DNS by the pods' network", documents: []string{
			replica("kube-system/dns", "", "k8s-app: kube-dns", "10.0.0.9"), webEgress("{to: [{ipBlock: {cidr: 10.0.0.0/16}}]}")}},
		{name: "a cache on the node", dns: "169.254.20.10", documents: []string{webEgress("{to: [{namespaceSelector: {}}]}")}, want: []string{"dns-blocked web egress"}},
		{name: "DNS that admits nobody", documents: []string{networkPolicy("kube-system/deny", "podSelector: {}")}, want: []string{"dns-blocked deny ingress: ops/probe, shop/db, shop/web cannot"}},
		{name: "DNS denied by the baseline", documents: []string{clusterPolicy("floor", "Baseline", "egress: [{action: Deny, to: [{namespaces: {}}]}]")},
			want: []string{"dns-blocked floor egress[0]"}},
		{name: "a policy without its pods", noPods: true, documents: []string{webEgress(toDB)}, want: []string{"dns-blocked web egress: shop/(app=web) cannot"}},

		{name: "misspelled selectors", documents: []string{networkPolicy("shop/a", app("wbe")), dbIngress("{from: [{" + app("web") + "}, {" + app("probe") + "}]}")},
			want: []string{"selects-nothing a podSelector: there are no pods with app=wbe in shop", "selects-nothing db ingress[0].from[1]"}},
		{name: "a selector for the host's network", want: []string{"selects-nothing a podSelector: the only pods with app=agent in shop are on the host's network"}, documents: []string{
			strings.Replace(deployment("shop/agent", "app: agent"), "containers:", "hostNetwork: true, containers:", 1), networkPolicy("shop/a", app("agent"))}},

		{name: "port names", documents: []string{dbIngress("{ports: [{port: http}, {port: sql}, {port: http, protocol: UDP}]}")},
			want: []string{"undeclared-port db ingress[0]: no destination pod declares the port sql/TCP; they declare http/TCP", "undeclared-port db ingress[0]: no destination pod declares the port http/UDP"}},
		{name: "a port name for outside addresses", documents: []string{webEgress(dns, "{to: [{ipBlock: {cidr: 192.0.2.0/24}}], ports: [{port: http}]}")},
			want: []string{"undeclared-port web egress[1]"}},

		{name: "ingress without egress", documents: []string{webEgress(dns), dbIngress(fromWeb)},
			want: []string{"one-sided db ingress[0]: it allows shop/web -> shop/db, but the other side denies 5432/TCP: isolated for egress by NetworkPolicy shop/web"}},
		{name: "egress without ingress", documents: []string{webEgress(dns, toDB), dbIngress()}, want: []string{"one-sided web egress[1]"}},
		{name: "a loose rule that is of some use", documents: []string{webEgress(dns, "{to: [{podSelector: {}}]}"), dbIngress()}},
		{name: "a loose rule that is of no use", documents: []string{webEgress(dns, "{to: [{"+inNamespace("ops")+"}]}"), networkPolicy("ops/deny", "podSelector: {}")},
			want: []string{"one-sided web egress[1]"}},

		{name: "a rule within a wider one", documents: []string{dbIngress(fromWeb, "{from: [{podSelector: {}}], ports: [{port: 5000, endPort: 6000}]}")},
			want: []string{"shadowed db ingress[0]: it has no effect: all that it matches is allowed by NetworkPolicy shop/db ingress[1]"}},
		{name: "a rule twice", documents: []string{dbIngress(fromWeb, fromWeb)}, want: []string{"shadowed db ingress[1]"}},
		{name: "selectors that agree only today", documents: []string{dbIngress(fromWeb, "{from: [{podSelector: {matchExpressions: [{key: app, operator: In, values: [db, web]}]}}], ports: [{port: 1}]}")}},
		{name: "a rule that the admin overrules", dns: "none", documents: []string{dbIngress(fromWeb), clusterPolicy("org", "Admin", "ingress: [{action: Deny, from: [{namespaces: {}}]}]")},
			want: []string{"shadowed db ingress[0]: it has no effect: all that it matches is denied by ClusterNetworkPolicy org ingress[0] (Admin tier)"}},
		{name: "a rule that the admin passes to", dns: "none", documents: []string{dbIngress(fromWeb), clusterPolicy("org", "Admin",
			"ingress: [{action: Pass, from: [{namespaces: {matchLabels: {kubernetes.io/metadata.name: shop}}}]}, {action: Deny, from: [{namespaces: {}}]}]")}},

		{name: "an extra dash", documents: []string{dbIngress("{from: [{" + inNamespace("ops") + "}, {" + app("probe") + "}]}")},
			want: []string{"split-peer db ingress[0].from[1]: these are two peers, all pods in ops and pods with app=probe in shop; for pods with app=probe in ops,", "selects-nothing db"}},
		{name: "two peers on purpose", documents: []string{dbIngress("{from: [{" + inNamespace("ops") + "}, {" + app("web") + "}]}")}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			if !tt.noPods {
				tt.documents = slices.Concat(tt.documents, workloads)
			}
			var got []string
			for _, f := range must.Get(Lint(t.Context(), stateOf(t, tt.documents...), must.Get(ParseDNS(cmp.Or(tt.dns, DefaultDNS))), Options{})).Findings {
				got = append(got, fmt.Sprintf("%s %s %s: %s", f.Check, f.Policy, f.Path, f.Message))
			}
			if !slices.EqualFunc(got, tt.want, strings.HasPrefix) {
				wantLines(t, got, tt.want...)
			}
		})
	}
}
