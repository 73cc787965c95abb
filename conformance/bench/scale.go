package main

import (
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/latch-policy/latch/conformance/internal/bigcluster"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

var tinyCluster = bigcluster.Size{Pods: 300, Namespaces: 10, Nodes: 10, Policies: 20, Local: 3}

func fullSize() bigcluster.Size {
	return size(bigcluster.Size{Pods: 150_000, Namespaces: 5000, Nodes: 5000, Policies: 10_000, Local: 110}, tinyCluster)
}

// tenthSize has as full a node, and as many changes a second, as fullSize.
func tenthSize() bigcluster.Size {
	return size(bigcluster.Size{Pods: 15_000, Namespaces: 500, Nodes: 500, Policies: 1000, Local: 110}, tinyCluster)
}

// standIn returns a rig whose daemon has yet to start, and the server that it will follow.
func standIn(t lab.T, s bigcluster.Size) (*rig, *bigcluster.Server) {
	r := newRig(t, lab.New(t), s)
	server := serve(t, r.node)
	r.write = server.Write
	r.cluster.Objects(func(object runtime.Object) { r.write(object, false) })
	for _, policy := range bigcluster.ClusterPolicies(0) {
		r.write(policy, false)
	}
	return r, server
}

// serve gives a node a kubeconfig for an empty stand-in of the API server.
func serve(t lab.T, node *lab.Node) *bigcluster.Server {
	server := bigcluster.NewServer()
	https := &httptest.Server{Config: &http.Server{Handler: server}, EnableHTTP2: true}
	must.NoError(t, node.Do(func() (err error) { https.Listener, err = net.Listen("tcp", "127.0.0.1:0"); return err }))
	https.StartTLS()
	t.Cleanup(func() { https.Config.Close() })
	node.Kubeconfig = filepath.Join(node.Dir, "kubeconfig")
	authority := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: https.Certificate().Raw})
	must.NoError(t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"lab": {Server: https.URL, CertificateAuthorityData: authority}},
		Contexts: map[string]*clientcmdapi.Context{"lab": {Cluster: "lab"}}, CurrentContext: "lab",
	}, node.Kubeconfig))
	return server
}

// footprint is a daemon's memory, in MiB, and its CPU time while pods change.
type footprint struct {
	resident, peak, maps float64
	busy, perChange      float64 // in percent of a core, and in microseconds
}

// steady lets pods change for a while. Resident memory is the most seen meanwhile.
func (r *rig) steady(duration time.Duration) (f footprint, took sample) {
	pid := r.node.Daemon.Pid
	before, began := cpuSeconds(r.t, pid), time.Now()
	changes, took := r.churn(func() {
		for ; time.Since(began) < duration; time.Sleep(100 * time.Millisecond) {
			f.resident = max(f.resident, statusMebibytes(r.t, pid, "VmRSS"))
		}
	})
	used := cpuSeconds(r.t, pid) - before
	f.busy, f.perChange = 100*used/time.Since(began).Seconds(), 1e6*used/float64(changes)
	f.peak, f.maps = statusMebibytes(r.t, pid, "VmHWM"), mapMebibytes(r.t, pid)
	return f, took
}

func (f footprint) memory() string {
	return fmt.Sprintf("%.0f MiB, at most %.0f; maps %.0f", f.resident, f.peak, f.maps)
}

func memoryRows(t lab.T) (rows []row) {
	lab.Scope(t, func(t lab.T) {
		empty := mapMebibytes(t, lab.New(t).AddNode(lab.NodeConfig{}).Daemon.Pid)
		rows = append(rows, row{measure: "All maps at their default sizes, empty", latch: fmt.Sprintf("%.0f MiB", empty), target: atMost(empty, 64, "MiB")})
	})
	for _, c := range []struct {
		name  string
		size  bigcluster.Size
		limit float64
	}{
		{"500 pods and 50 policies", bigcluster.Size{Pods: 500, Namespaces: 25, Nodes: 20, Policies: 50, Local: 30}, 40},
		{"50,000 pods and 500 policies", bigcluster.Size{Pods: 50_000, Namespaces: 1700, Nodes: 1700, Policies: 500, Local: 110}, 100},
	} {
		lab.Scope(t, func(t lab.T) {
			r, _ := standIn(t, size(c.size, tinyCluster))
			launch(t, r.node)
			r.addPods(0)
			f, _ := r.steady(size(20*time.Second, 200*time.Millisecond))
			r.check()
			rows = append(rows, row{measure: "Resident memory under churn, " + c.name, latch: f.memory(), target: atMost(f.resident, c.limit, "MiB")})
		})
	}
	return rows
}

// scaleFigures are what one size of cluster costs.
type scaleFigures struct {
	footprint
	// These are in seconds: from launch, and from the last object. Then the CPU time of the first.
	start, afterList, restart, startCPU float64
	idle                                float64 // percent of a core
	// These are in milliseconds.
	add, addBesideEnormous                      sample
	pod, policy, clusterPolicy, broad, enormous sample
	beside                                      besideCommits
}

func measureScale(t lab.T, s bigcluster.Size) (f scaleFigures) {
	r, server := standIn(t, s)
	began, ready := launch(t, r.node)
	f.start, f.afterList, f.startCPU = ready.Sub(began).Seconds(), ready.Sub(server.Listed()).Seconds(), cpuSeconds(t, r.node.Daemon.Pid)
	f.add = r.addPods(0)

	quiet, before := size(10*time.Second, 100*time.Millisecond), cpuSeconds(t, r.node.Daemon.Pid)
	time.Sleep(quiet)
	f.idle = 100 * (cpuSeconds(t, r.node.Daemon.Pid) - before) / quiet.Seconds()

	f.footprint, f.pod = r.steady(size(30*time.Second, 200*time.Millisecond))
	r.churn(func() {
		f.policy = r.editPolicies(size(300, 3))
		r.settle()
		f.clusterPolicy = r.edit(size(50, 2), false, func(_ *bigcluster.Pod, version int) runtime.Object {
			return bigcluster.ClusterPolicies(version)[0]
		})
		for range size(10, 2) {
			r.settle()
			f.broad = append(f.broad, r.editOne(0, broad))
		}
		f.beside = r.probeBesideCommits()
	})
	r.check()
	f.enormous, f.addBesideEnormous = r.addBesideEnormous()

	r.node.Stop()
	began, ready = launch(t, r.node)
	f.restart = ready.Sub(began).Seconds()
	r.check()
	return f
}

// addBesideEnormous times another tenant's ADDs while a policy that is far too large is rewritten without pause.
func (r *rig) addBesideEnormous() (refusals, adds sample) {
	tenant := r.cluster.Locals[0]
	other := r.pods[slices.IndexFunc(r.cluster.Locals, func(p *bigcluster.Pod) bool { return p.Object().Namespace != tenant.Object().Namespace })]
	for range size(5, 1) {
		// One refused version has the same rules as the next, so a small one goes between.
		r.editPolicies(1)
		r.settle()
		refusals = append(refusals, r.editOne(0, func(pod *bigcluster.Pod, version int) runtime.Object { return bigcluster.Enormous(pod, version) }))
	}
	stop := make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		for version := 0; ; version++ {
			select {
			case <-stop:
				r.write(bigcluster.Enormous(tenant, 0), true)
				return
			case <-time.After(100 * time.Millisecond):
				r.write(bigcluster.Enormous(tenant, version), false)
			}
		}
	})
	defer wg.Wait()
	defer close(stop)
	for range size(40, 2) {
		must.NoError(r.t, other.Del())
		adds = append(adds, must.Get(timedAdd(other))["latch"])
	}
	return refusals, adds
}

// scaleRows have full size as Latch's figure, and a tenth of it as the baseline.
func scaleRows(t lab.T) []row {
	var tenth, full scaleFigures
	lab.Scope(t, func(t lab.T) { tenth = measureScale(t, tenthSize()) })
	lab.Scope(t, func(t lab.T) { full = measureScale(t, fullSize()) })
	if t.Failed() {
		return nil
	}
	both := func(measure string, goal target, figure func(scaleFigures) string) row {
		return row{measure: measure, latch: figure(full), baseline: "a tenth: " + figure(tenth), target: goal}
	}
	growth := []float64{full.resident / tenth.resident, full.startCPU / tenth.startCPU, full.perChange / tenth.perChange}
	return []row{
		both("Watch event to kernel, a pod", atMost(full.pod.quantile(0.99), 10, "ms"), func(f scaleFigures) string { return latency(f.pod) }),
		both("Watch event to kernel, a local pod's policy with new selectors", atMost(full.policy.quantile(0.99), 50, "ms"), func(f scaleFigures) string { return latency(f.policy) }),
		both("The same, a cluster policy for every pod", atMost(full.clusterPolicy.quantile(0.99), 50, "ms"), func(f scaleFigures) string { return latency(f.clusterPolicy) }),
		both("The same, a selector for a third of all pods comes or goes", atMost(full.broad.quantile(0.99), 50, "ms"), func(f scaleFigures) string { return latency(f.broad) }),
		both("The same, an enormous policy is refused", target{}, func(f scaleFigures) string { return latency(f.enormous) }),
		both("During a commit for a third of all pods: resolve under a domain rule, then connect", target{}, func(f scaleFigures) string {
			return f.beside.describe(f.beside.during.lookups, f.beside.rest.lookups)
		}),
		both("The same, an admin read (endpoints or explain)", target{}, func(f scaleFigures) string {
			return f.beside.describe(f.beside.during.reads, f.beside.rest.reads)
		}),
		both("The plugin's ADD", target{}, func(f scaleFigures) string { return latency(f.add) }),
		both("The same, while another tenant keeps rewriting an enormous policy", target{}, func(f scaleFigures) string { return latency(f.addBesideEnormous) }),
		both("Cold start", atMost(full.afterList, 10, "s after the last object"), func(f scaleFigures) string {
			return fmt.Sprintf("%.1f s after the last object, %.1f s in all; restart %.1f s", f.afterList, f.start, f.restart)
		}),
		both("Resident memory under churn", target{}, scaleFigures.memory),
		both("Daemon CPU, of one core", target{}, func(f scaleFigures) string {
			return fmt.Sprintf("%.1f%% idle, %.1f%% under churn; %.0f µs a change", f.idle, f.busy, f.perChange)
		}),
		{
			measure: "Growth from a tenth to full size", target: atMost(slices.Max(growth), 10, "times"),
			latch: fmt.Sprintf("memory %.1f, CPU to start %.1f, CPU a change %.1f", growth[0], growth[1], growth[2]),
		},
	}
}
