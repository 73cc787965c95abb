package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/emptypb"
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
	etcd  *grpc.ClientConn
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
	p.admin = kubernetes.NewForConfigOrDie(config)
	p.etcd = must.Get(grpc.NewClient("passthrough:///"+strings.TrimPrefix(controlplane.EtcdURL, "http://"), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return config.Dial(ctx, "tcp", address) })))
	t.Cleanup(func() { p.etcd.Close() })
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

func (p *realPlane) write(object runtime.Object, deleted bool) time.Time {
	resource, name := bigcluster.Locate(object)
	// Any has the wire form of etcd's two requests: the key first, and then the value.
	method, request := "DeleteRange", &anypb.Any{TypeUrl: "/registry/" + strings.Replace(resource, "nodes", "minions", 1) + "/" + name}
	if !deleted {
		method, request.Value = "Put", bigcluster.Protobuf(object)
	}
	sent := time.Now()
	if err := p.etcd.Invoke(context.Background(), "/etcdserverpb.KV/"+method, request, &emptypb.Empty{}); err != nil {
		p.t.Errorf("write to etcd: %v", err)
	}
	return sent
}

// load stores all but the local pods.
func (p *realPlane) load(cluster *bigcluster.Cluster) {
	var writes errgroup.Group
	writes.SetLimit(64)
	cluster.Objects(func(object runtime.Object) {
		if pod, ok := object.(*corev1.Pod); !ok || pod.Spec.NodeName != bigcluster.LocalNode {
			writes.Go(func() error { p.write(object, false); return nil })
		}
	})
	_ = writes.Wait()
}
