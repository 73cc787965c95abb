package cli

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

const servicesFile = "testdata/services.yaml"

// followed has FROM TO PORT, the exit code, and what the output has or, after a "!", lacks.
var followed = map[string]struct {
	ask  string
	code int
	want []string
}{
	"a rule for a cluster IP allows nothing": {"shop/web 10.96.0.1 443", 1, []string{
		"10.96.0.1 (service:default/kubernetes) 443/TCP\n", "deny to backend node:b (192.0.2.2) 6443/TCP", "!does not hold"}},
	"a working Service":          {"shop/web service:shop/stable 80", 0, []string{"allow to backend shop/api-1 (10.244.1.20) 9000/TCP", "!note:"}},
	"by its cluster IP":          {"shop/web 10.96.0.21 80", 0, []string{"(service:shop/stable)"}},
	"by its name":                {"shop/web stable.shop.svc.cluster.local. 80", 0, []string{"(service:shop/stable)"}},
	"by a short name":            {"shop/web Stable.Shop 80", 0, []string{"(service:shop/stable)"}},
	"in another cluster domain":  {"shop/web stable.shop.svc.corp.example 80", 0, []string{"(service:shop/stable)"}},
	"by an alias":                {"shop/web old.shop.svc 80", 0, []string{"(service:shop/stable)", "is an alias"}},
	"a name that it cannot ask":  {"shop/batch stable.shop 80", 1, []string{"policy denies the lookup", "allow to backend"}},
	"only some backends":         {"shop/web service:shop/api www", 1, []string{"it depends on the backend; only some paths are allowed (1 of 2)", "9000/TCP", "9001/TCP"}},
	"no backends":                {"shop/web service:shop/empty 80", 1, []string{"has no backends: no known pod matches app=gone"}},
	"a cluster IP's other port":  {"shop/web 10.96.0.21 9000", 1, []string{"port 9000/TCP is not among those of Service shop/stable (80/TCP)"}},
	"topology hints":             {"shop/web service:shop/zonal 80", 0, []string{"api-1", "!api-2"}},
	"terminating backends":       {"shop/web service:shop/draining 80", 0, []string{"api-1", "!api-2"}},
	"an internal policy":         {"shop/api-2 service:shop/local 80", 1, []string{"no backend on node b"}},
	"a Service as sender":        {"service:shop/stable shop/web 80", 0, []string{"allow shop/api-1"}},
	"a backend to its Service":   {"shop/api-1 service:shop/stable 80", 0, []string{"!arriving"}},
	"a headless Service":         {"shop/web db.data.svc 5432", 1, []string{"depends on the backend", "allow to backend data/db-0 5432"}},
	"which translates no port":   {"shop/web db-0.db.data.svc.cluster.local 80", 1, []string{"nothing translates port 80 to the target port, 5432"}},
	"one pod's name":             {"shop/web db-0.db.data sql", 0, []string{"!db-1"}},
	"a name in its namespace":    {"data/cache db-1.db 5432", 1, []string{"(service:data/db)", "deny to backend data/db-1", "!db-0"}},
	"and not in another":         {"shop/web db-1.db 8443", 0, []string{"taken to have a public address"}},
	"nor for an absent pod":      {"data/cache db-7.db 5432", 0, []string{"Service data/db has no pod db-7"}},
	"a Service from outside":     {"203.0.113.9 service:shop/local 80", 0, []string{"a load balancer that proxies", "!arriving"}},
	"that is not exposed":        {"203.0.113.9 service:shop/zonal 80", 1, []string{"no NodePort or external address of Service shop/zonal is known"}},
	"a NodePort by the backend":  {"203.0.113.9 node:a 30081", 0, []string{"(service:shop/stable)", "!arriving"}},
	"a NodePort elsewhere":       {"203.0.113.9 192.0.2.2 30081", 1, []string{"arriving from node:b (10.244.2.0)"}},
	"the sender's own NodePort":  {"shop/web node:a 30081", 0, []string{"egress from shop/web: allow, by NetworkPolicy shop/web egress[1]"}},
	"another node's NodePort":    {"shop/web node:b 30081", 1, []string{"to node:b (192.0.2.2) 30081/TCP: allow, by NetworkPolicy shop/web egress[2]", "arriving from node:b"}},
	"an overlay's masquerade":    {"shop/api-2 node:a 30081", 1, []string{"arriving from node:b (192.0.2.2)", "masquerade is turned off; if so, the verdict for shop/api-1 is allow"}},
	"an external policy":         {"203.0.113.9 node:b 30082", 1, []string{"no backend on node b"}},
	"a load balancer":            {"203.0.113.9 198.51.100.81 80", 1, []string{"depends on which node it reaches", "through node a"}},
	"a Local load balancer":      {"203.0.113.9 198.51.100.82 80", 0, []string{"a load balancer that proxies"}},
	"a template's NodePort":      {"203.0.113.9 node:a 30379", 1, []string{"depends on where the backend runs"}},
	"a hostPort":                 {"203.0.113.9 node:a 8080", 0, []string{"is a hostPort of shop/api-1", "shop/api ingress[0]"}},
	"a neighbour's hostPort":     {"shop/batch 192.0.2.1 8080", 0, []string{"shop/batch egress[0]"}},
	"a denial behind a hostPort": {"kube-system/dns node:a 8080", 1, []string{"deny, by ClusterNetworkPolicy no-system", "!arriving"}},
	"a node's tunnel":            {"node:b shop/api-1 9200", 0, []string{"arriving from node:b (10.244.2.0)"}},
	"and not its own address":    {"192.0.2.2 shop/api-1 9100", 1, []string{"10.244.2.0 is outside 192.0.2.0/24"}},
	"a tunnel that is not known": {"node:plain shop/api-1 9100", 0, []string{"through a tunnel at 10.244.3.0"}},
	"a node to a Service":        {"node:a service:shop/stable 80", 0, []string{"its own node"}},
	"a domain name":              {"shop/web pay.example.com 443", 0, []string{"-> pay.example.com 443/TCP\n", "ClusterNetworkPolicy pay egress[0]", "!1.0.0.0"}},
	"an external name":           {"shop/web service:shop/pay 443", 0, []string{"ClusterNetworkPolicy pay"}},
	"another domain name":        {"shop/web other.example.com 443", 1, []string{"!depends"}},
	"all public addresses":       {"shop/web other.example.com 8443", 0, []string{"taken to have a public address"}},
	"some public addresses":      {"shop/web other.example.com 22", 1, []string{"depends on the name's address", "allow to an address such as 203.0.113.0"}},
	"an unknown address":         {"shop/web 10.96.0.99 443", 1, []string{"if it is a Service's address or NodePort, this answer does not hold"}},
	"an unknown short name":      {"shop/web absent.shop 8443", 0, []string{"no Service shop/absent is known"}},
	"a StatefulSet's pod":        {"shop/web data/db-0 5432", 0, nil},
	"a whole StatefulSet":        {"shop/web data/db 5432", 1, []string{"depends on which pod receives"}},
	"replicas that differ":       {"shop/web shop/api http", 1, []string{"depends on which pod receives"}},
	"one replica to another":     {"data/cache data/cache 6379", 1, []string{"one replica of data/cache to another"}},
	"hostNetwork without a node": {"ops/agent data/db-0 5432", 1, []string{"on the host's network", "the two are on one node; if so, the verdict for data/db-0 is allow"}},

	"an absent Service":       {"shop/web service:shop/absent 80", 2, []string{`service "shop/absent" not found`}},
	"an absent cluster name":  {"shop/web absent.shop.svc.cluster.local 80", 2, []string{`service "shop/absent" not found`}},
	"an absent pod's name":    {"shop/web db-7.db.data.svc 5432", 2, []string{`ready pod "db-7"`}},
	"a target port":           {"shop/web service:shop/api 9000", 2, []string{"not among those of Service shop/api (80/TCP www)"}},
	"a Service without kind":  {"shop/web shop/stable 80", 2, []string{"the Service of that name is service:shop/stable"}},
	"a mistyped address":      {"shop/web 10.96.0.256 80", 2, []string{"is not NAMESPACE/POD"}},
	"an alias for itself":     {"shop/web service:shop/loop 80", 2, []string{"an alias for itself"}},
	"a domain name as sender": {"pay.example.com shop/web 80", 2, []string{"a destination's DNS name"}},
}

func requestOf(ask string) *adminv1.ExplainRequest {
	words := strings.Fields(ask)
	return &adminv1.ExplainRequest{From: words[0], To: words[1], Port: words[2]}
}

func TestExplainFollowsAConnectionToItsPackets(t *testing.T) {
	for name, tt := range followed {
		req := requestOf(tt.ask)
		out, errOut, code := runLine(t, "", fmt.Sprintf("latchctl explain -f %s --from %s --to %s --port %s", servicesFile, req.From, req.To, req.Port))
		good := code == tt.code && strings.HasPrefix(out+errOut, []string{"allow ", "deny ", "error: "}[tt.code])
		for _, want := range tt.want {
			text, absent := strings.CutPrefix(want, "!")
			good = good && strings.Contains(out+errOut, text) != absent
		}
		if !good {
			t.Errorf("%s: exit %d, want %d and %q\n%s%s", name, code, tt.code, tt.want, out, errOut)
		}
	}
}

func TestExplainAllowsForWhatManifestsLeaveOut(t *testing.T) {
	const (
		workloads = `- {apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {template: {metadata: {labels: {app: web}}}}}
- {apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {template: {metadata: {labels: {app: db}}}}}
- {apiVersion: v1, kind: Service, metadata: {name: front}, spec: {type: LoadBalancer, externalTrafficPolicy: Local, selector: {app: web}, ports: [port: 80]}}
- {apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: in}, spec: {podSelector: {}, ingress: [from: [podSelector: {}, ipBlock: {cidr: 192.0.2.0/24}]]}}
`
		egress     = "- {apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: out}, spec: {podSelector: {}, policyTypes: [Egress], egress: [%s]}}\n"
		dnsService = "- {apiVersion: v1, kind: Service, metadata: {name: kube-dns, namespace: kube-system}, spec: {selector: {k8s-app: kube-dns}, ports: [{port: 53, protocol: UDP}]}}\n"
		systemPod  = "- {apiVersion: v1, kind: Pod, metadata: {name: dns, namespace: kube-system, labels: {k8s-app: %s}}}\n"
		elsewhere  = "- {apiVersion: v1, kind: Service, metadata: {name: kubernetes}, spec: {clusterIP: 10.43.0.1, ports: [port: 443]}}\n"
		toPods     = "{to: [podSelector: {}]}, "
		toDNS      = "{to: [{namespaceSelector: {}, podSelector: {matchLabels: {k8s-app: kube-dns}}}], ports: [{port: dns, protocol: UDP}]}"
		toAPIAddr  = "{to: [ipBlock: {cidr: 10.96.0.1/32}]}"
		toDNSAddr  = "{to: [ipBlock: {cidr: 10.96.0.10/32}]}"
	)
	dns, cache := dnsService+fmt.Sprintf(systemPod, "kube-dns"), fmt.Sprintf(systemPod, "node-local-dns")
	for name, tt := range map[string]struct {
		rules, more, ask string
		code             int
		want             string
	}{
		"the API server's usual address": {toAPIAddr, "", "web 10.96.0.1 443", 2, "kubectl get service,endpointslice -n default"},
		"the API server's name":          {toAPIAddr, "", "web kubernetes.default.svc 443", 2, "kubectl get service,endpointslice -n default"},
		"any backend is allowed":         {"{}", "", "web 10.96.0.1 443", 0, "allow"},
		"no backend is allowed":          {"", "", "web 10.96.0.1 443", 1, "deny"},
		"the API server is elsewhere":    {toAPIAddr, elsewhere, "web 10.96.0.1 443", 0, "allow"},
		"the resolver's usual address":   {toDNSAddr, "", "web 10.96.0.10 53/udp", 2, `"kube-system/kube-dns" not found`},
		"its Service has no address":     {toDNSAddr, dns, "web 10.96.0.10 53/udp", 1, "deny to backend kube-system/dns"},
		"a cache has that address":       {toDNSAddr, cache, "web 10.96.0.10 53/udp", 0, "allow"},
		"no rule for lookups":            {toPods, "", "web front.default.svc 80", 1, "policy denies the lookup"},
		"a resolver without pods":        {toPods, dnsService, "web front.default.svc 80", 1, "policy denies the lookup"},
		"lookups at the cluster IP":      {toPods + toDNSAddr, "", "web front.default.svc 80", 1, "policy denies the lookup"},
		"lookups at a cache":             {toPods + toDNSAddr, cache, "web front.default.svc 80", 0, "was not checked"},
		"lookups at the usual pods":      {toPods + toDNS, "", "web front.default.svc 80", 0, "allow"},
		"lookups in a network":           {toPods + "{to: [ipBlock: {cidr: 10.0.0.0/8}]}", "", "web front.default.svc 80", 0, "was not checked"},
		"a load balancer yet to be made": {"", "", "192.0.2.5 service:default/front 80", 0, "a load balancer that proxies"},
		"a pod's name without a Service": {"{}", "", "web db-0.db 5432", 0, "no headless Service default/db is known"},
	} {
		req := requestOf(tt.ask)
		out, errOut, code := runLine(t, workloads+fmt.Sprintf(egress, tt.rules)+tt.more, fmt.Sprintf("latchctl explain -f - --from %s --to %s --port %s", req.From, req.To, req.Port))
		if code != tt.code || !strings.Contains(out+errOut, tt.want) {
			t.Errorf("%s: exit %d, want %d and %q\n%s%s", name, code, tt.code, tt.want, out, errOut)
		}
	}
}

// The plugin sends a daemon only some Services, over the API.
func TestTheServicesThatADaemonIsSentGiveTheSameAnswer(t *testing.T) {
	whole := must.Get((&modelSource{app: &app{}, files: []string{servicesFile}}).load(t.Context()))
	whole.AllServices = true
	all := slices.Collect(whole.Services())
	for name, tt := range followed {
		req, daemon := requestOf(tt.ask), whole.Clone()
		for _, svc := range all {
			daemon.Apply(model.Update{Services: map[model.Key]*model.Service{svc.Key: nil}})
		}
		if explain.NeedsServices(req) {
			must.NoError(t, wire.SetServices(daemon, wire.Services(slices.Values(explain.ServicesFor(req, all)))))
		}
		want, wantErr := explain.Parse(whole, req)
		got, err := explain.Parse(daemon, req)
		if (err == nil) != (wantErr == nil) || err == nil && !proto.Equal(got.Answer(), want.Answer()) {
			t.Errorf("%s: the answers differ (errors: %v, %v)", name, err, wantErr)
		}
	}
}

func TestLargeWorkloadsAreExplainedBriefly(t *testing.T) {
	var pods strings.Builder
	for i := range 600 {
		fmt.Fprintf(&pods, "- {apiVersion: v1, kind: Pod, spec: {nodeName: n%d}, status: {podIP: 10.1.%d.%d}, metadata: {name: p%[1]d, namespace: shop, labels: {track: stable},", i, i/200, i%200)
		pods.WriteString(" ownerReferences: [{kind: Job, name: many, controller: true}]}}\n")
	}
	out, errOut, code := runLine(t, pods.String(), "latchctl explain -f - -f "+servicesFile+" --from shop/many --to service:shop/stable --port 80")
	if code != 0 || strings.Count(out, "\n") > 20 || !strings.Contains(out, "595 more such paths") {
		t.Errorf("exit %d\n%s%s", code, out, errOut)
	}
}
