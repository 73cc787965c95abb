package datapath

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/cluster"
	"github.com/latch-policy/latch/daemon/internal/compile"
)

// BenchmarkBroadSelector has a selector for a third of 150,000 pods come and go.
func BenchmarkBroadSelector(b *testing.B) {
	config := testConfig(b)
	config.MaxAddresses = DefaultConfig().MaxAddresses
	d, state := mustOpen(b, config), cluster.NewState()
	var pod *cluster.Pod
	for n := range 150_000 {
		pod = &cluster.Pod{
			Key:    cluster.Key{Namespace: fmt.Sprint("tenant-", n/30), Name: fmt.Sprint("pod-", n)},
			Labels: labels.Set{"tier": fmt.Sprint(n % 3), "app": fmt.Sprint(n / 5)},
			Claims: []cluster.Claim{{Addr: netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)})}},
		}
		state.Apply(cluster.Update{
			Pods:       map[cluster.Key]*cluster.Pod{pod.Key: pod},
			Namespaces: map[string]*cluster.Namespace{pod.Namespace: state.Namespace(pod.Namespace)},
		})
	}
	state.SetSandbox("local", &cluster.Sandbox{Pod: pod})
	compiler := compile.New(d.Salt(), d.RowBudget(), d.AddressRoom())
	must(b, d.Apply(compiler.Update(state)))

	third := &cluster.PodSelector{Namespaces: labels.Everything(), Pods: labels.Set{"tier": "0"}.AsSelector()}
	broad := &cluster.Policy{
		Key: pod.Key, Tier: cluster.TierNetworkPolicy, Subject: cluster.PodSelector{Namespace: pod.Namespace, Pods: labels.Everything()},
		Sides: [2]cluster.Side{{Isolates: true, Rules: []cluster.Rule{{Action: cluster.Accept, AnyPort: true, Peers: []cluster.Peer{{Pods: third}}}}}},
	}
	var compiling time.Duration
	for n := 0; b.Loop(); n++ {
		state.Apply(cluster.Update{Policies: map[cluster.Key]*cluster.Policy{broad.Key: []*cluster.Policy{broad, nil}[n%2]}})
		began := time.Now()
		change := compiler.Update(state)
		compiling += time.Since(began)
		must(b, d.Apply(change))
	}
	b.ReportMetric(float64(compiling)/float64(b.N), "compile-ns/op")
}
