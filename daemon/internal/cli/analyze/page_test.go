//go:build e2e

package analyze

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

var screenshots = flag.String("screenshots", "", "save pictures of the page in this directory")

func openPage(t *testing.T, s *model.State, width, height int, reports ...Observed) *browser {
	var page bytes.Buffer
	path := filepath.Join(t.TempDir(), "matrix.html")
	if err := must.Get(NewMatrix(t.Context(), s, Options{Observed: reports})).WritePage(&page); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, page.Bytes(), 0o600); err != nil {
		t.Fatal(err)
	}
	b := startBrowser(t, width, height)
	b.open(path)
	t.Cleanup(func() {
		if faults := append(b.events["Runtime.exceptionThrown"], b.events["Log.entryAdded"]...); len(faults) > 0 {
			t.Errorf("the page had faults: %s", faults)
		}
		if requests := b.events["Network.requestWillBeSent"]; len(requests) != 1 {
			t.Errorf("want a request for the page alone, got %s", requests)
		}
	})
	return b
}

func (b *browser) screenshot(name string) {
	if *screenshots == "" {
		return
	}
	var picture struct{ Data []byte }
	b.call("Page.captureScreenshot", params{}, &picture)
	if err := os.WriteFile(filepath.Join(*screenshots, name+".png"), picture.Data, 0o600); err != nil {
		b.t.Fatal(err)
	}
}

// clickCell clicks where the labelled row and column meet.
func (b *browser) clickCell(from, to string) {
	b.t.Helper()
	b.clickAt(`{
		const label = (axis, name) => [...document.querySelector(axis).children].find((e) => e.textContent == name).getBoundingClientRect();
		const point = () => [label("#columns", %q).x + 8, label("#rows", %q).y + 8];
		const grid = document.querySelector("#grid"), box = grid.getBoundingClientRect();
		grid.scrollBy(point()[0] - box.x - box.width * 0.6, point()[1] - box.y - box.height * 0.6);
		point()
	}`, to, from)
}

func (b *browser) wantDetail(want ...string) {
	b.t.Helper()
	got := evaluateIn[string](b, `document.querySelector("#detail").innerText`)
	for _, text := range want {
		if !strings.Contains(got, text) {
			b.t.Errorf("the panel lacks %q:\n%s", text, got)
		}
	}
}

func TestAClickShowsTheDecidingRule(t *testing.T) {
	b := openPage(t, stateOf(t, largeCluster(2)...), 1600, 740)
	b.clickCell("shop/web", "shop/db")
	b.wantDetail("shop/web → shop/db", "No port is open", "isolated for egress by NetworkPolicy shop/web")
	b.clickCell("shop/web", "192.0.2.0/24")
	b.wantDetail(`by ClusterNetworkPolicy admin egress[0] "no-lab" (Admin tier)`)
	b.clickCell("shop/api", "shop/db")
	b.wantDetail("Open ports: 5432/TCP", "by NetworkPolicy shop/api egress[1]", "by NetworkPolicy shop/db ingress[0]", "pods with app=api in shop")
	b.screenshot("pair")
	b.call("Input.dispatchKeyEvent", params{"type": "keyDown", "key": "ArrowRight"}, nil)
	b.wantDetail("shop/api → shop/gateway")

	b.click(".node text", "coredns")
	b.wantDetail("Deployment/coredns", "Is reached by (21)")
	b.screenshot("end")
	b.click(".peer", "shop/web")
	b.wantDetail("shop/web → kube-system/coredns", "53/TCP, 53/UDP")
	b.click("#rows .label", "shop/indexer")
	b.clickAt(`{
		const path = document.querySelector(".edge.lit:last-child path");
		const point = path.getPointAtLength(path.getTotalLength() / 2).matrixTransform(path.getScreenCTM());
		[point.x, point.y]
	}`)
	b.wantDetail("shop/indexer → shop/db", "by NetworkPolicy shop/indexer egress[1]")
}

func TestThePageIsReadableAtTwoHundredWorkloads(t *testing.T) {
	b := openPage(t, stateOf(t, largeCluster(20)...), 1600, 1000)
	b.screenshot("large-graph")
	// Labels point outwards, so they are closest where they start.
	labels := evaluateIn[struct{ Count, Size, Gap float64 }](b, `{
		const texts = [...document.querySelectorAll(".node text")];
		const starts = texts.map((e) => new DOMPoint(e.x.baseVal[0].value, 0).matrixTransform(e.getScreenCTM()));
		({
			count: texts.length,
			size: Math.min(...texts.map((e) => parseFloat(getComputedStyle(e).fontSize))),
			gap: Math.min(...starts.slice(1).map((p, i) => Math.hypot(p.x - starts[i].x, p.y - starts[i].y))),
		})
	}`)
	if labels.Count < 200 || labels.Size < 10 || labels.Gap < labels.Size {
		t.Errorf("the graph's labels are missing, small or overlapping: %+v", labels)
	}
	b.click(".node text", "api")
	b.screenshot("large-end")

	b.click("nav button", "Grid")
	b.clickCell("support/api", "support/queue")
	b.wantDetail("support/api → support/queue", "5672/TCP")
	b.screenshot("large-grid")
	if !evaluateIn[bool](b, `[...document.querySelectorAll(".label.lit")].filter((e) => {
		const box = e.getBoundingClientRect();
		return e.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
	}).length == 2`) {
		t.Error("the labels of a far cell have scrolled out of sight")
	}

	b.click("nav button", "Both")
	b.click("#filter", "")
	b.call("Input.insertText", params{"text": "support/"}, nil)
	if rows := evaluateIn[int](b, `document.querySelector("#rows").children.length`); rows < 12 || rows > 20 {
		t.Errorf("want a namespace and its neighbours, got %d rows", rows)
	}
	b.screenshot("large-filtered")
}

func TestNamesStayTextInThePage(t *testing.T) {
	const markup = `</script><img src=x onerror=alert(1)><!--{{script}}`
	pod := &model.Pod{Key: model.Key{Namespace: "<b>ns</b>", Name: "pod"}, Workload: "Job/<i>a&amp;\x1b[31m\u202e"}
	p := &model.Policy{Kind: model.KindClusterPolicy, Key: model.Key{Name: markup}, Subject: model.PodSelector{Namespaces: labels.Everything(), Pods: labels.Everything()}}
	p.Sides[model.Egress].Rules = []model.Rule{{Name: markup, Action: model.Accept, AnyPort: true, Peers: []model.Peer{{Domain: "<u>.example"}}}}
	s := model.NewState()
	s.Apply(model.Update{Pods: map[model.Key]*model.Pod{pod.Key: pod}, Policies: map[model.ObjectID]*model.Policy{p.ObjectID(): p}})

	b := openPage(t, s, 1600, 900)
	const name = `<b>ns</b>/<i>a&amp;\u001b[31m\u202e`
	b.clickCell(name, "<u>.example")
	b.wantDetail(name+" → <u>.example", "by ClusterNetworkPolicy "+markup)
	if n := evaluateIn[int](b, `document.querySelectorAll("img, b, i, u").length + document.scripts.length`); n != 2 {
		t.Errorf("names became elements: found %d, want only the page's two scripts", n)
	}
}

func TestThePageOfAnEmptyClusterSaysSo(t *testing.T) {
	b := openPage(t, model.NewState(), 700, 900)
	if got := evaluateIn[string](b, `document.body.innerText`); !strings.Contains(got, "workloads: 0") || !strings.Contains(got, "no pods or workloads") {
		t.Errorf("the page says:\n%s", got)
	}
}

func TestAClickShowsTheTrafficAmongFiveHundredWorkloads(t *testing.T) {
	const markup = "<img src=x onerror=alert(1)>"
	documents := largeCluster(2)
	report := observed("shop",
		seen(v1alpha1.VerdictAllow, "shop/api", "shop/db", 5432), seen(v1alpha1.VerdictDeny, "shop/web", "shop/db", 5432), seen(v1alpha1.VerdictAudit, "shop/gateway", "shop/db", 22))
	report.Connections[1].Egress.IsolatedBy = []string{markup}
	for i := range 500 {
		name := fmt.Sprintf("team-%d/job-%d", i/25, i)
		documents = append(documents, deployment(name, fmt.Sprint("app: job-", i)))
		report.Connections = append(report.Connections, seen(v1alpha1.VerdictAllow, name, "shop/gateway", 8080))
	}
	s := stateOf(t, documents...)
	b := openPage(t, s, 1600, 1000, report)
	b.click("nav button", "Grid")
	b.clickCell("shop/api", "shop/db")
	b.wantDetail("Used: 5432/TCP", "from 2030-01-02 03:04:05", "To close it", "by NetworkPolicy shop/db ingress[0]")
	b.clickCell("shop/indexer", "shop/db")
	b.wantDetail("No connection was seen")
	b.clickCell("shop/gateway", "shop/db")
	b.wantDetail("Denied after audit: 22/TCP")
	b.clickCell("team-19/job-499", "shop/gateway")
	b.wantDetail("Used: 8080/TCP")
	b.clickCell("shop/web", "shop/db")
	b.wantDetail("Denied 5432/TCP", markup, "To open it, apply in shop")
	b.screenshot("traffic")
	if n := evaluateIn[int](b, `document.querySelectorAll("img").length`); n != 0 {
		t.Error("a name became an element")
	}

	s.Apply(objects(t, evaluateIn[[]string](b, `[...document.querySelectorAll("#detail pre")].map((e) => e.textContent)`)...))
	for r := range must.Get(NewMatrix(t.Context(), s, Options{})).Reaches() {
		if r.From == "shop/web" && r.To == "shop/db" && r.Ports.String() == "5432/TCP" {
			return
		}
	}
	t.Error("the page's YAML does not open just that port")
}
