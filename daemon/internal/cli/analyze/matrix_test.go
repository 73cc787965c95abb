package analyze

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

func reachesFrom(t *testing.T, s *model.State, from string) []string {
	var lines []string
	for r := range must.Get(NewMatrix(t.Context(), s, Options{})).Reaches() {
		if r.From == from {
			lines = append(lines, fmt.Sprintf("%s: %s; partly %s", r.To, r.Ports, r.Partial))
		}
	}
	return lines
}

func TestExternalAddressesAreSplitWhereRulesDiffer(t *testing.T) {
	s := stateOf(t, deployment("shop/web", "app: web"),
		networkPolicy("shop/web", app("web")+`, egress: [
			{to: [{ipBlock: {cidr: 0.0.0.0/0}}], ports: [{port: 5300, protocol: UDP}]},
			{to: [{ipBlock: {cidr: 192.0.2.0/24, except: [192.0.2.128/25]}}]}]`),
		clusterPolicy("org", "Admin", `egress: [
			{action: Deny, to: [{networks: [192.0.2.0/24]}], protocols: [{tcp: {destinationPort: {number: 22}}}]},
			{action: Accept, to: [{domainNames: ["*.example.com"]}], protocols: [{tcp: {destinationPort: {number: 443}}}]}]`))
	wantLines(t, reachesFrom(t, s, "shop/web"),
		"0.0.0.0/0: 5300/UDP; partly none",
		"192.0.2.0/24: all but 22/TCP; partly none",
		"192.0.2.128/25: 5300/UDP; partly none",
		"*.example.com: 443/TCP, 5300/UDP; partly none")
}

func TestAWorkloadIsEvaluatedReplicaByReplica(t *testing.T) {
	s := stateOf(t, replica("db/db-0", "StatefulSet/db", "app: db, role: primary", "10.0.0.1"), replica("db/db-1", "StatefulSet/db", "app: db", "10.0.0.2"),
		replica("db/db", "", "app: client", "10.0.0.3"),
		networkPolicy("db/all", "podSelector: {}, policyTypes: [Ingress, Egress], egress: [{to: [{podSelector: {}}]}], ingress: [{ports: [{port: http}]}]"),
		networkPolicy("db/primary", "podSelector: {matchLabels: {role: primary}}, ingress: [{ports: [{port: 5432}]}]"))
	wantLines(t, reachesFrom(t, s, "db/db"), "db/StatefulSet/db: 5432/TCP, 8080/TCP; partly 5432/TCP")
}

func TestPortsInWords(t *testing.T) {
	web := portRange(model.TCP, 80, 90)
	for want, ports := range map[string]Ports{
		"none":                       nil,
		"all":                        web.union(web.complement()),
		"all but 80-90/TCP":          web.complement(),
		"80-84/TCP, 86-90/TCP":       web.minus(portRange(model.TCP, 85, 85)),
		"65535/TCP, any/UDP, 1/SCTP": portRange(model.TCP, 65535, 65535).union(portRange(model.UDP, 0, 65535)).union(portRange(model.SCTP, 1, 1)),
		"any/SCTP, other":            portRange(model.TCP, 1, 65535).union(portRange(model.UDP, 1, 65535)).complement(),
	} {
		if got := ports.String(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

// largeCluster is a cluster of namespaces with ten workloads each, most of them locked down.
func largeCluster(namespaces int) []string {
	teams := strings.Fields("shop billing search media auth mail ledger maps chat ads catalog reviews risk support pricing shipping stock data billing-v2 legacy")
	roles := strings.Fields("gateway web api worker cache db queue indexer cron admin")
	calls := map[string][]string{"gateway": {"web", "api"}, "web": {"api", "cache"}, "api": {"db", "cache", "queue"}, "worker": {"queue", "db"}, "indexer": {"db"}, "cron": {"api"}, "admin": {"api"}}
	ports := map[string]int{"web": 8080, "api": 8443, "cache": 6379, "db": 5432, "queue": 5672}
	dns := "{to: [{" + inNamespace("kube-system") + ", podSelector: {matchLabels: {k8s-app: kube-dns}}}], ports: [{port: 53, protocol: UDP}, {port: 53}]}"
	documents := []string{
		deployment("kube-system/coredns", "k8s-app: kube-dns"),
		networkPolicy("kube-system/coredns", "podSelector: {}, policyTypes: [Ingress], ingress: [{from: [{namespaceSelector: {}}], ports: [{port: 53, protocol: UDP}, {port: 53}]}]"),
		clusterPolicy("admin", "Admin", "egress: [{name: no-lab, action: Deny, to: [{networks: [192.0.2.0/24]}]}]"),
	}
	for n := range namespaces {
		ns, partner := teams[n%len(teams)]+strings.Repeat("x", n/len(teams)), teams[(n*7+1)%min(namespaces, len(teams))]
		for _, role := range roles {
			documents = append(documents, deployment(ns+"/"+role, "app: "+role))
			ingress, egress := []string{}, []string{dns}
			for _, other := range roles {
				if slices.Contains(calls[other], role) {
					ingress = append(ingress, fmt.Sprintf("{from: [{%s}], ports: [{port: %d}]}", app(other), ports[role]))
				}
			}
			for _, callee := range calls[role] {
				egress = append(egress, fmt.Sprintf("{to: [{%s}], ports: [{port: %d}]}", app(callee), ports[callee]))
			}
			switch role {
			case "gateway":
				ingress = append(ingress, "{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [192.0.2.0/24]}}], ports: [{port: 443}]}")
			case "api":
				ingress = append(ingress, "{from: [{namespaceSelector: {}, "+app("worker")+"}], ports: [{port: 8443}]}")
			case "worker":
				egress = append(egress, "{to: [{"+inNamespace(partner)+", "+app("api")+"}], ports: [{port: 8443}]}")
			}
			if n != namespaces-1 || n == 0 || role < "d" {
				documents = append(documents, networkPolicy(ns+"/"+role,
					fmt.Sprintf("%s, policyTypes: [Ingress, Egress], ingress: [%s], egress: [%s]", app(role), strings.Join(ingress, ","), strings.Join(egress, ","))))
			}
		}
	}
	return documents
}

func BenchmarkMatrix(b *testing.B) {
	for _, namespaces := range []int{20, 100} {
		b.Run(fmt.Sprint(namespaces*10, "workloads"), func(b *testing.B) {
			s := stateOf(b, largeCluster(namespaces)...)
			for b.Loop() {
				must.Get(NewMatrix(b.Context(), s, Options{})).Table()
			}
		})
	}
}
