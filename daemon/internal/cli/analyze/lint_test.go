package analyze

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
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
	dbService := service("shop/db", "selector: {app: db}, clusterIP: 10.43.0.7, ports: [{port: 80, targetPort: 8080}]")
	twoPorts := service("shop/db", "selector: {app: db}, ports: [{name: a, port: 80, targetPort: 8080}, {name: b, port: 9090}]")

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
		{name: "DNS by the Service's address", want: []string{"dns-blocked web egress", "service-address web egress[0].to[0]: policy sees no cluster IP, and 10.96.0.10 is usually"}, documents: []string{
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

		{name: "the Service's port on ingress", documents: []string{dbService, dbIngress("{ports: [{port: 80}]}")},
			want: []string{"service-port db ingress[0]: 80/TCP is the port of service:shop/db, but policy sees the target port: write 8080/TCP"}},
		{name: "the Service's port on egress", documents: []string{dbService, webEgress(dns, "{to: [{"+app("db")+"}], ports: [{port: 80}]}")},
			want: []string{"service-port web egress[1]: 80/TCP is the port of service:shop/db"}},
		{name: "the target port", documents: []string{dbService, dbIngress("{ports: [{port: 8080}]}")}},
		{name: "both ports", documents: []string{dbService, dbIngress("{ports: [{port: 80}, {port: http}]}")}},
		{name: "a port that is also listened on", documents: []string{
			strings.Replace(deployment("shop/db2", "app: db"), "ports: [", "ports: [{containerPort: 80}, ", 1), dbService, dbIngress("{ports: [{port: 80}]}")}},
		{name: "the same port outside", documents: []string{dbService, webEgress(dns, "{ports: [{port: 80}]}")}},
		{name: "a target port that has moved", documents: []string{dbService, dbIngress("{ports: [{port: 9000}]}")},
			want: []string{"service-port db ingress[0]: no pod here declares 9000/TCP, and no rule admits 8080/TCP, which service:shop/db targets"}},
		{name: "the same port in other namespaces", documents: []string{dbService, webEgress(dns, "{to: [{namespaceSelector: {}}], ports: [{port: 80}]}")}},
		{name: "the same port in an absent namespace", documents: []string{dbService, webEgress(dns, "{to: [{"+app("db")+"}, {"+inNamespace("edge")+"}], ports: [{port: 80}]}")}},
		{name: "one of two target ports has moved", documents: []string{twoPorts, dbIngress("{ports: [{port: 9000}]}", "{ports: [{port: 9090}]}")},
			want: []string{"service-port db ingress[0]: no pod here declares 9000/TCP, and no rule admits 8080/TCP, which"}},
		{name: "a sidecar's port, and closed metrics", documents: []string{twoPorts, dbIngress("{ports: [{port: 15090}]}", "{ports: [{port: 8080}]}")}},
		{name: "a Service that is closed on purpose", documents: []string{dbService, dbIngress()}},

		{name: "a cluster IP", documents: []string{dbService, webEgress(dns, "{to: [{ipBlock: {cidr: 10.43.0.7/32}}]}")},
			want: []string{"service-address web egress[1].to[0]: 10.43.0.7 is the cluster IP of service:shop/db"}},
		{name: "the range of Services", documents: []string{dbService, webEgress(dns, "{to: [{ipBlock: {cidr: 10.43.0.0/16}}]}")}, want: []string{"service-address web egress[1].to[0]"}},
		{name: "a usual range of Services", documents: []string{webEgress(dns, "{to: [{ipBlock: {cidr: 10.96.0.0/16}}]}")}, want: []string{"service-address web egress[1].to[0]"}},
		{name: "a network that may be anything", documents: []string{webEgress(dns, "{to: [{ipBlock: {cidr: 10.96.0.0/24}}]}")}},
		{name: "a private network", documents: []string{dbService, webEgress(dns, "{to: [{ipBlock: {cidr: 10.0.0.0/8}}]}")}},
		{name: "a cache at the DNS Service's address", dns: "10.96.0.10", documents: []string{webEgress("{to: [{ipBlock: {cidr: 10.96.0.10/32}}]}")}},
		{name: "a Service's DNS name", documents: []string{dbService, clusterPolicy("org", "Admin", "egress: [{action: Accept, to: [{domainNames: [db.shop.svc.cluster.local]}]}]")},
			want: []string{"service-address org egress[0].to[0]: db.shop.svc.cluster.local is the name of service:shop/db, but policy sees the backend; name pods with app=db in shop, which listen on 8080/TCP"}},

		{name: "some backends", documents: []string{dbService, deployment("shop/canary", "app: db, track: canary"),
			networkPolicy("shop/canary", "podSelector: {matchLabels: {track: canary}}, ingress: [{from: [{"+app("db")+"}, {"+app("web")+"}]}]")},
			want: []string{"service-partial canary ingress: ops/probe can reach only some backends of service:shop/db on 80/TCP: canary is denied on 8080/TCP, isolated"}},
		{name: "all backends", documents: []string{dbService, deployment("shop/canary", "app: db, track: canary"), dbIngress("{from: [{" + app("web") + "}]}")}},

		{name: "everything beside a tight rule", documents: []string{dbIngress(fromWeb, "{}")},
			want: []string{"allows-all db ingress[1]: it allows every port from anywhere, which lifts NetworkPolicy shop/db ingress[0]"}},
		{name: "every address in", documents: []string{dbIngress(fromWeb, "{from: [{ipBlock: {cidr: 0.0.0.0/0}}]}")},
			want: []string{"allows-all db ingress[1]: it allows every port from 0.0.0.0/0, which lifts NetworkPolicy shop/db ingress[0]"}},
		{name: "every address out", documents: []string{webEgress(dns, toDB, "{to: [{ipBlock: {cidr: 0.0.0.0/0}}]}")}, want: []string{"allows-all web egress[2]"}},
		{name: "every public address", documents: []string{webEgress(dns, toDB, "{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8]}}]}")}},
		{name: "everything for the namespace", documents: []string{dbIngress(fromWeb), networkPolicy("shop/deny", "podSelector: {}"), networkPolicy("shop/debug", "podSelector: {}, ingress: [{}]")},
			want: []string{"allows-all debug ingress[0]: it allows every port from anywhere, which lifts NetworkPolicy shop/db ingress[0], the isolation by NetworkPolicy shop/deny"}},
		{name: "everything by another label", want: []string{"allows-all debug ingress[0]"}, documents: []string{
			dbIngress(fromWeb), networkPolicy("shop/debug", "podSelector: {matchExpressions: [{key: debug, operator: DoesNotExist}]}, ingress: [{from: [{namespaceSelector: {}}]}]")}},
		{name: "everything by the admin", documents: []string{dbIngress(fromWeb), clusterPolicy("org", "Admin", "ingress: [{action: Accept, from: [{namespaces: {}}]}]")},
			want: []string{"allows-all org ingress[0]"}},
		{name: "everything as an exception", documents: []string{networkPolicy("shop/deny", "podSelector: {}, ingress: [{from: [{podSelector: {}}]}]"), dbIngress("{}"), webEgress("{}")}},

		{name: "a namespace that is not in the files", documents: []string{dbIngress("{from: [{" + inNamespace("ingress-nginx") + "}]}")}},
		{name: "a misspelled namespace", documents: []string{dbIngress("{from: [{" + inNamespace("opz") + "}]}")}, want: []string{"selects-nothing db ingress[0].from[0]"}},
		{name: "a namespace that is not in the cluster", want: []string{"selects-nothing db ingress[0].from[0]"}, documents: []string{
			replica("ops/job", "", "app: job", "10.0.0.1"), dbIngress("{from: [{" + inNamespace("ingress-nginx") + "}]}")}},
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

func lintOf(t *testing.T, s *model.State) (findings, notes []string) {
	report := must.Get(Lint(t.Context(), s, DNS{}, Options{}))
	for _, f := range report.Findings {
		findings = append(findings, fmt.Sprintf("%s %s: %s", f.Check, f.Policy, f.Message))
	}
	return findings, report.Notes
}

func TestTheRuleThatReplacesAClusterIPWorks(t *testing.T) {
	const apiServer = `{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{name: https, port: 6443}],
		metadata: {namespace: default, name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}}, endpoints: [{addresses: [192.0.2.1]}]}`
	cluster := func(rule string) *model.State {
		return stateOf(t, theNode, apiServer, deployment("shop/web", "app: web"), deployment("data/db", "app: db, v: '1'"),
			service("default/kubernetes", "clusterIP: 10.96.0.1, ports: [{name: https, port: 443, targetPort: 6443}]"),
			service("data/db", "clusterIP: 10.96.0.7, selector: {app: db, v: '1'}, ports: [{name: a, port: 443, targetPort: http}, {name: b, port: 9}]"),
			networkPolicy("shop/web", app("web")+", egress: ["+rule+"]"))
	}
	for addr, want := range map[string]string{"10.96.0.1": "service:default/kubernetes", "10.96.0.7": "service:data/db"} {
		toService := func(s *model.State) []string {
			return slices.DeleteFunc(reachesFrom(t, s, "shop/web"), func(line string) bool { return !strings.HasPrefix(line, "service:") })
		}
		mistaken := cluster("{to: [{ipBlock: {cidr: " + addr + "/32}}], ports: [{port: 443}]}")
		findings, _ := lintOf(t, mistaken)
		if len(findings) != 1 {
			t.Fatalf("%s: %q", addr, findings)
		}
		wantLines(t, toService(mistaken))
		_, rule, _ := strings.Cut(findings[0], "; write ")
		findings, _ = lintOf(t, cluster(rule))
		wantLines(t, findings)
		wantLines(t, toService(cluster(rule)), want+": 443/TCP; partly none")
	}
}

func TestPodsThatAnOperatorWillCreateAreNoFindings(t *testing.T) {
	from := func(name, selector string) string {
		return networkPolicy("ops/"+name, app("exporter")+", ingress: [{from: [{podSelector: {matchLabels: {"+selector+"}}}]}]")
	}
	findings, notes := lintOf(t, stateOf(t, deployment("ops/exporter", "app: exporter"),
		"{apiVersion: metrics.example.com/v1, kind: Scraper, metadata: {namespace: ops, name: main}, spec: {podMetadata: {labels: {role: scrape}}}}",
		"{apiVersion: sql.example.org/v1, kind: Cluster, metadata: {namespace: ops, name: orders}, spec: {}}",
		"{apiVersion: metrics.example.com/v1, kind: Monitor, metadata: {namespace: ops, name: gone, labels: {app: gone}}, spec: {}}",
		service("ops/scraper", "selector: {role: scrape}, ports: [{port: 9090, targetPort: web}]"),
		networkPolicy("ops/scraper", "podSelector: {matchLabels: {role: scrape}}, egress: [{}], ingress: [{ports: [{port: web}]}]"),
		from("by-kind", "app: scraper"), from("by-name", "example.org/cluster: orders"), from("misspelled", "role: scrap"), from("stale", "app: gone")))
	wantLines(t, findings, "selects-nothing misspelled: there are no pods with role=scrap in ops", "selects-nothing stale: there are no pods with app=gone in ops")
	wantLines(t, notes, "these were not checked, since an operator creates them or their namespace is not in the files: "+
		"pods with app=scraper in ops, pods with example.org/cluster=orders in ops, pods with role=scrape in ops", "no backend is known for service:ops/scraper")
}
