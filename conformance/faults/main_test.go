// Package faults_test does real harm to a node, while allowed and forbidden
// packets run. None of the first may be lost, and none of the second arrive.
package faults_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) { lab.Main(m) }

var (
	open     = []lab.Port{lab.TCP(7000), lab.UDP(7000)}
	heldOpen = []lab.Port{lab.TCP(7001), lab.UDP(7001)}
)

// Only clients may call servers, and they may call nothing else.
const policies = `
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: server}
spec:
  podSelector: {matchLabels: {app: server}}
  ingress: [{from: [{podSelector: {matchLabels: {app: client}}}]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: client}
spec:
  podSelector: {matchLabels: {app: client}}
  egress: [{to: [{podSelector: {matchLabels: {app: server}}}]}]
`

// rig is a node with three pods, and traffic between them.
type rig struct {
	*lab.Node
	t                         *testing.T
	lab                       *lab.Lab
	client, server, untrusted *lab.Pod
	traffic                   *lab.Traffic
}

func newRig(t *testing.T, flags ...string) *rig {
	return newIdleRig(t, flags...).run()
}

// newIdleRig is a rig whose daemon, pods and traffic wait for run.
func newIdleRig(t *testing.T, flags ...string) *rig { return newIdleRigOn(t, lab.PTP, flags...) }

func newIdleRigOn(t *testing.T, primary func(*lab.Node) []lab.Plugin, flags ...string) *rig {
	t.Parallel()
	l := lab.New(t)
	l.Write("policies.yaml", policies)
	flags = append([]string{"--check-interval=" + must.Scale(200*time.Millisecond).String()}, flags...)
	return &rig{Node: l.AddNode(lab.NodeConfig{Primary: primary, NoDaemon: true, Flags: flags}), t: t, lab: l}
}

func (r *rig) run() *rig {
	r.Start()
	r.client, r.server, r.untrusted = r.AddPod(spec("client")), r.AddPod(spec("server")), r.AddPod(spec("untrusted"))
	r.traffic = lab.NewTraffic(r.t)
	for _, port := range heldOpen {
		r.traffic.KeepBusy(lab.Hold(r.t, r.client, r.server, lab.IPv4, port), lab.Hold(r.t, r.client, r.server, lab.IPv6, port))
	}
	r.traffic.Allow(r.t, r.client, r.server, open...)
	r.traffic.Forbid(r.t, r.untrusted, r.server, lab.UDP(7002))
	r.traffic.Forbid(r.t, r.client, r.untrusted, lab.UDP(7002))
	r.traffic.Flow(r.t)
	return r
}

// spec describes a pod. "client-2" is named so and labelled app=client.
func spec(name string) lab.PodSpec {
	app, _, _ := strings.Cut(name, "-")
	return lab.Spec(name, "app="+app)
}

// unchained starts a pod without latch. Its status lists no address, so the daemon does not adopt it.
func (r *rig) unchained(name string) *lab.Pod {
	r.t.Helper()
	chain := r.Chain
	defer func() { r.Chain = chain }()
	r.Chain = chain[:1]
	pod := r.NewPod(spec(name))
	must.NoError(r.t, pod.Add())
	return pod
}

// awaitProblem waits until the status lists a problem with these words, and sees the traffic go on.
func (r *rig) awaitProblem(words string) {
	r.t.Helper()
	must.Eventually(r.t, func() error {
		if problems := r.Status().Problems; !strings.Contains(strings.Join(problems, "\n"), words) {
			return fmt.Errorf("the problems are %q, want one with %q", problems, words)
		}
		return nil
	})
	r.traffic.Flow(r.t)
}

// awaitHealth waits until the daemon has no problem, enforces on the rig's pods and
// these others, has a record of each, and finds in the kernel just what should be there.
func (r *rig) awaitHealth(others ...string) {
	r.t.Helper()
	want := slices.Sorted(slices.Values(append(others, "client", "server", "untrusted")))
	must.Eventually(r.t, func() error {
		var names, veths []string
		for _, e := range r.Endpoints() {
			names, veths = append(names, e.Name), append(veths, e.Interfaces...)
		}
		problems, records := r.Status().Problems, r.records()
		if len(problems) > 0 || !slices.Equal(names, want) || len(records) != len(want) {
			return fmt.Errorf("the endpoints are %q, with %d records and the problems %q; want %q", names, len(records), problems, want)
		}
		if pins, _ := filepath.Glob(r.BPFDir + "/v1/links/*-pod-*"); len(pins) > 2*len(veths) {
			return fmt.Errorf("the veths %q have the pins %q", veths, pins)
		}
		if out := r.Ctl("verify"); out.Code != 0 {
			return fmt.Errorf("latchctl verify: %s", out)
		}
		return nil
	})
	r.traffic.Flow(r.t)
}

// expectRecovery is awaitHealth, and then a change that must reach the kernel.
func (r *rig) expectRecovery(others ...string) {
	r.t.Helper()
	r.awaitHealth(others...)
	r.traffic.Stop(r.t)
	r.untrusted.Relabel(lab.Labels{"app": "client"})
	r.client.Relabel(nil)
	lab.Expect(r.t, lab.Allow(r.untrusted, r.server, open...), lab.Deny(r.client, r.server, open...))
}

func (r *rig) records() []string {
	files, _ := filepath.Glob(r.RunDir + "/endpoints/*")
	return files
}

func dial(t *testing.T, socket string) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient("unix:"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	must.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func expectError(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want an error with %q", err, words)
	}
}

func (r *rig) awaitLog(words string) {
	r.t.Helper()
	must.Become(r.t, "the log said: "+words, func() bool { return strings.Contains(r.Daemon.Log(), words) })
}
