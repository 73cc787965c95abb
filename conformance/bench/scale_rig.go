package main

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/latch-policy/latch/api"
	cniv1 "github.com/latch-policy/latch/api/cni/v1"
	"github.com/latch-policy/latch/conformance/internal/bigcluster"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// A rig is one real node in a made-up cluster.
type rig struct {
	t       lab.T
	cluster *bigcluster.Cluster
	lab     *lab.Lab
	node    *lab.Node
	// write changes the cluster, and returns when the change set out.
	write func(object runtime.Object, deleted bool) time.Time

	maps  *policyMaps
	pods  []*lab.Pod // follows cluster.Locals
	veths []int      // likewise

	mu      sync.Mutex // protects cluster
	version int        // of the policy last edited
}

func newRig(t lab.T, l *lab.Lab, size bigcluster.Size) *rig {
	node := l.AddNode(lab.NodeConfig{
		Name: bigcluster.LocalNode, Families: []lab.Family{lab.IPv4}, NoDaemon: true,
		Flags: []string{"--trusted-resolvers", resolverAddr.String()},
	})
	return &rig{t: t, cluster: bigcluster.New(size), lab: l, node: node}
}

// launch starts a node's daemon, and returns when it could first serve an ADD.
func launch(t lab.T, node *lab.Node, flags ...string) (began, ready time.Time) {
	lab.Build(t, lab.Latchd)
	lab.Build(t, lab.Latchctl) // not in the middle of a measurement
	lab.Build(t, lab.Latch)
	began = time.Now()
	node.Launch(flags...)
	for {
		conn, err := grpc.NewClient("unix:"+api.CNISocket(node.RunDir), grpc.WithTransportCredentials(insecure.NewCredentials()))
		must.NoError(t, err)
		_, err = cniv1.NewCNIServiceClient(conn).Status(context.Background(), &cniv1.StatusRequest{})
		conn.Close()
		if err == nil {
			return began, time.Now()
		}
		if node.Daemon.Exited() || time.Since(began) > 10*must.Patience() {
			t.Fatalf("latchd is not ready: %v", err)
		}
		time.Sleep(25 * time.Millisecond)
	}
}

// addPods starts the local pods, and returns the milliseconds that Latch's part of each ADD took.
// If lead is not zero, each pod is stored that long before its ADD.
func (r *rig) addPods(lead time.Duration) (took sample) {
	r.maps = openPolicyMaps(r.t, r.node)
	for _, local := range r.cluster.Locals {
		object := local.Object()
		pod, err := r.node.NewSandbox(lab.PodSpec{Namespace: object.Namespace, Name: object.Name})
		must.NoError(r.t, err)
		pod.Runtime.Args = [][2]string{
			{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", object.Namespace}, {"K8S_POD_NAME", object.Name}, {"K8S_POD_UID", string(object.UID)},
		}
		if lead > 0 {
			time.Sleep(time.Until(r.write(object, false).Add(lead)))
		}
		steps, err := timedAdd(pod)
		must.NoError(r.t, err)
		took = append(took, steps["latch"])
		r.pods, r.veths = append(r.pods, pod), append(r.veths, pod.HostVeth().Attrs().Index)
	}
	return took
}

// churn replaces remote pods for as long as during runs. It returns how many
// changes it made, and the milliseconds that those which move an address took.
func (r *rig) churn(during func()) (changes int, took sample) {
	expect, finish := r.maps.watchArrivals()
	stop := make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		var moving sync.Map
		for began := time.Now(); ; {
			r.mu.Lock()
			steps := r.cluster.Replace()
			r.mu.Unlock()
			for _, step := range steps {
				time.Sleep(time.Until(began.Add(time.Duration(changes) * time.Second / changesPerSecond)))
				// If an address came and went before the daemon looked, neither would ever show.
				for _, busy := moving.Load(step.Moves); busy; _, busy = moving.Load(step.Moves) {
					time.Sleep(time.Millisecond)
				}
				sent := r.write(step.Object, step.Deleted)
				changes++
				if step.Moves != (netip.Addr{}) {
					moving.Store(step.Moves, true)
					expect <- arrival{sent, r.maps.owned(step.Moves, !step.Deleted), func(ms float64) {
						took = append(took, ms)
						moving.Delete(step.Moves)
					}}
				}
			}
			select {
			case <-stop:
				return
			default:
			}
		}
	})
	func() {
		defer wg.Wait()
		defer close(stop)
		during()
	}()
	must.NoError(r.t, finish())
	return changes, took
}

// edit writes policies one at a time, each for another local pod or always for
// the first, and returns the milliseconds until that pod had other rules.
func (r *rig) edit(count int, spread bool, policy func(pod *bigcluster.Pod, version int) runtime.Object) (took sample) {
	for n := range count {
		if !spread {
			n = 0
		}
		took = append(took, r.editOne(n%len(r.veths), policy))
		time.Sleep(size(50*time.Millisecond, 0))
	}
	return took
}

// editOne does so for the local pod with index n.
func (r *rig) editOne(n int, policy func(pod *bigcluster.Pod, version int) runtime.Object) (took float64) {
	r.mu.Lock()
	r.version++
	object := policy(r.cluster.Locals[n], r.version)
	r.mu.Unlock()
	expect, finish := r.maps.watchArrivals()
	changed := r.maps.reruled(r.veths[n])
	expect <- arrival{r.write(object, false), changed, func(ms float64) { took = ms }}
	must.NoError(r.t, finish())
	return took
}

// minCommitInterval is the daemon's, which follows a costly commit, and a margin.
const minCommitInterval = 1100 * time.Millisecond

// settle returns once a policy would be committed at once. Status waits for the last commit, but not for the interval after it.
func (r *rig) settle() {
	r.node.Status()
	time.Sleep(size(minCommitInterval, 0))
}

func broad(pod *bigcluster.Pod, version int) runtime.Object { return bigcluster.Broad(pod, version) }

func (r *rig) editPolicies(count int) sample {
	return r.edit(count, true, func(pod *bigcluster.Pod, version int) runtime.Object { return r.cluster.Edit(pod, version) })
}

// check fails unless the kernel holds all that it should, and nothing was refused.
func (r *rig) check() {
	if out := r.node.Ctl("verify"); out.Code != 0 {
		r.t.Fatalf("latchctl verify: %.2000s", out)
	}
	if status := r.node.Status(); len(status.Problems)+len(status.Source.Problems) > 0 || int(status.Endpoints) != len(r.pods) {
		r.t.Fatalf("latchctl status: %+v", status)
	}
}

func latency(s sample) string {
	return fmt.Sprintf("median %.1f ms, p99 %.1f ms, of %d", s.median(), s.quantile(0.99), len(s))
}
