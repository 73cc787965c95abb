package analyze

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

func TestServicesAreEndsOfTheMatrix(t *testing.T) {
	const ports = "ports: [{name: a, port: 80, targetPort: http}, {name: b, port: 90, targetPort: 9090}]"
	s := stateOf(t, deployment("shop/web", "app: web"), deployment("shop/api", "app: api, track: stable"), deployment("shop/canary", "app: api"),
		strings.Replace(deployment("ops/agent", "app: agent"), "containers:", "hostNetwork: true, containers:", 1),
		service("shop/api", "selector: {app: api}, "+ports),
		service("shop/headless", "selector: {track: stable}, clusterIP: None, "+ports),
		service("shop/empty", "selector: {app: gone}, "+ports),
		service("shop/alias", "type: ExternalName, externalName: api.shop.svc.cluster.local"),
		service("shop/payments", "type: ExternalName, externalName: Pay.example.com."),
		service("ops/agent", "selector: {app: agent}, "+ports),
		networkPolicy("shop/web", app("web")+", egress: [{to: [{"+app("api")+"}], ports: [{port: 8080}]}, {to: [{podSelector: {matchLabels: {track: stable}}}]}]"),
		clusterPolicy("org", "Admin", `egress: [{action: Accept, to: [{nodes: {}}], protocols: [{tcp: {destinationPort: {number: 9090}}}]},
			{action: Accept, to: [{domainNames: ["*.example.com"]}], protocols: [{tcp: {destinationPort: {number: 443}}}]}]`))
	wantLines(t, reachesFrom(t, s, "shop/web"),
		"shop/api: all; partly none",
		"shop/canary: 8080/TCP; partly none",
		"nodes: 9090/TCP; partly none",
		"service:ops/agent: 90/TCP; partly none",
		"service:shop/alias: 80/TCP, 90/TCP; partly 90/TCP",
		"service:shop/api: 80/TCP, 90/TCP; partly 90/TCP",
		"service:shop/headless: 8080/TCP, 9090/TCP; partly none",
		"service:shop/payments: 443/TCP; partly none",
		"*.example.com: 443/TCP; partly none")
	wantLines(t, must.Get(NewMatrix(t.Context(), s, Options{})).Notes,
		"there are no Node objects, so nodes stands for the workloads on the host's network, without labels: ops/agent",
		"no backend is known for service:shop/empty")
}

func changeLines(t *testing.T, before *model.State, proposed ...string) (lines []string) {
	after := must.Get(Proposal{Objects: objects(t, proposed...)}.After(before))
	for c := range must.Get(Diff(t.Context(), before, after, Options{})).Changes() {
		lines = append(lines, fmt.Sprintf("%s %s %s %s: %s", c.From, c.To, c.Effect, portsText(c.Ports, c.Partial), strings.Join(c.Because, "; ")))
	}
	return lines
}

func TestDiffComparesWhatAServiceReaches(t *testing.T) {
	api := func(selector string, target int) string {
		return service("shop/api", fmt.Sprintf("selector: {%s}, ports: [{port: 80, targetPort: %d}]", selector, target))
	}
	before := stateOf(t, deployment("shop/web", "app: web"), api("colour: blue", 8080),
		deployment("shop/blue", "app: api, colour: blue, live: '1'"), deployment("shop/green", "app: api, colour: green"), deployment("shop/red", "live: '1'"),
		networkPolicy("shop/deny", "podSelector: {}"), networkPolicy("shop/api", app("api")+", ingress: [{from: [{"+app("web")+"}], ports: [{port: 8080}]}]"))

	wantLines(t, changeLines(t, before, api("colour: blue", 8081), strings.Replace(deployment("shop/blue", "app: api, colour: blue"), "8080", "8081", 1)),
		"shop/web service:shop/api closes 80/TCP: to blue on 8081/TCP: isolated for ingress by NetworkPolicy shop/api, shop/deny")
	wantLines(t, changeLines(t, before, api("colour: green", 8080)))
	wantLines(t, changeLines(t, before, api("live: '1'", 8080)),
		"shop/web service:shop/api closes 80/TCP (partly): to red on 8080/TCP: isolated for ingress by NetworkPolicy shop/deny")
	wantLines(t, changeLines(t, before, api("colour: bleu", 8080)), "shop/web service:shop/api closes 80/TCP: no backend serves 80/TCP")
}

func TestDiffSpeaksOfSelectorsThatMatchNothing(t *testing.T) {
	from := func(peer string) string {
		return networkPolicy("shop/web", app("web")+", ingress: [{from: [{"+peer+"}], ports: [{port: 8080}]}]")
	}
	teams := func(operator, values string) string {
		return "namespaceSelector: {matchExpressions: [{key: team, operator: " + operator + ", values: [" + values + "]}]}"
	}
	for _, tt := range []struct {
		before, after string
		want          []string
	}{
		{inNamespace("ingress-nginx"), inNamespace("other"), []string{"ingress-nginx/(any pod) shop/web closes 8080/TCP", "other/(any pod) shop/web opens 8080/TCP"}},
		{inNamespace("edge"), inNamespace("edge") + ", podSelector: {matchLabels: {example.com/role: proxy}}", []string{"edge/(any pod) shop/web closes 8080/TCP"}},
		{teams("In", "a, b"), teams("In", "a, c"), []string{"(team=b)/(any pod) shop/web closes 8080/TCP", "(team=c)/(any pod) shop/web opens 8080/TCP"}},
		{teams("NotIn", "a"), teams("NotIn", "b"), []string{"(team=a)/(any pod) shop/web opens 8080/TCP", "(team=b)/(any pod) shop/web closes 8080/TCP"}},
		{teams("In", "a"), "namespaceSelector: {matchLabels: {team: a}}", nil},
	} {
		got := changeLines(t, stateOf(t, deployment("shop/web", "app: web"), from(tt.before)), from(tt.after))
		if !slices.EqualFunc(got, tt.want, strings.HasPrefix) {
			wantLines(t, got, tt.want...)
		}
	}
	wantLines(t, changeLines(t, stateOf(t, from(app("a"))), from(app("a")+"}, {"+app("b"))),
		"shop/(app=b) shop/(app=web) opens 8080/TCP: by NetworkPolicy shop/web ingress[0]")
}

func TestDiffSeesASelectorWidenBeyondTheKnownPods(t *testing.T) {
	from := func(name, peer string) string {
		return networkPolicy("shop/"+name, app("api")+", ingress: [{from: [{"+peer+"}], ports: [{port: 8080}]}]")
	}
	const own, anywhere = "podSelector: {}", "namespaceSelector: {}"
	for _, tt := range []struct {
		before, policy, after string
		want                  []string
	}{
		{own, "api", anywhere, []string{"(any namespace)/(any pod) shop/api opens 8080/TCP"}},
		{own, "second", anywhere, []string{"(any namespace)/(any pod) shop/api opens 8080/TCP"}},
		{anywhere, "api", own, []string{"(any namespace)/(any pod) shop/api closes 8080/TCP"}},
		{app("web"), "api", anywhere + ", " + app("web"), []string{"(any namespace)/(app=web) shop/api opens 8080/TCP"}},
		{app("web"), "api", "podSelector: {matchExpressions: [{key: app, operator: NotIn, values: [api]}]}", []string{"shop/(any pod) shop/api opens 8080/TCP"}},
		{"podSelector: {matchExpressions: [{key: debug, operator: DoesNotExist}]}", "api", own, []string{"shop/(debug=) shop/api opens 8080/TCP"}},
		{app("web"), "api", app("api"), []string{"shop/api shop/api opens 8080/TCP", "shop/web shop/api closes 8080/TCP"}},
		{own, "api", inNamespace("shop"), nil},
	} {
		before := stateOf(t, deployment("shop/web", "app: web"), deployment("shop/api", "app: api"), from("api", tt.before))
		if got := changeLines(t, before, from(tt.policy, tt.after)); !slices.EqualFunc(got, tt.want, strings.HasPrefix) {
			wantLines(t, got, tt.want...)
		}
	}
}

func TestDiffSeesNamedPortsOfPodsThatItLacks(t *testing.T) {
	to := func(peer, ports string) string {
		return networkPolicy("shop/web", app("web")+", egress: [{to: [{"+peer+"}], ports: ["+ports+"]}]")
	}
	before := stateOf(t, deployment("shop/web", "app: web"), to(inNamespace("data"), "{port: 65535}"))
	after := must.Get(Proposal{Objects: objects(t, to(inNamespace("data"), "{port: 65535}, {port: sql}"))}.After(before))
	d := must.Get(Diff(t.Context(), before, after, Options{}))
	if !d.Opens() {
		t.Fatal("nothing opens")
	}
	wantLines(t, d.Notes[1:], "on a pod in parentheses, 65533/TCP stands for the port named sql, whose number is unknown")

	// The second policy tells db from a pod with only the label app.
	before = stateOf(t, deployment("shop/web", "app: web"), deployment("shop/db", "app: db, tier: data"), to(app("db"), "{port: 8080}"),
		networkPolicy("shop/data", "podSelector: {matchLabels: {tier: data}}, ingress: [{}]"))
	wantLines(t, changeLines(t, before, to(app("db"), "{port: http}")))
}

func TestScalingAStatefulSetOpensOnlyWhatPolicyGivesTheNewPod(t *testing.T) {
	db := func(replicas int) string {
		return strings.NewReplacer("Deployment", "StatefulSet", "{template:", fmt.Sprintf("{replicas: %d, template:", replicas)).Replace(deployment("shop/db", "app: db"))
	}
	before := stateOf(t, deployment("shop/web", "app: web"), db(1), service("shop/db", "selector: {app: db}, ports: [{port: 8080}]"),
		networkPolicy("shop/db", app("db")+", ingress: [{ports: [{port: 8080}]}]"),
		networkPolicy("shop/third", "podSelector: {matchLabels: {apps.kubernetes.io/pod-index: '2'}}, ingress: [{from: [{"+app("web")+"}], ports: [{port: 22}]}]"))
	wantLines(t, changeLines(t, before, db(2)))
	wantLines(t, changeLines(t, before, db(3)), "shop/web shop/db opens 22/TCP (partly): by NetworkPolicy shop/third ingress[0]")
}
