package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"path/filepath"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"

	"github.com/latch-policy/latch/conformance/internal/bigcluster"
	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// realPlane is a kube-apiserver with its watch cache. Objects go straight into
// its etcd, so that the cost of admitting them does not drown that of its watchers.
type realPlane struct {
	*controlplane.ControlPlane
	t     lab.T
	host  *lab.Host
	etcd  *http.Client
	admin *kubernetes.Clientset
	links int
}

var planeAddr = netip.MustParsePrefix("192.168.200.1/32")

func startPlane(t lab.T, l *lab.Lab) *realPlane {
	p := &realPlane{t: t, host: l.NewHost("control-plane")}
	must.NoError(t, errors.Join(p.host.AddAddr("lo", planeAddr), p.host.Sysctl("net/ipv4/ip_forward=1")))
	var err error
	p.ControlPlane, err = controlplane.Start(controlplane.Options{Dir: filepath.Join(l.Dir, "control-plane"), Address: planeAddr.Addr(), Enter: p.host.Do})
	must.NoError(t, err)
	t.Cleanup(p.Stop)
	must.NoError(t, p.InstallChartObjects())
	config := must.Get(p.Config("admin", controlplane.Masters))
	config.QPS = -1
	p.admin, p.etcd = kubernetes.NewForConfigOrDie(config), &http.Client{Transport: &http.Transport{DialContext: config.Dial}}
	return p
}

// kubeconfigOf has the rights that the chart gives to a service account.
func (p *realPlane) kubeconfigOf(account string) string {
	return must.Get(p.Kubeconfig("system:serviceaccount:kube-system:"+account, "system:serviceaccounts", "system:serviceaccounts:kube-system"))
}

// connect gives a host the link "api", which leads to the API server and to the other such hosts, and returns its address.
func (p *realPlane) connect(host *lab.Host) netip.Addr {
	p.links++
	addr := func(n int) netip.Prefix { return netip.MustParsePrefix(fmt.Sprintf("172.30.%d.%d/24", p.links, n)) }
	must.NoError(p.t, lab.Veth(host, "api", p.host, host.Name))
	must.NoError(p.t, errors.Join(p.host.AddAddr(host.Name, addr(1)), host.AddAddr("api", addr(2)),
		host.AddRoute(planeAddr, addr(1).Addr()), host.AddRoute(netip.MustParsePrefix("172.30.0.0/16"), addr(1).Addr())))
	return addr(2).Addr()
}

func receivedBytes(t lab.T, host *lab.Host) (count float64) {
	must.NoError(t, host.Link("api", func(link netlink.Link) error { count = float64(link.Attrs().Statistics.RxBytes); return nil }))
	return count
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

func (p *realPlane) write(object runtime.Object, deleted bool) time.Time {
	return p.store(operationFor(object, deleted))
}

// load stores all but the local pods.
func (p *realPlane) load(cluster *bigcluster.Cluster) {
	var batch []etcdOperation
	cluster.Objects(func(object runtime.Object) {
		if pod, ok := object.(*corev1.Pod); !ok || pod.Spec.NodeName != bigcluster.LocalNode {
			batch = append(batch, operationFor(object, false))
		}
		if len(batch) == 100 {
			p.store(batch...)
			batch = nil
		}
	})
	p.store(batch...)
}
