package analyze

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

var forShop = SuggestOptions{Namespaces: []string{"shop"}}

func seenAt(clock string, f *adminv1.Flow) *adminv1.Flow {
	f.Time = timestamppb.New(must.Get(time.Parse(time.RFC3339, "2030-01-02T"+clock+"Z")))
	return f
}

// suggestedRules lists each rule as its policy, its ipBlocks and what its evidence names.
func suggestedRules(s *Suggestion) (lines []string) {
	for _, p := range s.Policies {
		for i, rule := range p.Spec.Ingress {
			lines = append(lines, ruleLine(p.Name+" <-", p.IngressEvidence[i], rule.From))
		}
		for i, rule := range p.Spec.Egress {
			lines = append(lines, ruleLine(p.Name+" ->", p.EgressEvidence[i], rule.To))
		}
	}
	return lines
}

func ruleLine(line string, evidence []string, peers []v1alpha1.PolicyPeer) string {
	for _, text := range evidence {
		peer, _, _ := strings.Cut(text, ": ")
		line += " " + peer
	}
	for _, peer := range peers {
		if peer.IPBlock != nil {
			line += " [" + peer.IPBlock.CIDR + "]"
		}
	}
	return strings.TrimPrefix(line, "suggested-")
}

func TestSuggestNamesACronJobAndNotItsJobs(t *testing.T) {
	const cronJob = "{apiVersion: batch/v1, kind: CronJob, metadata: {namespace: shop, name: backup}, " +
		"spec: {jobTemplate: {spec: {template: {metadata: {labels: {app: backup}}, spec: {" + container + "}}}}}}"
	run := func(job, addr string) string {
		return replica("shop/"+job+"-a", "Job/"+job, "app: backup, job-name: "+job, addr)
	}
	db, oneRun, nextRun := replica("shop/db", "", "app: db", "10.0.0.1"), run("backup-29975325", "10.0.0.2"), run("backup-29976765", "10.0.0.3")
	recorded := flow(stateOf(t, db, oneRun), "allow", "egress", "TCP", "10.0.0.2:1", "10.0.0.1:5432")
	for _, present := range [][]string{{oneRun}, {nextRun}, {oneRun, nextRun}, {cronJob}, {cronJob, nextRun}} {
		_, suggestion := suggested(t, stateOf(t, append(present, db)...), forShop, recorded)
		wantLines(t, suggestion.Warnings)
		wantLines(t, suggestedRules(suggestion), "backup -> shop/db", "db <- shop/CronJob/backup")
		if got := suggestion.Policies[0].Spec.PodSelector.MatchLabels; len(got) != 1 || got["app"] != "backup" {
			t.Errorf("it selects %v", got)
		}
	}

	_, suggestion := suggested(t, stateOf(t, db), forShop, recorded)
	if len(suggestion.Warnings) != 1 || !strings.Contains(suggestion.Warnings[0], "shop/CronJob/backup are left out: its Jobs are gone") {
		t.Errorf("without labels it warns %q", suggestion.Warnings)
	}
	for _, name := range []string{"Job/migrate-2", "Job/migrate-20260131", "Deployment/web-29975325"} {
		if got := cronJobOf(model.Key{Name: name}); got.Name != name {
			t.Errorf("%s is taken for a run of %s", name, got)
		}
	}
}

func TestSuggestNeverWritesAPodsAddress(t *testing.T) {
	const node = "{apiVersion: v1, kind: Node, metadata: {name: node}, spec: {podCIDR: 10.0.0.0/24}}"
	started := strings.Replace(replica("edge/gateway", "", "app: gateway", "10.0.0.7"), "status: {", "status: {startTime: '2030-01-02T03:00:00Z', ", 1)
	s := stateOf(t, node, started, replica("shop/web", "", "app: web", "10.0.0.2"), deployment("edge/worker", "app: worker"), deployment("edge/other", "app: other"))
	unnamed := func(clock, kind, addr string) *adminv1.Flow {
		f := seenAt(clock, flow(s, "allow", "ingress", "TCP", net.JoinHostPort(addr, "1"), "10.0.0.2:80"))
		f.Source = &adminv1.Party{Kind: kind, Address: addr, Port: 1}
		return f
	}
	named := func(clock, workload, addr string) *adminv1.Flow {
		f := seenAt(clock, flow(s, "allow", "egress", "TCP", net.JoinHostPort(addr, "2"), "203.0.113.7:443"))
		f.Source = &adminv1.Party{Kind: "pod", Address: addr, Port: 2, Namespace: "edge", Pod: workload + "-a", Workload: "Deployment/" + workload}
		return f
	}
	for name, c := range map[string]struct {
		flows []*adminv1.Flow
		peer  string
	}{
		"the pod still has it":         {[]*adminv1.Flow{unnamed("03:00:01", "external", "10.0.0.7")}, "edge/gateway"},
		"a node had lent it":           {[]*adminv1.Flow{unnamed("03:00:01", "node", "10.0.0.7")}, "edge/gateway"},
		"the record lacks the name":    {[]*adminv1.Flow{unnamed("03:00:01", "pod", "10.0.0.7")}, "edge/gateway"},
		"a later pod has it":           {[]*adminv1.Flow{unnamed("02:00:00", "external", "10.0.0.7")}, ""},
		"it is in a podCIDR":           {[]*adminv1.Flow{unnamed("03:00:00", "external", "10.0.0.9")}, ""},
		"another record names the pod": {[]*adminv1.Flow{unnamed("03:00:00", "external", "10.9.0.9"), named("03:00:02", "worker", "10.9.0.9")}, "edge/Deployment/worker"},
		"a pod had it at another time": {[]*adminv1.Flow{unnamed("03:00:00", "external", "10.9.0.9"), named("04:00:00", "worker", "10.9.0.9")}, ""},
		"two pods had it then": {
			[]*adminv1.Flow{named("02:59:58", "other", "10.9.0.9"), unnamed("03:00:00", "external", "10.9.0.9"), named("03:00:02", "worker", "10.9.0.9")}, "",
		},
	} {
		t.Run(name, func(t *testing.T) {
			_, suggestion := suggested(t, s, forShop, c.flows...)
			if c.peer != "" {
				wantLines(t, suggestion.Warnings)
				wantLines(t, suggestedRules(suggestion), "web <- "+c.peer)
				return
			}
			wantLines(t, suggestion.Warnings, "connections of "+c.flows[0].Source.Address+" are left out: a pod had the address, and the records do not say which")
			wantLines(t, suggestedRules(suggestion))
		})
	}

	opts := forShop
	opts.DNS = must.Get(ParseDNS("10.0.0.7"))
	_, suggestion := suggested(t, s, opts, unnamed("03:00:00", "external", "10.9.0.8"), named("04:00:00", "worker", "10.9.0.9"))
	wantLines(t, suggestedRules(suggestion), "web <- 10.9.0.8 [10.9.0.8/32]", "web -> edge/gateway")
	wantLines(t, suggestion.Warnings, "the rules for 10.9.0.8 may be for pods that are gone: pods have addresses in the same subnet, and no node's podCIDR covers it")

	// Another node's pods have another subnet of the cluster's range.
	for addr, pod := range map[string]string{"10.9.2.8": "10.9.0.9", "fd00:9:0:2::8": "fd00:9::9"} {
		_, suggestion = suggested(t, s, opts, unnamed("03:00:00", "external", addr), named("04:00:00", "worker", pod))
		wantLines(t, suggestion.Warnings, "the rules for "+addr+" may be for pods that are gone: pods have addresses in the same subnet, and no node's podCIDR covers it")
	}
}

func TestSuggestWarnsWhereANodeStandsForANodePortsClients(t *testing.T) {
	const consequence = ": any client passes through such a node, and none through another; externalTrafficPolicy: Local keeps their addresses"
	warnings := func(allServices bool, spec string) []string {
		s := stateOf(t, theNode, replica("shop/web", "", "app: web", "10.0.0.2"),
			"{apiVersion: v1, kind: Service, metadata: {namespace: shop, name: front}, spec: {selector: {app: web}, "+spec+"}}")
		s.AllServices = allServices
		_, suggestion := suggested(t, s, forShop, flow(s, "allow", "ingress", "TCP", "192.0.2.1:1", "10.0.0.2:8080"))
		wantLines(t, suggestedRules(suggestion), "web <- 192.0.2.1 (node node) [192.0.2.1/32]")
		return suggestion.Warnings
	}
	const exposed = "type: NodePort, ports: [{port: 80, targetPort: http, nodePort: 30080}]"
	wantLines(t, warnings(true, exposed), "shop/web admits 192.0.2.1 (node node), which stands for the clients of the NodePort or load balancer of Service shop/front"+consequence)
	wantLines(t, warnings(false, "ports: [{port: 8080}]"), "shop/web admits 192.0.2.1 (node node), which may stand for the clients of a NodePort or load balancer"+consequence)
	wantLines(t, warnings(true, "ports: [{port: 8080}]"))
	wantLines(t, warnings(true, "externalTrafficPolicy: Local, "+exposed))
	wantLines(t, warnings(true, strings.Replace(exposed, "http", "9090", 1)))
}

func TestSuggestMarksTheAPIServer(t *testing.T) {
	const service = "{apiVersion: v1, kind: Service, metadata: {namespace: default, name: kubernetes}, spec: {clusterIP: 10.96.0.1, ports: [{name: https, port: 443, targetPort: 6443}]}}"
	const slice = "{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, " +
		"metadata: {namespace: default, name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}}, " +
		"ports: [{name: https, port: 6443}], endpoints: [{addresses: [192.0.2.1]}, {addresses: [192.0.2.2]}]}"
	web := replica("shop/web", "", "app: web", "10.0.0.2")
	s := stateOf(t, theNode, web, service, slice)
	api, kubelet := flow(s, "allow", "egress", "TCP", "10.0.0.2:1", "192.0.2.1:6443"), flow(s, "allow", "egress", "TCP", "10.0.0.2:2", "192.0.2.1:10250")
	_, suggestion := suggested(t, s, forShop, api, kubelet)
	wantLines(t, suggestedRules(suggestion), "web -> 192.0.2.1 (node node, which runs the API server) [192.0.2.1/32]", "web -> the API server [192.0.2.1/32] [192.0.2.2/32]")
	wantLines(t, suggestion.Notes, "the API server is allowed by its present addresses, which may change: 192.0.2.1, 192.0.2.2")

	api.Service, kubelet.Service = "10.96.0.1:443", "10.96.7.9:443"
	_, suggestion = suggested(t, stateOf(t, theNode, web), forShop, api, kubelet)
	wantLines(t, suggestedRules(suggestion), "web -> 192.0.2.1 (node node) [192.0.2.1/32]", "web -> the API server [192.0.2.1/32]")
	if len(suggestion.Notes) != 1 || !strings.HasPrefix(suggestion.Notes[0], "the API server seems to be at 192.0.2.1;") {
		t.Errorf("without Services it notes %q", suggestion.Notes)
	}
}

func TestEvidenceCountsEachConnectionOnce(t *testing.T) {
	s := stateOf(t, shop...)
	record := func(clock, direction string, sourcePort int) *adminv1.Flow {
		return seenAt(clock, flow(s, "allow", direction, "TCP", fmt.Sprint("10.0.0.1:", sourcePort), "10.0.0.4:5432"))
	}
	// Another workload's pod later has the same address and port.
	reused := record("06:00:00", "egress", 1)
	reused.Source.Pod, reused.Source.Workload = "canary-1-b", "Deployment/canary"
	var recording Recording
	for _, f := range []*adminv1.Flow{
		record("03:00:00", "egress", 1), record("03:00:00", "ingress", 1), record("03:00:00", "egress", 1),
		record("04:00:00", "egress", 1), record("02:00:00", "ingress", 2), reused,
	} {
		must.NoError(t, recording.Add(f))
	}
	open, now := connection(s, "ingress", "10.0.0.1:2", "10.0.0.4:5432"), record("07:00:00", "", 0).Time.AsTime()
	open.Age, open.Idle = durationpb.New(5*time.Hour), durationpb.New(time.Minute)
	must.NoError(t, recording.AddConnection(open, now))

	policies := must.Get(Suggest(s, &recording, forShop)).Policies
	db := policies[slices.IndexFunc(policies, func(p SuggestedPolicy) bool { return p.Name == "suggested-db" })]
	wantLines(t, slices.Sorted(slices.Values(slices.Concat(db.IngressEvidence...))),
		"shop/Deployment/canary: 1 connection, first seen 2030-01-02T06:00:00Z, last seen 2030-01-02T06:00:00Z",
		"shop/Deployment/web: 3 connections, first seen 2030-01-02T02:00:00Z, last seen 2030-01-02T06:59:00Z")
}

func TestConsecutivePortsBecomeRangesThatHoldNoOtherPort(t *testing.T) {
	s := stateOf(t, shop...)
	var flows []*adminv1.Flow
	record := func(protocol string, ports ...int) {
		for _, port := range ports {
			flows = append(flows, flow(s, "allow", "egress", protocol, "10.0.0.6:1", fmt.Sprint("203.0.113.7:", port)))
		}
	}
	for port := range 20000 {
		record("TCP", 10000+port)
	}
	record("TCP", 80, 81, 30001, 65533, 65534, 65535)
	record("UDP", 1, 2, 3)
	after, suggestion := suggested(t, s, forShop, flows...)
	wantLines(t, reachesFrom(t, after, "shop/default-deny"), "203.0.113.7/32: 80-81/TCP, 10000-29999/TCP, 30001/TCP, 65533-65535/TCP, 1-3/UDP; partly none")
	for _, p := range suggestion.Policies {
		if len(p.Spec.Egress) > 0 && len(p.Spec.Egress[0].Ports) != 6 {
			t.Errorf("the rule has %d ports and ranges", len(p.Spec.Egress[0].Ports))
		}
	}

	flows = nil
	for port := range 200 {
		record("UDP", 10000+2*port)
	}
	after, suggestion = suggested(t, s, forShop, flows...)
	const note = "the rule of shop/default-deny for 203.0.113.7 has 200 separate ports or ranges; if they are picked at random, allow 10000-10398/UDP instead"
	if got := reachesFrom(t, after, "shop/default-deny"); !strings.Contains(got[0], " 10000/UDP, 10002/UDP, ") || !slices.Contains(suggestion.Notes, note) {
		t.Errorf("scattered ports give %.80s and the notes %q", got[0], suggestion.Notes)
	}
}
