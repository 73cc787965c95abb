//go:build e2e

package apiserver

import (
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// entriesOf returns a line for each entry of a namespace's report, as its tenant reads them.
func entriesOf(t *testing.T, kubeconfig, namespace string) (lines []string) {
	var report struct{ Connections []v1alpha1.Connection }
	if out := ctlAs(t, kubeconfig, "traffic", "-n", namespace, "-o", "json"); out.Stdout != "" {
		must.NoError(t, json.Unmarshal([]byte(out.Stdout), &report))
	}
	for _, c := range report.Connections {
		port := fmt.Sprint(c.Port)
		if c.EndPort != 0 {
			port, c.Count = "many", 0
		}
		lines = append(lines, fmt.Sprintf("%s %s -> %s %s/%s x%d", c.Verdict, c.From.Workload, c.To.Workload, port, c.Protocol, c.Count))
	}
	slices.Sort(lines)
	return lines
}

func awaitEntries(t *testing.T, kubeconfig, namespace string, want ...string) {
	t.Helper()
	slices.Sort(want)
	must.Eventually(t, func() error {
		if got := entriesOf(t, kubeconfig, namespace); !slices.Equal(got, want) {
			return fmt.Errorf("the report has\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
		return nil
	})
}

func eventsOf(t *testing.T, namespace string) (messages []string) {
	for _, event := range must.Get(adminClient().CoreV1().Events(namespace).List(t.Context(), metav1.ListOptions{FieldSelector: "reason=TrafficDenied"})).Items {
		messages = append(messages, event.Message)
	}
	return messages
}

func TestAReportOutlastsEveryPartAndCountsOnce(t *testing.T) {
	l, shop := lab.New(t), newNamespace(t)
	hub := startReplica(t, l, 0, "--report-interval=1s")
	here, there := startMember(t, l), startMember(t, l)
	admitToDB(t, shop, fromWeb)
	db, web, job := startPod(t, here, shop, "db"), startPod(t, there, shop, "web"), newPod(t, there, shop, "job")
	job.Object.OwnerReferences = []metav1.OwnerReference{{APIVersion: "batch/v1", Kind: "Job", Name: "<b>\x1b[31m-29975325", UID: "u", Controller: new(true)}}
	job.create()
	must.NoError(t, job.Add())
	const cronJob = `CronJob/<b>\x1b[31m`
	tenant := viewer(t, shop)
	for _, node := range []*lab.Node{here, there} {
		must.Become(t, "the nodes know each other's pods", func() bool {
			return node.Ctl("explain", "--from", web.Addrs[0].String(), "--to", db.Addrs[0].String(), "--port", "80").Code == 0 &&
				strings.Contains(node.Ctl("explain", "--from", job.Addrs[0].String(), "--to", db.Addrs[0].String(), "--port", "80").Stdout, job.Name)
		})
	}
	connect := func(times int) {
		for range times {
			lab.Expect(t, lab.Allow(web, db, lab.TCP(80)).Over(lab.IPv4))
		}
	}
	restartAll := func(signal syscall.Signal) {
		for _, node := range []*lab.Node{here, there} {
			_ = node.Daemon.End(signal)
		}
		hub.stop(signal)
		hub.start()
		here.Start(hubService)
		there.Start(hubService)
	}

	connect(5)
	// Long enough for TCP to repeat its SYN.
	if got := (lab.Probe{From: job, To: db.Addrs[0], Port: lab.TCP(80), Wait: 1500 * time.Millisecond}).Run(); got.Outcome != lab.Dropped {
		t.Fatalf("got %+v", got)
	}
	denial := "deny " + cronJob + " -> Pod/db 80/TCP x1"
	awaitEntries(t, tenant, shop, "allow Pod/web -> Pod/db 80/TCP x5", denial)
	if events := eventsOf(t, shop); len(events) != 1 || !strings.Contains(events[0], cronJob) {
		t.Errorf("the Events are %q", events)
	}
	expectOutput(t, ctlAs(t, tenant, "traffic", "-n", shop, "--verdict", "deny", "--since", "1h"), 0, cronJob)
	expectOutput(t, ctlAs(t, tenant, "traffic", "-n", shop, "--until", "1h"), 0, "no connection matches")

	// These are still with the daemons when they stop.
	connect(3)
	lab.Expect(t, lab.Allow(web, db, lab.UDP(80)).Over(lab.IPv4))
	restartAll(syscall.SIGTERM)
	entries := []string{"allow Pod/web -> Pod/db 80/TCP x8", "allow Pod/web -> Pod/db 80/UDP x1", denial}
	awaitEntries(t, tenant, shop, entries...)

	// A pod comes and goes while there is no hub.
	elsewhere := newNamespace(t)
	hub.stop(syscall.SIGTERM)
	brief := startPod(t, here, elsewhere, "brief")
	lab.Expect(t, lab.Allow(brief, job, lab.TCP(80)).Over(lab.IPv4))
	here.Ctl("flows") // the record is made by now
	must.NoError(t, brief.Del())
	brief.deleteObject()
	time.Sleep(time.Second) // times in a summary are whole seconds
	hub.start()
	must.Become(t, "its connection is reported", func() bool { return len(entriesOf(t, viewer(t, elsewhere), elsewhere)) == 1 })

	restartAll(syscall.SIGKILL)
	if kept := entriesOf(t, tenant, shop); slices.ContainsFunc(entries, func(e string) bool { return !slices.Contains(kept, e) }) {
		t.Errorf("after a kill the report has %q", kept)
	}
	entries = entriesOf(t, tenant, shop)
	must.NoError(t, job.Do(func() error {
		conn := must.Get(net.ListenUDP("udp4", nil))
		defer conn.Close()
		for port := range uint16(65535) {
			if _, err := conn.WriteToUDPAddrPort(nil, lab.At(port+1, db.Addrs[0])[0]); err != nil {
				return err
			}
		}
		return nil
	}))
	must.Become(t, "the scan is in the report", func() bool {
		return strings.Contains(fmt.Sprint(entriesOf(t, tenant, shop)), "deny "+cronJob+" -> Pod/db many/UDP")
	})
	time.Sleep(3 * time.Second) // for any late write
	after := entriesOf(t, tenant, shop)
	if len(after) >= len(entries)+10 || slices.ContainsFunc(entries, func(e string) bool { return !slices.Contains(after, e) }) {
		t.Errorf("after a scan the report has\n%s", strings.Join(after, "\n"))
	}
	events := eventsOf(t, shop)
	t.Logf("a scan of every port added %d entries and %d Events", len(after)-len(entries), len(events)-1)
	if len(events) > 10 {
		t.Errorf("the Events are %q", events)
	}
}
