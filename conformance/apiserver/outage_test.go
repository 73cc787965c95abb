//go:build e2e

package apiserver

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// awaitStale returns the time since which the node's daemon says that it is stale.
func awaitStale(t *testing.T, node *lab.Node) (since time.Time) {
	t.Helper()
	must.Eventually(t, func() (err error) {
		// A daemon that has only just been launched does not answer yet.
		var status lab.Status
		out := node.Ctl("status", "-o", "json")
		if json.Unmarshal([]byte(out.Stdout), &status) != nil || len(status.Source.Problems) == 0 {
			return fmt.Errorf("status names no problem: %s", out)
		}
		since, err = time.Parse(time.RFC3339, status.Source.StaleSince)
		return err
	})
	return since
}

func TestEnforcementOutlastsTheAPIServerAndTheDaemon(t *testing.T) {
	installCRD(t, "v1beta1", nil)
	shop := newNamespace(t)
	denyIngress(t, "v1beta1", shop, allPods)
	policy := admitToDB(t, shop, fromWeb)
	l := lab.New(t)
	steady, restarted := startNode(t, l), startNode(t, l)
	db, web, outsider := startPod(t, restarted, shop, "db"), startPod(t, steady, shop, "web"), startPod(t, steady, shop, "outsider")
	enforced := []lab.Expectation{
		lab.Allow(web, db, http80), lab.Deny(outsider, db, http80), // by the NetworkPolicy
		lab.Allow(db, web, http80), lab.Deny(db, web, http81), lab.Deny(outsider, web, http81), // by the cluster's
	}
	expectSoon(t, enforced...)
	held := lab.Hold(t, web, db, lab.IPv4, http80)

	plane.StopAPIServer()
	stopped := time.Now()
	t.Cleanup(func() {
		plane.StopAPIServer()
		must.NoError(t, plane.StartAPIServer())
	})
	if since := awaitStale(t, steady); since.Sub(stopped).Abs() > must.Patience() {
		t.Errorf("stale since %s, but the API server stopped at %s", since, stopped)
	}
	if out := steady.Ctl("status"); !strings.Contains(strings.ToLower(out.Stdout), "stale") {
		t.Errorf("status does not say that it is stale: %s", out)
	}
	lab.Expect(t, enforced...)

	restarted.Kill()
	restarted.Launch()
	awaitStale(t, restarted)
	if status := restarted.Status(); status.Ready || status.Source.Synced {
		t.Errorf("without ever reaching the API server, status = %+v", status)
	}
	lab.Expect(t, enforced...)
	must.NoError(t, held.Alive())

	// It comes back as an older one would be, without streaming lists.
	must.NoError(t, plane.StartAPIServer("--watch-cache=true", "--feature-gates=WatchList=false"))
	awaitHealthy(t, steady)
	awaitHealthy(t, restarted)
	lab.Expect(t, enforced...)
	must.NoError(t, held.Alive())
	remove(t, policy)
	expectSoon(t, lab.Allow(outsider, db, http80), lab.Deny(outsider, db, http81))
}

func TestAHungAPIServerIsNoticed(t *testing.T) {
	node, shop := startNode(t, lab.New(t)), newNamespace(t)
	db, web := startPod(t, node, shop, "db"), startPod(t, node, shop, "web")
	awaitHealthy(t, node)

	must.NoError(t, plane.SignalAPIServer(syscall.SIGSTOP))
	t.Cleanup(func() { _ = plane.SignalAPIServer(syscall.SIGCONT) })
	awaitStale(t, node)
	must.NoError(t, plane.SignalAPIServer(syscall.SIGCONT))
	awaitHealthy(t, node)
	admitToDB(t, shop, fromWeb)
	expectSoon(t, lab.Deny(web, db, http81))
}

// compact has etcd forget its history, so that no watch can go on from where it was.
func compact(t *testing.T, revision string) {
	t.Helper()
	response, err := planeClient.Post(controlplane.EtcdURL+"/v3/kv/compaction", "application/json", strings.NewReader(`{"revision": "`+revision+`"}`))
	must.NoError(t, err)
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		t.Fatalf("compact etcd: %s", response.Status)
	}
}

func TestWatchesThatBreakAndExpireLoseNothing(t *testing.T) {
	l, shop := lab.New(t), newNamespace(t)
	here, there := newNode(t, l), startNode(t, l)
	proxy := interpose(t, here)
	here.Start()
	admitToDB(t, shop, fromWeb)
	db, web, outsider := startPod(t, here, shop, "db"), startPod(t, there, shop, "web"), startPod(t, there, shop, "outsider")
	guest := startPod(t, there, shop, "guest")
	expectSoon(t, lab.Allow(web, db, http80), lab.Deny(outsider, db, http80))
	traffic := lab.NewTraffic(t)
	traffic.KeepBusy(lab.Hold(t, web, db, lab.IPv4, http80))
	traffic.Allow(t, web, db, lab.UDP(80))
	traffic.Forbid(t, outsider, db, lab.UDP(80))
	during := func(change func()) {
		restore := proxy.cut()
		awaitStale(t, here)
		change()
		traffic.Flow(t)
		restore()
	}

	during(func() { guest.patch(`metadata: {labels: {app: web}}`) })
	expectSoon(t, lab.Allow(guest, db, http80))
	awaitHealthy(t, here)

	// With the history gone, only a new list can show that the pod was deleted.
	during(func() {
		guest.deleteObject()
		outsider.patch(`metadata: {labels: {edited: "yes"}}`)
		compact(t, outsider.stored().ResourceVersion)
	})
	expectSoon(t, lab.Deny(guest, db, http80))
	awaitHealthy(t, here)
	traffic.Stop(t)
}
