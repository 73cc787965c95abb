package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

const onFronted = " -f testdata/fronted.yaml "

// frontedShop returns sound manifests with some texts replaced.
func frontedShop(t *testing.T, oldNew ...string) string {
	text := string(must.Get(os.ReadFile("testdata/fronted.yaml")))
	for pair := range slices.Chunk(oldNew, 2) {
		if !strings.Contains(text, pair[0]) {
			t.Fatalf("the manifests lack %q", pair[0])
		}
		text = strings.Replace(text, pair[0], pair[1], 1)
	}
	return text
}

func TestTheMistakesThatCauseOutagesAreCaught(t *testing.T) {
	const lint, diff = "lint -f -", "diff --prune -" + onFronted
	for _, tt := range []struct {
		name, line string
		edits      []string
		code       int
		want       string
	}{
		{"none, by lint", lint, nil, 0, "no findings\n"},
		{"none, by diff", diff, nil, 0, "nothing opens or closes\n"},
		{"the Service's port", lint, []string{"{port: 9000}", "{port: 80}"}, 1,
			"standard input:31: error: NetworkPolicy shop/api ingress[0]: service-port: 80/TCP is the port of service:shop/api, but policy sees the target port: write 9000/TCP\n"},
		{"a cluster IP", lint + " --skip one-sided", []string{"to: [{podSelector: {matchLabels: {app: api}}}]", "to: [{ipBlock: {cidr: 10.96.0.20/32}}]"}, 1,
			"standard input:45: error: NetworkPolicy shop/web egress[1].to[0]: service-address: 10.96.0.20 is the cluster IP of service:shop/api, but policy sees the backend; " +
				`write {to: [{namespaceSelector: {matchLabels: {"kubernetes.io/metadata.name": "shop"}}, podSelector: {matchLabels: {"app": "api"}}}], ports: [{port: 9000, protocol: TCP}]}` + "\n"},
		{"the target port moves", diff, []string{"containerPort: 9000", "containerPort: 9001", "targetPort: 9000", "targetPort: 9001"}, 1,
			"FROM TO CHANGE PORTS\nshop/web service:shop/api closes 80/TCP\n"},
		{"another namespace", diff, []string{"ingress-nginx", "other"}, 1,
			"FROM TO CHANGE PORTS\ningress-nginx/(any pod) shop/web closes 8080/TCP, 8443/TCP\nother/(any pod) shop/web opens 8080/TCP, 8443/TCP\n"},
		{"everything is allowed", lint, []string{"{port: 9000}]\n", "{port: 9000}]\n    - {}\n"}, 1,
			"standard input:33: error: NetworkPolicy shop/api ingress[1]: allows-all: it allows every port from anywhere, which lifts NetworkPolicy shop/api ingress[0]\n"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			out := wantRun(t, frontedShop(t, tt.edits...), tt.line, tt.code, tt.want)
			if strings.Count(out, "\n") != strings.Count(tt.want, "\n") {
				t.Errorf("want only %q, got:\n%s", tt.want, out)
			}
		})
	}
}

func TestWhatFailsCanBeChosen(t *testing.T) {
	const policy = "kind: NetworkPolicy\nmetadata: {namespace: shop, name: api"
	mistake, warning := []string{"{port: 9000}", "{port: 80}"}, []string{"from: [{podSelector: {matchLabels: {app: web}}}", "from: [{podSelector: {matchLabels: {app: wbe}}}"}
	skipping := func(checks string) string {
		return frontedShop(t, append(mistake, policy, policy+", annotations: {latch-lint-skip: '"+checks+"'}")...)
	}
	wantRun(t, frontedShop(t, warning...), "lint -f -", 1, "warning: NetworkPolicy shop/api ingress[0].from[0]: selects-nothing")
	wantRun(t, frontedShop(t, warning...), "lint -f - --fail-on error", 0, "selects-nothing")
	wantRun(t, frontedShop(t, mistake...), "lint -f - --fail-on error -o json", 1, `"severity": "error"`, `"file": "standard input"`, `"line": 31`)
	wantRun(t, skipping("shadowed, Service-Port"), "lint -f -", 0, "no findings", "findings (1) are left out by the annotation")
	wantRun(t, skipping("service-ports"), "lint -f -", 1, "service-port:", `names "service-ports", which is no check`)
	wantRun(t, "", "lint --fail-on opens"+onFronted, 2, "want warning, error or info")

	wantRun(t, frontedShop(t, ", {port: 8443}", ""), "diff --fail-on opens -"+onFronted, 0, "closes 8443/TCP")
	wantRun(t, frontedShop(t, "8443", "8444"), "diff --fail-on opens -"+onFronted, 1, "opens 8444/TCP")
	wantRun(t, "", "diff --delete shop/api -o sarif"+onFronted, 2, "markdown")
}

func TestSARIFPointsAtTheRule(t *testing.T) {
	mistaken := frontedShop(t, "{port: 9000}", "{port: 80}")
	t.Chdir(t.TempDir())
	must.NoError(t, os.Mkdir("base", 0o700))
	must.NoError(t, os.WriteFile(filepath.Join("base", "a #1.yaml"), []byte(strings.ReplaceAll("\ufeff"+mistaken, "\n", "\r\n")), 0o600))
	var compact bytes.Buffer
	must.NoError(t, json.Compact(&compact, []byte(wantRun(t, "", "lint -o sarif -f ./base", 1))))
	for _, want := range []string{
		`{"version":"2.1.0","runs":[{"tool":{"driver":{"name":"latchctl"`,
		`"results":[{"ruleId":"service-port","ruleIndex":2,"level":"error","message":{"text":"NetworkPolicy shop/api ingress[0]: 80/TCP is`,
		`"locations":[{"physicalLocation":{"artifactLocation":{"uri":"base/a%20%231.yaml"},"region":{"startLine":31}}}]`,
	} {
		if !strings.Contains(compact.String(), want) {
			t.Errorf("the log lacks %s:\n%s", want, &compact)
		}
	}
	wantRun(t, mistaken, "lint -o sarif -f -", 1, `"uri": "standard%20input"`, `"startLine": 31`)
	wantRun(t, mistaken, "lint -o sarif -f - --skip service-port", 0, `"results": []`)
}

func TestNamesWithMarkupStayText(t *testing.T) {
	const name = "a`|<img src=x>[b](c)@d{0}\n#"
	pod := &model.Pod{Key: model.Key{Namespace: "shop", Name: "pod"}, Workload: "Job/" + name}
	after := model.NewState()
	after.Apply(model.Update{Pods: map[model.Key]*model.Pod{pod.Key: pod}})
	var out bytes.Buffer
	(&printer{w: &out}).differenceMarkdown(must.Get(analyze.Diff(t.Context(), model.NewState(), after, analyze.Options{})), nil, false)
	if want := "\n| `0.0.0.0/0` | `" + `shop/a\x60\x7c<img src=x>[b](c)@d{0}\n#` + "` | **opens** | all |\n"; !strings.Contains(out.String(), want) {
		t.Errorf("want %s in:\n%s", want, &out)
	}
	message := sarifOf([]analyze.Finding{{Check: analyze.CheckShadowed, Message: name}}, "").Runs[0].Results[0].Message.Text
	if !strings.Contains(message, "[b] (c)@d{{0}}") {
		t.Errorf("a link or a placeholder is left in %q", message)
	}
}

func TestALongTableNamesGroups(t *testing.T) {
	var manifests strings.Builder
	for i := range 60 {
		fmt.Fprintf(&manifests, "---\n{apiVersion: v1, kind: Pod, metadata: {namespace: n%d, name: p, labels: {id: p%d}}}\n", i, i)
	}
	const closed = "---\n{apiVersion: policy.networking.k8s.io/v1alpha2, kind: ClusterNetworkPolicy, metadata: {name: a}, spec: {tier: Admin, priority: 1, " +
		"subject: {pods: {podSelector: {matchLabels: {id: p1}}}}, egress: [{action: Deny, to: [{pods: {podSelector: {matchLabels: {id: p2}}}}]}]}}"
	out := wantRun(t, manifests.String()+closed, "matrix -f -", 0, "n1/p n2/p none\n", "@1 @1 all\n", "GROUP MEMBERS\n@1 n0/p n1/p n10/p ")
	if lines := strings.Count(out, "\n"); lines > 20 {
		t.Errorf("the table has %d lines", lines)
	}
	var document struct{ Reaches []struct{ From, To string } }
	must.NoError(t, json.Unmarshal([]byte(wantRun(t, manifests.String()+closed, "matrix -o json -f -", 0)), &document))
	if want := 60*59 - 1 + 2*60; len(document.Reaches) != want {
		t.Errorf("JSON lists %d pairs, want %d", len(document.Reaches), want)
	}
}
