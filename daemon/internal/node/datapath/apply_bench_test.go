package datapath

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/internal/must"
)

// BenchmarkBroadSelector has a selector for a third of 150,000 pods come and go.
func BenchmarkBroadSelector(b *testing.B) {
	config := testConfig(b)
	config.MaxAddresses = DefaultConfig().MaxAddresses
	d, state := mustOpen(b, config), model.NewState()
	var pod *model.Pod
	for n := range 150_000 {
		pod = &model.Pod{
			Key:    model.Key{Namespace: fmt.Sprint("tenant-", n/30), Name: fmt.Sprint("pod-", n)},
			Labels: model.LabelsOf(labels.Set{"tier": fmt.Sprint(n % 3), "app": fmt.Sprint(n / 5)}),
			Claims: []model.Claim{{Addr: netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)})}},
		}
		state.Apply(model.Update{
			Pods:       map[model.Key]*model.Pod{pod.Key: pod},
			Namespaces: map[string]*model.Namespace{pod.Namespace: state.Namespace(pod.Namespace)},
		})
	}
	state.SetSandbox("local", &model.Sandbox{Pod: pod})
	compiler := compile.New(d.Salt(), d.RowBudget(), d.AddressRoom())
	must.NoError(b, d.Apply(compiler.Update(state)))

	third := &model.PodSelector{Namespaces: labels.Everything(), Pods: labels.Set{"tier": "0"}.AsSelector()}
	broad := &model.Policy{
		Key: pod.Key, Tier: model.TierNetworkPolicy, Subject: model.PodSelector{Namespace: pod.Namespace, Pods: labels.Everything()},
		Sides: [2]model.Side{{Isolates: true, Rules: []model.Rule{{Action: model.Accept, AnyPort: true, Peers: []model.Peer{{Pods: third}}}}}},
	}
	var compiling time.Duration
	for n := 0; b.Loop(); n++ {
		state.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{broad.ObjectID(): []*model.Policy{broad, nil}[n%2]}})
		began := time.Now()
		change := compiler.Update(state)
		compiling += time.Since(began)
		must.NoError(b, d.Apply(change))
	}
	b.ReportMetric(float64(compiling)/float64(b.N), "compile-ns/op")
}
