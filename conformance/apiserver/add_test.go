//go:build e2e

package apiserver

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"testing"

	cnitypes "github.com/containernetworking/cni/pkg/types"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"

	"github.com/latch-policy/latch/api"
	cniv1 "github.com/latch-policy/latch/api/cni/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func awaitIsolated(t *testing.T, p pod) {
	t.Helper()
	must.Eventually(t, func() error {
		isolated := func(e lab.Endpoint) bool { return e.ContainerID == p.Runtime.ContainerID && e.IngressIsolated }
		if !slices.ContainsFunc(p.Node.Endpoints(), isolated) {
			return fmt.Errorf("%s is not isolated", p.Name)
		}
		return nil
	})
}

func TestAddThatComesBeforeTheWatchHasThePodOrItsNamespace(t *testing.T) {
	node, proxy := startProxiedNode(t)
	shop := newNamespace(t)
	admitToDB(t, shop, `namespaceSelector: {matchLabels: {trusted: "true"}}`)
	awaitIsolated(t, startPod(t, node, shop, "db"))

	release := proxy.holdWatches(t, pods, namespaces)
	friends := newNamespace(t)
	labelNamespace(t, friends, `trusted: "true"`)
	db := newPod(t, node, shop, "late-db")
	db.Object.Labels["app"] = "db"
	db.create()
	must.NoError(t, db.Add())
	friend, outsider := startPod(t, node, friends, "friend"), startPod(t, node, shop, "outsider")
	lab.Expect(t, lab.Allow(friend, db, http80), lab.Deny(outsider, db, http80))

	release()
	labelNamespace(t, shop, `trusted: "true"`)
	expectSoon(t, lab.Allow(outsider, db, http80), lab.Allow(friend, db, http80), lab.Deny(friend, db, http81))
}

func TestANamesakeGetsItsOwnLabelsWhileTheWatchHasTheOldPod(t *testing.T) {
	node, proxy := startProxiedNode(t)
	shop := newNamespace(t)
	admitToDB(t, shop, fromWeb)
	db, old := startPod(t, node, shop, "db"), startPod(t, node, shop, "web")
	awaitIsolated(t, db)
	// Once this shows, the watch has delivered the old pod too.
	db.patch(`metadata: {labels: {app: none}}`)
	expectSoon(t, lab.Allow(old, db, http81))
	db.patch(`metadata: {labels: {app: db}}`)
	awaitIsolated(t, db)

	release := proxy.holdWatches(t, pods, namespaces)
	old.patch(`metadata: {labels: {edited: "true"}}`)
	old.deleteObject()
	namesake := newPod(t, node, shop, "web")
	namesake.Object.Labels["app"] = "impostor"
	namesake.create()
	must.NoError(t, namesake.Add())
	lab.Expect(t, lab.Deny(namesake, db, http80), lab.Allow(old, db, http80))

	release()
	namesake.patch(`metadata: {labels: {app: web}}`)
	expectSoon(t, lab.Allow(namesake, db, http80), lab.Allow(old, db, http80))
}

func TestAddWithAStaleUIDFails(t *testing.T) {
	node, shop := startNode(t, lab.New(t)), newNamespace(t)
	stale := newPod(t, node, shop, "web")
	stale.create()
	stale.deleteObject()
	current := newPod(t, node, shop, "web")
	current.create()

	node.Chain[len(node.Chain)-1]["timeout"] = "3s"
	err := stale.Add()
	if refusal, ok := errors.AsType[*cnitypes.Error](err); !ok || refusal.Code != cnitypes.ErrTryAgainLater {
		t.Errorf("ADD = %v, want code 11", err)
	}
	if endpoints := node.Endpoints(); len(endpoints) > 0 {
		t.Errorf("endpoints = %+v", endpoints)
	}
	if condition := conditionOf(current.stored(), api.PodCondition); condition != nil {
		t.Errorf("the current pod got %+v", condition)
	}
}

func TestAStaticPodGoesByItsMirror(t *testing.T) {
	node, shop := startNode(t, lab.New(t)), newNamespace(t)
	admitToDB(t, shop, fromWeb)
	db := newPod(t, node, shop, "db")
	db.Object.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: "0123abcd"}
	db.create()
	db.passUID("0123abcd")
	must.NoError(t, db.Add())
	web := startPod(t, node, shop, "web")
	expectSoon(t, lab.Allow(web, db, http80), lab.Deny(web, db, http81))
	awaitPublished(t, db)

	// The kubelet makes a deleted mirror anew, with another UID of its own.
	db.deleteObject()
	db.Object.Labels["app"] = "none"
	db.create()
	expectSoon(t, lab.Allow(web, db, http81))
}

func conditionOf(pod *corev1.Pod, kind corev1.PodConditionType) *corev1.PodCondition {
	i := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind })
	if i < 0 {
		return nil
	}
	return &pod.Status.Conditions[i]
}

func awaitPublished(t *testing.T, p pod) {
	t.Helper()
	want := fmt.Sprintf("%s,%s", p.Addr(lab.IPv4), p.Addr(lab.IPv6))
	must.Eventually(t, func() error {
		if c := conditionOf(p.stored(), api.PodCondition); c == nil || c.Status != corev1.ConditionTrue || c.Message != want {
			return fmt.Errorf("the condition of %s is %+v, want true with %s", p.Name, c, want)
		}
		return nil
	})
}

func TestAnotherNodeLearnsAddressesFromTheConditionAlone(t *testing.T) {
	l := lab.New(t)
	here, there, shop := startNode(t, l), startNode(t, l), newNamespace(t)
	admitToDB(t, shop, fromWeb)
	db, outsider := startPod(t, there, shop, "db"), startPod(t, here, shop, "outsider")
	web := newPod(t, here, shop, "web")
	web.create()
	web.patch(`status: {conditions: [{type: PodScheduled, status: "True"}]}`, "status")
	must.NoError(t, web.Add())

	awaitPublished(t, web)
	expectSoon(t, lab.Allow(web, db, http80), lab.Deny(outsider, db, http80))
	if stored := web.stored(); conditionOf(stored, corev1.PodScheduled) == nil || len(stored.Status.PodIPs) > 0 {
		t.Errorf("more than the condition changed: %+v", stored.Status)
	}
}

func TestALatePublicationFailsNoAddAndMissesANamesake(t *testing.T) {
	node, proxy := startProxiedNode(t)
	shop := newNamespace(t)

	release := hold(t, &proxy.writes)
	startPod(t, node, shop, "web").deleteObject()
	namesake := newPod(t, node, shop, "web")
	namesake.create()
	release()
	must.Eventually(t, func() error {
		if len(proxy.seen("status")) == 0 {
			return errors.New("latchd has published nothing")
		}
		return nil
	})
	if write := proxy.seen("status")[0]; write.status == http.StatusOK || conditionOf(namesake.stored(), api.PodCondition) != nil {
		t.Errorf("the write %+v left the namesake with %+v", write, namesake.stored().Status.Conditions)
	}
}

func TestARepeatedAddPublishesNothing(t *testing.T) {
	node := newNode(t, lab.New(t))
	proxy := interpose(t, node)
	node.Start("--check-interval=1h")
	web := startPod(t, node, newNamespace(t), "web")
	// ptp refuses a second ADD, so this is the plugin's call alone.
	conn, err := grpc.NewClient("unix:"+api.CNISocket(node.RunDir), grpc.WithTransportCredentials(insecure.NewCredentials()))
	must.NoError(t, err)
	defer conn.Close()
	// On a slow machine the first ADD may have given up on its write, and left it to the next.
	must.Eventually(t, func() error {
		before := len(proxy.seen("status"))
		_, err := cniv1.NewCNIServiceClient(conn).Add(t.Context(), &cniv1.AddRequest{
			Network: lab.NetworkName, Attachment: &cniv1.Attachment{ContainerId: web.Runtime.ContainerID, Ifname: "eth0"},
			Netns: web.NetNS, PodNamespace: web.Object.Namespace, PodName: "web",
		})
		if after := len(proxy.seen("status")); err == nil && (before == 0 || after > before) {
			return fmt.Errorf("a repeated ADD took the writes from %d to %d", before, after)
		}
		return err
	})
	awaitPublished(t, web)
}
