package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/latch-policy/latch/conformance/internal/bigcluster"
	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// realPlane is a kube-apiserver with its watch cache. Objects go straight into
// its etcd, so that the cost of admitting them does not drown that of its watchers.
type realPlane struct {
	*controlplane.ControlPlane
	t                 lab.T
	host              *lab.Host
	etcd              *http.Client
	kubeconfig, audit string
	links             int
}

var planeAddr = netip.MustParsePrefix("192.168.200.1/32")

const auditPolicy = `{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["ResponseStarted", "ResponseComplete"],
"rules": [{"level": "Metadata", "users": ["latchd"]}]}`

func startPlane(t lab.T, l *lab.Lab) *realPlane {
	p := &realPlane{t: t, host: l.NewHost("control-plane"), audit: filepath.Join(l.Dir, "audit.log")}
	must.NoError(t, p.host.AddAddr("lo", planeAddr))
	must.NoError(t, os.WriteFile(p.audit+".json", []byte(auditPolicy), 0o600))
	var err error
	p.ControlPlane, err = controlplane.Start(controlplane.Options{
		Dir: filepath.Join(l.Dir, "control-plane"), Address: planeAddr.Addr(), Enter: p.host.Do, Authorization: "AlwaysAllow",
		Flags: []string{"--audit-policy-file=" + p.audit + ".json", "--audit-log-path=" + p.audit},
	})
	must.NoError(t, err)
	t.Cleanup(p.Stop)
	p.kubeconfig, err = p.Kubeconfig("latchd")
	must.NoError(t, err)
	config, err := p.Config("admin")
	must.NoError(t, err)
	p.etcd = &http.Client{Transport: &http.Transport{DialContext: config.Dial}}
	return p
}

func (p *realPlane) connect(node *lab.Node) {
	p.links++
	addr := func(host int) netip.Prefix {
		return netip.MustParsePrefix(fmt.Sprintf("172.30.%d.%d/24", p.links, host))
	}
	must.NoError(p.t, lab.Veth(node, "api", p.host, node.Name))
	must.NoError(p.t, p.host.AddAddr(node.Name, addr(1)))
	must.NoError(p.t, node.AddAddr("api", addr(2)))
	must.NoError(p.t, node.AddRoute(planeAddr, addr(1).Addr()))
	node.Kubeconfig = p.kubeconfig
}

// etcdOperation is one step of a transaction, in the JSON of etcd's gateway.
type etcdOperation map[string]map[string][]byte

func operationFor(object runtime.Object, deleted bool) etcdOperation {
	resource, name := bigcluster.Locate(object)
	key := []byte("/registry/" + strings.Replace(resource, "nodes", "minions", 1) + "/" + name)
	if deleted {
		return etcdOperation{"request_delete_range": {"key": key}}
	}
	return etcdOperation{"request_put": {"key": key, "value": bigcluster.Protobuf(object)}}
}

func (p *realPlane) store(operations ...etcdOperation) time.Time {
	body, _ := json.Marshal(map[string][]etcdOperation{"success": operations})
	sent := time.Now()
	response, err := p.etcd.Post(controlplane.EtcdURL+"/v3/kv/txn", "application/json", bytes.NewReader(body))
	must.NoError(p.t, err)
	defer response.Body.Close()
	if text, _ := io.ReadAll(response.Body); response.StatusCode != http.StatusOK {
		p.t.Fatalf("write to etcd: %s", text)
	}
	return sent
}

func (p *realPlane) load(cluster *bigcluster.Cluster) {
	var batch []etcdOperation
	cluster.Objects(func(object runtime.Object) {
		batch = append(batch, operationFor(object, false))
		if len(batch) == 100 {
			p.store(batch...)
			batch = nil
		}
	})
	p.store(batch...)
}

// requests returns how many the daemons have made, and how many of those were for a page of pods.
func (p *realPlane) requests() (all, pages int) {
	log, err := os.ReadFile(p.audit)
	must.NoError(p.t, err)
	return bytes.Count(log, []byte("\n")), bytes.Count(log, []byte("pods?limit=500"))
}

// podStartURI matches the reads that precede a pod's start, and the write of its condition.
var podStartURI = regexp.MustCompile(`"requestURI":"[^"]*(/namespaces/|/namespaces\?fieldSelector|/clusternetworkpolicies)`)

func (p *realPlane) podStartRequests() int {
	log, err := os.ReadFile(p.audit)
	must.NoError(p.t, err)
	return len(podStartURI.FindAllIndex(log, -1))
}

// watchPods follows pods as a daemon does, on a connection of its own, until t ends.
// It decodes nothing, so that a small machine can run enough to stand out from the server's own work.
func (p *realPlane) watchPods(t lab.T) {
	config, err := p.Config("admin")
	must.NoError(t, err)
	config.ContentType = runtime.ContentTypeProtobuf
	client, err := corev1.NewForConfig(config)
	must.NoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(cancel)
	now, err := client.Pods("").List(ctx, metav1.ListOptions{Limit: 1})
	must.NoError(t, err)
	stream, err := client.RESTClient().Get().Resource("pods").Param("watch", "true").Param("resourceVersion", now.ResourceVersion).Stream(ctx)
	must.NoError(t, err)
	go func() {
		defer stream.Close()
		if _, err := io.Copy(io.Discard, stream); ctx.Err() == nil {
			t.Errorf("a watch ended early: %v", err)
		}
	}()
}

func receivedBytes(t lab.T, node *lab.Node) (count float64) {
	must.NoError(t, node.Link("api", func(link netlink.Link) error { count = float64(link.Attrs().Statistics.RxBytes); return nil }))
	return count
}

// apiServerRows feed a tenth of full size through a real API server. What a change costs it
// for one daemon is the difference that many more watches make, divided by their number.
func apiServerRows(t lab.T) []row {
	l := lab.New(t)
	r, plane := newRig(t, l, tenthSize()), startPlane(t, l)
	r.write = func(object runtime.Object, deleted bool) time.Time { return plane.store(operationFor(object, deleted)) }
	plane.load(r.cluster)
	serverCPU := func() float64 { return cpuSeconds(t, plane.APIServerPid()) }
	plane.connect(r.node)
	began, ready := launch(t, r.node)
	startBytes := receivedBytes(t, r.node)
	_, pages := plane.requests()
	listed := "streamed"
	if pages > 0 {
		listed = "in pages, since this etcd is too old to stream"
	}
	adds := r.addPods()
	requestsPerPod := float64(plane.podStartRequests()) / float64(len(adds))
	period := size(8*time.Second, 200*time.Millisecond)
	f, pods := r.steady(period)
	var policies sample
	r.churn(func() { policies = r.editPolicies(size(100, 2)) })

	var changeCPU, changeBytes, startCPU, startRequests sample
	perChange := func() float64 {
		cpu, received := serverCPU(), receivedBytes(t, r.node)
		changes, _ := r.churn(func() { time.Sleep(period / 2) })
		changeBytes = append(changeBytes, (receivedBytes(t, r.node)-received)/float64(changes))
		return 1e6 * (serverCPU() - cpu) / float64(changes)
	}
	since := time.Now()
	requestsBefore, _ := plane.requests()
	for watches := size(32, 2); len(changeCPU) < size(7, 1); {
		alone := perChange()
		lab.Scope(t, func(t lab.T) {
			for range watches {
				plane.watchPods(t)
			}
			changeCPU = append(changeCPU, (perChange()-alone)/float64(watches))
		})
	}
	requests, _ := plane.requests()
	requestRate := float64(requests-requestsBefore) / time.Since(since).Seconds()
	other := l.AddNode(lab.NodeConfig{NoDaemon: true})
	plane.connect(other)
	for range size(9, 1) {
		before := serverCPU()
		requestsBefore, _ := plane.requests()
		launch(t, other)
		requests, _ := plane.requests()
		startRequests = append(startRequests, float64(requests-requestsBefore))
		startCPU = append(startCPU, serverCPU()-before)
		other.Stop()
	}
	r.check()

	const nodes = 5000
	return []row{
		{measure: "A tenth through kube-apiserver: etcd write to kernel, a pod", latch: latency(pods)},
		{measure: "The same, a policy", latch: latency(policies)},
		{measure: "The same, cold start and memory", latch: fmt.Sprintf("%.1f s, %s; %s", ready.Sub(began).Seconds(), listed, f.memory())},
		{measure: "One daemon's start costs the API server", latch: fmt.Sprintf("%s s of CPU, %.0f MB, %.0f requests", startCPU.spread(2), startBytes/1e6, startRequests.median())},
		{measure: fmt.Sprintf("Each of %d pods that start together costs it", len(adds)), latch: fmt.Sprintf("%.1f requests", requestsPerPod)},
		{measure: "One daemon costs it, for each pod change", latch: fmt.Sprintf("%s µs of CPU, %.1f kB; and %.2f requests a second", changeCPU.spread(0), changeBytes.median()/1e3, requestRate)},
		{measure: "So 5,000 nodes at 500 changes a second cost it", latch: fmt.Sprintf("%.0f cores, %.0f Gbit/s",
			nodes*changesPerSecond*changeCPU.median()/1e6, nodes*changesPerSecond*changeBytes.median()*8/1e9)},
	}
}
