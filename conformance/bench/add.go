package main

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/version"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"

	"github.com/latch-policy/latch/api"
	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// measureAdd times each plugin of the chain ptp, latch, from its start to its
// exit. The node has IPv4 alone, which is when ptp is quickest.
func measureAdd(t lab.T) []row {
	policies, rounds, burst := size(1000, 10), size(41, 2), size(110, 5)
	l := lab.New(t)
	l.Write("cluster.yaml", addCluster(policies))
	node := l.AddNode(lab.NodeConfig{Families: []lab.Family{lab.IPv4}})
	// This pod keeps the shared rule set in the kernel.
	node.AddPod(lab.PodSpec{Name: "first", Labels: lab.Labels{"app": "server"}})

	kinds := []struct {
		name       string
		labels     lab.Labels
		busy       bool
		phase      corev1.PodPhase
		ptp, latch sample
	}{
		{name: "shared rule set", labels: lab.Labels{"app": "server"}},
		{name: "new rule set", labels: lab.Labels{"app": "server", "track": "canary"}, phase: corev1.PodPending},
		{name: "new rule set, a manifest without a status", labels: lab.Labels{"app": "server", "track": "canary"}},
		// The daemon does not expect a pod that already runs.
		{name: "new rule set, compiled during ADD", labels: lab.Labels{"app": "server", "track": "canary"}, phase: corev1.PodRunning},
		{name: "shared rule set, admin API saturated", labels: lab.Labels{"app": "server"}, busy: true},
	}
	for round := range rounds {
		for i := range kinds {
			kind := &kinds[(i+round)%len(kinds)]
			pod := node.NewPod(lab.PodSpec{Name: fmt.Sprint("pod-", round, "-", i), Labels: kind.labels})
			pod.Object.Status.Phase = kind.phase
			must.NoError(t, pod.WriteObject())
			settleForAdd(l)
			stop := func() {}
			if kind.busy {
				stop = saturateAdmin(t, node)
			}
			took, err := timedAdd(pod)
			stop()
			must.NoError(t, err)
			kind.ptp, kind.latch = append(kind.ptp, took["ptp"]), append(kind.latch, took["latch"])
			must.NoError(t, pod.Delete())
		}
	}
	var rows []row
	for _, kind := range kinds {
		ratio := kind.latch.over(kind.ptp)
		rows = append(rows, row{
			measure:  fmt.Sprintf("ADD under %d policies, %s, 1 = `ptp`'s own", policies, kind.name),
			latch:    fmt.Sprintf("%s, %.1f ms", ratio.spread(2), kind.latch.median()),
			baseline: kind.ptp.spread(1) + " ms",
			target:   atMost(ratio.median(), 1, ""),
		})
	}
	return append(rows, measureBurst(t, l, node, burst), measureIdle(t, node, burst))
}

// settleForAdd lets the daemon take in a pod's object, and the kernel finish with the
// last pod's namespace, which would hold up ptp.
func settleForAdd(l *lab.Lab) {
	l.Sync()
	time.Sleep(size(100*time.Millisecond, 0))
}

// saturateAdmin keeps many calls to Verify under way, which reads every map.
func saturateAdmin(t lab.T, node *lab.Node) (stop func()) {
	conn, err := grpc.NewClient("unix:"+api.AdminSocket(node.RunDir), grpc.WithTransportCredentials(insecure.NewCredentials()))
	must.NoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	verify := func() {
		if _, err := adminv1.NewAdminServiceClient(conn).Verify(ctx, &adminv1.VerifyRequest{}); err != nil && ctx.Err() == nil {
			t.Errorf("Verify: %v", err)
			cancel()
		}
	}
	verify()
	var callers sync.WaitGroup
	for range 16 {
		callers.Go(func() {
			for ctx.Err() == nil {
				verify()
			}
		})
	}
	return func() { cancel(); callers.Wait(); conn.Close() }
}

// measureIdle reads the daemon's CPU time over a whole round of its periodic jobs.
func measureIdle(t lab.T, node *lab.Node, pods int) row {
	time.Sleep(size(time.Second, 0))
	began, before := time.Now(), cpuSeconds(t, node.Daemon.Pid)
	time.Sleep(size(10*time.Second, 200*time.Millisecond))
	share := (cpuSeconds(t, node.Daemon.Pid) - before) / time.Since(began).Seconds()
	return row{measure: fmt.Sprintf("Idle daemon with %d pods", pods), latch: fmt.Sprintf("%.2f%% of a core", 100*share)}
}

// measureBurst starts pods all at once, with the plugin's default timeout.
func measureBurst(t lab.T, l *lab.Lab, node *lab.Node, count int) row {
	delete(node.Chain[1], "timeout")
	pods := make([]*lab.Pod, count)
	for i := range pods {
		pods[i] = node.NewPod(lab.PodSpec{Name: fmt.Sprint("burst-", i), Labels: lab.Labels{"app": "server"}})
	}
	settleForAdd(l)
	ptp, latch := make(sample, count), make(sample, count)
	var adding sync.WaitGroup
	var failed atomic.Int64
	for i, pod := range pods {
		adding.Go(func() {
			took, err := timedAdd(pod)
			ptp[i], latch[i] = took["ptp"], took["latch"]
			if err != nil {
				failed.Add(1)
				t.Logf("ADD %s: %v", pod.Name, err)
			}
		})
	}
	adding.Wait()
	if enforced := int(node.Status().Endpoints) - 1; enforced < count-int(failed.Load()) {
		t.Errorf("%d ADDs of %d failed, yet only %d pods are enforced", failed.Load(), count, enforced)
	}
	return row{
		measure:  fmt.Sprintf("ADD of %d pods at once", count),
		latch:    fmt.Sprintf("%d failed, %s ms", failed.Load(), latch.spread(0)),
		baseline: ptp.spread(0) + " ms",
		target:   atMost(float64(failed.Load()), 0, "failed"),
	}
}

// addCluster returns policies that select app=server, each of which admits
// another remote pod on another port. One more selects the canary alone.
func addCluster(policies int) string {
	const policy = `---
{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: admit-%d}, spec: {
  podSelector: {matchLabels: {%s}},
  ingress: [{from: [{podSelector: {matchLabels: {app: client-%[1]d}}}], ports: [{port: %[3]d}]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: client-%[1]d, labels: {app: client-%[1]d}},
  spec: {nodeName: elsewhere, containers: [{name: main, image: none}]}, status: {podIPs: [{ip: 10.128.%[4]d.%[5]d}]}}
`
	var text strings.Builder
	for i := range policies + 1 {
		subject := "app: server"
		if i == policies {
			subject = "track: canary"
		}
		fmt.Fprintf(&text, policy, i, subject, 10000+i, i/250, 1+i%250)
	}
	return text.String()
}

// timedAdd runs a pod's ADD, and returns the milliseconds that each plugin took.
func timedAdd(pod *lab.Pod) (map[string]float64, error) {
	clock := &pluginClock{took: map[string]float64{}}
	return clock.took, pod.Node.CNI(func(_ *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		cni := libcni.NewCNIConfigWithCacheDir([]string{lab.BinDir()}, filepath.Join(pod.Node.Dir, "cni-cache"), clock)
		_, err := cni.AddNetworkList(context.Background(), list, pod.Runtime)
		return err
	})
}

// pluginClock is libcni's own way to run plugins, timed.
type pluginClock struct {
	invoke.RawExec
	version.PluginDecoder
	took map[string]float64
}

func (c *pluginClock) ExecPlugin(ctx context.Context, path string, stdin []byte, environ []string) ([]byte, error) {
	began := time.Now()
	out, err := c.RawExec.ExecPlugin(ctx, path, stdin, environ)
	c.took[filepath.Base(path)] = time.Since(began).Seconds() * 1000
	return out, err
}
