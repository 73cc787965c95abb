//go:build e2e

package apiserver

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/latch-policy/latch/api"
	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

var (
	chaosSeed   = flag.Uint64("hub.seed", 1, "the seed of the faults and changes that the hub's replicas meet")
	chaosRounds = flag.Int("hub.rounds", 6, "how many faults they meet")
)

// modelOf returns a daemon's model, less what only its own node knows.
func modelOf(t *testing.T, node *lab.Node) *adminv1.Model {
	conn := must.Get(grpc.NewClient("unix://"+api.AdminSocket(node.RunDir), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer conn.Close()
	response, err := adminv1.NewAdminServiceClient(conn).GetModel(t.Context(), &adminv1.GetModelRequest{})
	must.NoError(t, err)
	response.Model.Sandboxes = nil
	for _, n := range response.Model.Nodes {
		n.LocalAddresses = nil
	}
	return response.Model
}

func awaitSameModel(t *testing.T, direct *lab.Node, fed ...*lab.Node) {
	t.Helper()
	for _, node := range fed {
		must.Eventually(t, func() error {
			if got, want := modelOf(t, node), modelOf(t, direct); !proto.Equal(got, want) {
				lines := strings.Split(prototext.Format(want), "\n")
				extra := slices.DeleteFunc(strings.Split(prototext.Format(got), "\n"), func(line string) bool { return slices.Contains(lines, line) })
				return fmt.Errorf("%s has %d pods, %d policies and %d Services, and a direct watch %d, %d and %d; only it has %q", node.Name,
					len(got.Pods), len(got.Policies), len(got.Services), len(want.Pods), len(want.Policies), len(want.Services), extra)
			}
			return nil
		})
	}
}

// churn makes one random change to an object that decides nothing for the test's own pods.
func churn(t *testing.T, random *rand.Rand, namespace string, nodes []*lab.Node) {
	name, value := fmt.Sprint("n", random.IntN(6)), fmt.Sprint("v", random.IntN(100))
	meta := fmt.Sprintf(`metadata: {name: %s, labels: {churn: %s}}`, name, value)
	object := parse(t, namespace, []string{
		`{apiVersion: v1, kind: Pod, ` + meta + `, spec: {nodeName: ` + []string{"far", nodes[0].Name, nodes[1].Name}[random.IntN(3)] + `, containers: [{name: c, image: i}]}}`,
		`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, ` + meta + `, spec: {podSelector: {matchLabels: {churn: ` + value + `}}}}`,
		`{apiVersion: latch-policy.github.io/v1alpha1, kind: LatchNetworkPolicy, ` + meta + `, spec: {egress: [{to: [{service: {name: n` + value[1:2] + `}}]}]}}`,
		`{apiVersion: v1, kind: Service, ` + meta + `, spec: {clusterIP: None, selector: {churn: ` + value + `}, ports: [{port: 80}]}}`,
	}[random.IntN(7)%4])
	resource, ctx := resourceOf(object), t.Context()
	if random.IntN(3) == 0 || object.GetKind() == "Pod" {
		_ = resource.Delete(ctx, name, *metav1.NewDeleteOptions(0)) // it may not exist
	}
	switch random.IntN(5) {
	case 0:
	case 1:
		labelNamespace(t, namespace, "churn: "+value)
	default:
		put(t, object)
		if object.GetKind() == "Pod" {
			_, err := resource.Patch(ctx, name, types.MergePatchType, fmt.Appendf(nil, `{"status": {"podIP": "10.99.0.%s", "podIPs": null}}`, value[1:]), metav1.PatchOptions{}, "status")
			must.NoError(t, err)
		}
	}
}

func TestDaemonsMatchADirectWatchWhateverBefallsTheReplicas(t *testing.T) {
	l, shop, busy := lab.New(t), newNamespace(t), newNamespace(t)
	replicas := []*replica{startReplica(t, l, 0, "--rebalance-interval=3s"), startReplica(t, l, 1, "--rebalance-interval=3s")}
	fed, direct := []*lab.Node{startMember(t, l), startMember(t, l)}, newMember(t, l)
	direct.Start()
	admitToDB(t, shop, fromWeb)
	db, web, outsider := startPod(t, fed[0], shop, "db"), startPod(t, fed[1], shop, "web"), startPod(t, fed[1], shop, "outsider")
	expectSoon(t, lab.Allow(web, db, http80), lab.Deny(outsider, db, http80))
	traffic := lab.NewTraffic(t)
	traffic.KeepBusy(lab.Hold(t, web, db, lab.IPv4, http80))
	traffic.Allow(t, web, db, lab.UDP(80))
	traffic.Forbid(t, outsider, db, lab.UDP(80))

	random := rand.New(rand.NewPCG(*chaosSeed, 0))
	churnFor := func(d time.Duration) {
		for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
			churn(t, random, busy, fed)
		}
	}
	for round, first := 0, random.IntN(6); round < *chaosRounds; round++ {
		victims, fault := []*replica{replicas[round/2%2]}, (first+round)%6
		if fault >= 4 {
			victims = replicas
		}
		t.Logf("seed %d, round %d: fault %d befalls %d replicas", *chaosSeed, round, fault, len(victims))
		for _, r := range victims {
			switch fault {
			case 0, 4:
				r.stop(syscall.SIGKILL)
			case 1:
				r.stop(syscall.SIGTERM)
			case 2, 5:
				must.NoError(t, r.Signal(syscall.SIGSTOP))
			case 3:
				fed[round%2].Restart(hubService)
			}
		}
		churnFor(time.Duration(500+random.IntN(1000)) * time.Millisecond)
		// No ADD waits for the hub.
		late := startPod(t, fed[0], shop, fmt.Sprint("late", round))
		lab.Expect(t, lab.Deny(late, db, http80))
		awaitSameModel(t, direct, fed...)
		for _, r := range victims {
			if r.Process == nil {
				r.start()
			}
			must.NoError(t, r.Signal(syscall.SIGCONT))
		}
		churnFor(500 * time.Millisecond)
	}
	for _, node := range fed {
		awaitHub(t, node, nil)
	}
	// The number of changes depends on the machine's speed, and a model has only the Services that a policy names.
	must.Become(t, "the churn leaves Services and policies to compare", func() bool {
		churnFor(500 * time.Millisecond)
		awaitSameModel(t, direct, fed...)
		m := modelOf(t, fed[0])
		return len(m.Services) > 0 && len(m.Policies) >= 3
	})
	traffic.Stop(t)
}

func TestADaemonStartsWithoutAHubAndReturnsToIt(t *testing.T) {
	l, shop := lab.New(t), newNamespace(t)
	first, second := newReplica(t, l, 0, "--rebalance-interval=1s"), newReplica(t, l, 1, "--rebalance-interval=1s")
	node := newMember(t, l)
	proxy := interpose(t, node)
	node.Start(hubService)
	if problems := node.Status().Source.Problems; len(problems) != 1 || !strings.Contains(problems[0], "for lack of a hub") {
		t.Errorf("problems = %q, want one about the hub", problems)
	}
	first.start()
	awaitHub(t, node, first)
	awaitHealthy(t, node)

	// With the hub back, the daemon's own watches deliver nothing but its pods.
	db, web := startPod(t, node, shop, "db"), startPod(t, node, shop, "web")
	proxy.holdWatches(t, networkPolicies)
	admitToDB(t, shop, fromWeb)
	expectSoon(t, lab.Allow(web, db, http80), lab.Deny(web, db, http81))

	// A replica that comes back gets its share, and a daemon that moves needs no new copy of the pods.
	second.start()
	awaitHub(t, node, second)
	const wholePods = `latch_hub_feed_snapshots_total{kind="Pod"}`
	before := first.metric(wholePods)
	awaitHub(t, node, first)
	if after := first.metric(wholePods); after != before {
		t.Errorf("the replica has sent all pods %v times, and had %v", after, before)
	}
}

func TestADaemonLeavesAReplicaThatFallsBehind(t *testing.T) {
	l, shop := lab.New(t), newNamespace(t)
	lagging, sound := newReplica(t, l, 0), newReplica(t, l, 1)
	var proxy *proxy
	proxy, lagging.kubeconfig = newProxy(t, planeHost, hubUser)
	lagging.start()
	node := startMember(t, l)
	sound.start()
	awaitHub(t, node, lagging)

	// The replica cannot tell that its watch has stalled, but the daemon has seen a newer pod.
	release := proxy.holdWatches(t, pods)
	startPod(t, node, shop, "web")
	awaitHub(t, node, sound)
	sound.stop(syscall.SIGKILL)
	must.Become(t, "the daemon has fallen back", func() bool {
		source := node.Status().Source
		return source.StaleSince == "" && strings.Contains(fmt.Sprint(source.Problems), "this daemon has seen")
	})
	release()
	awaitHub(t, node, lagging)

	sound.start()
	defer proxy.cut()()
	awaitHub(t, node, sound)
}
