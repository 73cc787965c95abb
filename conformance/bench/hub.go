package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/metadata"

	"github.com/latch-policy/latch/conformance/internal/bigcluster"
	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// hubRig is a rig whose cluster is in a real API server.
type hubRig struct {
	*rig
	*fleet
}

func newHubRig(t lab.T, s bigcluster.Size) hubRig {
	l := lab.New(t)
	r, plane := newRig(t, l, s), startPlane(t, l)
	r.write, r.node.Kubeconfig = plane.write, plane.kubeconfigOf("latch")
	plane.connect(r.node.Host)
	plane.load(r.cluster)
	return hubRig{r, newFleet(t, l, plane)}
}

// load is what a second of the steady changes costs. CPU is in cores.
type load struct{ server, hub, bytes float64 }

// steadyLoad is the median of some periods with 500 pod changes and one policy change a second.
func (r hubRig) steadyLoad() load {
	t := r.rig.t
	read := func() (l load) {
		if r.hub != nil {
			l.hub = cpuSeconds(t, r.hub.Pid)
		}
		l.server, l.bytes = cpuSeconds(t, r.plane.APIServerPid()), receivedBytes(t, r.host)
		return l
	}
	var server, hub, bytes sample
	r.changing(changesPerSecond, func() {
		for range size(5, 1) {
			before, began := read(), time.Now()
			time.Sleep(size(4*time.Second, 300*time.Millisecond))
			after, took := read(), time.Since(began).Seconds()
			server, hub, bytes = append(server, (after.server-before.server)/took), append(hub, (after.hub-before.hub)/took), append(bytes, (after.bytes-before.bytes)/took)
		}
	})
	return load{server.median(), hub.median(), bytes.median()}
}

func (r hubRig) changing(perSecond int, during func()) {
	// The policy comes from a cluster of its own, which only this goroutine touches.
	edits := bigcluster.New(tinyCluster)
	began := time.Now()
	changes := churn(perSecond, r.cluster, r.write, func() {
		meanwhile(1, func(n int) { r.write(edits.Edit(edits.Locals[0], n), false) }, during)
	})
	if rate := float64(changes) / time.Since(began).Seconds(); rate < 0.9*float64(perSecond) && !*quick {
		r.rig.t.Logf("the machine managed only %.0f changes a second", rate)
	}
}

// delays returns the milliseconds by which each client had each pod change later than a direct watch.
func (r hubRig) delays(perSecond int) (all sample) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	pods := metadata.NewForConfigOrDie(must.Get(r.plane.Config("admin", controlplane.Masters))).Resource(schema.GroupVersionResource{Version: "v1", Resource: "pods"})
	watch := must.Get(pods.Watch(ctx, metav1.ListOptions{ResourceVersion: must.Get(pods.Namespace("none").List(ctx, metav1.ListOptions{})).ResourceVersion}))
	var direct []arrivalAt
	r.changing(perSecond, func() {
		for end := time.Now().Add(size(10*time.Second, 300*time.Millisecond)); time.Now().Before(end); {
			event := <-watch.ResultChan()
			direct = append(direct, arrivalAt{must.Get(strconv.ParseUint(event.Object.(metav1.Object).GetResourceVersion(), 10, 64)), time.Now()})
		}
		watch.Stop()
		time.Sleep(size(2*time.Second, 500*time.Millisecond))
	})
	r.fleet.mu.Lock()
	defer r.fleet.mu.Unlock()
	for _, heard := range r.heard {
		for _, change := range direct {
			i, _ := slices.BinarySearchFunc(heard, change.version, func(a arrivalAt, version uint64) int { return cmp.Compare(a.version, version) })
			if i == len(heard) {
				r.rig.t.Fatalf("a client never had version %d of the pods", change.version)
			}
			all = append(all, heard[i].at.Sub(change.at).Seconds()*1000)
		}
	}
	return all
}

// hubRows measure 1,000 nodes, and multiply that out to 5,000 with six replicas.
func hubRows(t lab.T) []row {
	const fullNodes, replicas, addsPerSecond = 5000, 6, 100
	s := tenthSize()
	s.Nodes = size(1000, s.Nodes)
	r := newHubRig(t, s)
	bare := r.steadyLoad()
	var perWatch load
	lab.Scope(t, func(t lab.T) {
		watches := size(32.0, 2)
		ctx, cancel := context.WithCancel(context.Background())
		t.Cleanup(cancel)
		for range int(watches) {
			stream, _ := r.watchPods(ctx, "")
			go func() { _, _ = io.Copy(io.Discard, stream) }()
		}
		watched := r.steadyLoad()
		perWatch = load{server: (watched.server - bare.server) / watches, bytes: watched.bytes / watches}
	})

	r.startHub()
	launch(t, r.node, "--hub="+r.address)
	serverCPU := func(during func()) (cpu, seconds float64) {
		before, began := cpuSeconds(t, r.plane.APIServerPid()), time.Now()
		during()
		return cpuSeconds(t, r.plane.APIServerPid()) - before, time.Since(began).Seconds()
	}
	// The lowest of a few, since the server may still be collecting garbage.
	var idle sample
	for range size(4, 1) {
		cpu, seconds := serverCPU(func() { time.Sleep(size(2*time.Second, 100*time.Millisecond)) })
		idle = append(idle, cpu/seconds)
	}
	var adds sample
	adding, seconds := serverCPU(func() { adds = r.addPods(100 * time.Millisecond) })
	addCores := addsPerSecond * (adding - slices.Min(idle)*seconds) / float64(len(adds))

	before, began := receivedBytes(t, r.node.Host), time.Now()
	alone := r.steadyLoad()
	changeBytes := (receivedBytes(t, r.node.Host) - before) / time.Since(began).Seconds() / changesPerSecond
	r.check()
	r.node.Stop()

	var few sample
	for n := range s.Nodes {
		r.join(t, bigcluster.NodeName(n), time.Duration(s.Nodes)*10*time.Millisecond)
		if n == s.Nodes/10 {
			few = r.delays(changesPerSecond)
		}
	}
	// With fewer changes a replica sends as many messages, and two cores can also carry the API server and the clients.
	all, delays := r.steadyLoad(), r.delays(changesPerSecond/10)
	// A difference below zero is noise.
	scaled := func(of func(load) float64) float64 {
		return replicas*max(of(alone)-of(bare), 0) + max(of(all)-of(alone), 0)*fullNodes/float64(s.Nodes)
	}
	cores, gigabits := scaled(func(l load) float64 { return l.server }), scaled(func(l load) float64 { return l.bytes })*8/1e9
	perCore := float64(s.Nodes) / all.hub
	return []row{
		{
			"API servers' CPU for watches and policy status, at 5,000 nodes",
			fmt.Sprintf("%.2f cores, from %.2f without Latch, %.2f with a replica, %.2f with 1,000 nodes", cores, bare.server, alone.server, all.server),
			fmt.Sprintf("without the hub %.0f", fullNodes*perWatch.server), atMost(cores, 2, "cores"),
		},
		{"The same for ADD's reads and its condition, 100 a second", fmt.Sprintf("%.2f cores", addCores), "", atMost(addCores, 2, "cores")},
		{"API servers' traffic, at 5,000 nodes", fmt.Sprintf("%.2f Gbit/s", gigabits), fmt.Sprintf("without the hub %.0f", fullNodes*perWatch.bytes*8/1e9), atMost(gigabits, 0.5, "Gbit/s")},
		{"Bytes to a daemon for one pod change", fmt.Sprintf("%.0f", changeBytes), fmt.Sprintf("without the hub %.0f", perWatch.bytes/changesPerSecond), atMost(changeBytes, 200, "")},
		{"Daemons for each hub core", fmt.Sprintf("%.0f; %.2f cores with one, %.2f with 1,000", perCore, alone.hub, all.hub), "", atLeast(perCore, 1000)},
		{
			"Delay that the hub adds, with 1,000 daemons and 50 changes a second", fmt.Sprintf("median %.0f ms, p99 %.0f", delays.median(), delays.quantile(0.99)),
			fmt.Sprintf("with 100 and 500: median %.0f ms, p99 %.0f", few.median(), few.quantile(0.99)), atMost(delays.quantile(0.99), 75, "ms"),
		},
		{"ADD of a pod seen pending, with a real API server", latency(adds), "", atMost(adds.quantile(0.99), 50, "ms")},
	}
}

// fullRows have the largest cluster in a real API server, with the hub and one daemon.
func fullRows(t lab.T) []row {
	// Left to itself, the API server would take more memory than a small machine has.
	must.NoError(t, os.Setenv("GOMEMLIMIT", "12GiB"))
	r := newHubRig(t, fullSize())
	must.NoError(t, os.Unsetenv("GOMEMLIMIT"))
	began := time.Now()
	r.startHub()
	hubStart := time.Since(began)
	began, ready := launch(t, r.node, "--hub="+r.address)
	megabytes := receivedBytes(t, r.node.Host) / 1e6
	r.addPods(time.Millisecond)
	f, _ := r.steady(size(30*time.Second, 200*time.Millisecond))
	r.check()
	r.node.Stop()
	return []row{
		{"A daemon's start at 150,000 pods, with the hub", fmt.Sprintf("%.1f MB, %.1f s", megabytes, ready.Sub(began).Seconds()), "", atMost(megabytes, 20, "MB")},
		{"Its memory and CPU under churn", fmt.Sprintf("%s; %.0f%% of a core", f.memory(), f.busy), "", atMost(f.resident, 120, "MiB")},
		{measure: "The hub's start and memory there", latch: fmt.Sprintf("%.0f s; %.0f MiB, at most %.0f",
			hubStart.Seconds(), statusMebibytes(t, r.hub.Pid, "VmRSS"), statusMebibytes(t, r.hub.Pid, "VmHWM"))},
	}
}
