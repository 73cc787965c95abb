package kube

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"reflect"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/model/modeltest"
	"github.com/latch-policy/latch/internal/must"
)

func named(name, uid string) string {
	return fmt.Sprintf(`"metadata": {"namespace": "shop", "name": %q, "uid": %q, "resourceVersion": "1"}`, name, uid)
}

const tenancy = `"metadata": {"name": "tenancy"}, "spec": {"tier": "Admin", "subject": {"namespaces": {}}}`

func TestKubeFollowsAWatchAndCatchesUpWhenItExpires(t *testing.T) {
	for _, streams := range []bool{true, false} {
		t.Run(fmt.Sprint("streaming lists ", streams), func(t *testing.T) {
			server := newScriptedServer(t, streams)
			server.set("pods", named("a", "1"), named("b", "2"), named("c", "3"))
			server.set("nodes", `"metadata": {"name": "node1"}`)
			r := server.follow(t)
			r.Next("[node node1, pod shop/a, pod shop/b, pod shop/c]")

			server.send("pods", "MODIFIED", named("a", "1")+`, "status": {"message": "nothing that policy needs"}`)
			server.send("pods", "MODIFIED", named("b", "a namesake"))
			r.Next("[pod shop/b]")
			server.send("pods", "DELETED", named("b", "a namesake"))
			r.Next("[-pod shop/b]")

			server.set("pods", named("a", "1"), named("d", "4"))
			server.expire("pods")
			r.Next("[-pod shop/c, pod shop/d]")
			must.Become(t, "the source is healthy", r.Healthy)
		})
	}
}

func TestKubeBatchesWhatComesDuringAnApply(t *testing.T) {
	server := newScriptedServer(t, true)
	r := server.follow(t)
	r.Next("[]")
	r.Flushed("")
	r.Gate.Lock()
	server.send("pods", "ADDED", named("a", "1"))
	r.Next("[pod shop/a]")
	server.send("pods", "ADDED", named("b", "2"))
	server.send("pods", "DELETED", named("a", "1"))
	server.send("networkpolicies", "ADDED", named("p", "3"))
	kube := r.Source.(*Source)
	must.Become(t, "all three are queued", func() bool {
		kube.mu.Lock()
		defer kube.mu.Unlock()
		return len(kube.next.update.Pods)+len(kube.next.update.Policies) == 3
	})
	r.Gate.Unlock()
	r.Flushed("[-pod shop/a, pod shop/b, policy shop/p]")
}

func TestKubeAppliesNothingUntilItHasEveryKind(t *testing.T) {
	for _, c := range []struct {
		resource string
		code     int
	}{
		{"networkpolicies", http.StatusForbidden},
		{clusterPolicies, http.StatusForbidden},
		{clusterPolicies, http.StatusServiceUnavailable},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			server := newScriptedServer(t, true)
			server.set("pods", named("a", "1"))
			server.set(clusterPolicies, tenancy)
			server.fail(c.resource, c.code)
			r := server.follow(t)
			must.Become(t, "the failure is reported", func() bool { return r.HasProblem(c.resource) })
			r.Flushed("")
			server.fail(c.resource, 0)
			r.Next("[pod shop/a, policy tenancy]")
			must.Become(t, "the source is healthy", r.Healthy)
		})
	}
}

func TestKubeNeedsNoRightsToAnAbsentCRD(t *testing.T) {
	server := newScriptedServer(t, true)
	server.fail(clusterPolicies, http.StatusForbidden)
	server.follow(t).Next("[]")
}

func TestKubeFindsANewCRDWithoutDiscovery(t *testing.T) {
	server := newScriptedServer(t, true)
	server.fail(model.ClusterPolicyGroup, http.StatusForbidden)
	r := server.follow(t)
	r.Next("[]")
	server.set(clusterPolicies, tenancy)
	r.Next("[policy tenancy]")
	must.Become(t, "the source is healthy", r.Healthy)
}

func TestKubeKeepsClusterPoliciesThatDiscoveryOmits(t *testing.T) {
	server := newScriptedServer(t, true)
	server.set(clusterPolicies, tenancy)
	server.fail(model.ClusterPolicyGroup, http.StatusNotFound)
	server.follow(t).Next("[policy tenancy]")
}

func TestKubeIsStaleAndKeepsItsObjectsWhileAWatchFails(t *testing.T) {
	server := newScriptedServer(t, true)
	server.set(clusterPolicies, tenancy)
	r := server.follow(t)
	r.Next("[policy tenancy]")
	server.fail(clusterPolicies, http.StatusInternalServerError)
	server.expire(clusterPolicies)
	must.Become(t, "the failure is reported", func() bool { return r.HasProblem("list " + clusterPolicies) })
	if status := r.Status(); !status.Synced || status.StaleSince.IsZero() {
		t.Errorf("status = %+v", status)
	}
	server.fail(clusterPolicies, 0)
	must.Become(t, "the source is healthy", r.Healthy)
	r.Flushed("")
}

func TestKubeDoesNotTakeALoadBalancersNotFoundForAnAbsentCRD(t *testing.T) {
	server := newScriptedServer(t, true)
	server.set(clusterPolicies, tenancy)
	r := server.follow(t)
	r.Next("[policy tenancy]")
	// A load balancer without a backend may say this of every path.
	server.fail("networkpolicies", http.StatusNotFound)
	server.fail(clusterPolicies, http.StatusNotFound)
	server.expire(clusterPolicies)
	must.Become(t, "the failure is reported", func() bool { return r.HasProblem("list networkpolicies") })
	r.Flushed("")
}

func TestKubeReportsAPolicyThatItDoesNotUnderstand(t *testing.T) {
	server := newScriptedServer(t, true)
	odd := named("p", "1") + `, "spec": {"ingress": [{"from": [{"serviceAccount": "of a later version"}]}]}`
	server.set("networkpolicies", odd)
	r := server.follow(t)
	r.Next("[policy shop/p]")
	if want := "NetworkPolicy shop/p: not understood, so it fails closed: spec.ingress[0].from[0]"; !r.HasProblem(want) || !r.Status().StaleSince.IsZero() {
		t.Errorf("status = %+v, want %s", r.Status(), want)
	}
	must.Become(t, "an Event is sent", func() bool {
		server.mu.Lock()
		defer server.mu.Unlock()
		return server.events == 1
	})
	server.send("networkpolicies", "DELETED", odd)
	r.Next("[-policy shop/p]")
	must.Become(t, "the source is healthy", r.Healthy)
}

func TestKubeFollowsAdminNetworkPolicies(t *testing.T) {
	server := newScriptedServer(t, true)
	server.set("adminnetworkpolicies", `"metadata": {"name": "old"}, "spec": {"subject": {"namespaces": {}}, "later": true}`)
	r := server.follow(t)
	r.Next("[policy old]")
	if want := "AdminNetworkPolicy old: not understood, so it fails closed: spec.later"; !r.HasProblem(want) {
		t.Errorf("status = %+v, want %s", r.Status(), want)
	}
}

func TestOnlyServicesThatAPolicyNamesReachTheModel(t *testing.T) {
	server := newScriptedServer(t, true)
	naming := func(service string) string {
		return named("p", "1") + `, "spec": {"egress": [{"to": [{"service": {"name": "` + service + `"}}]}]}`
	}
	slice := func(service string) string {
		return `"metadata": {"namespace": "shop", "name": "s", "labels": {"kubernetes.io/service-name": "` + service + `"}}`
	}
	server.set("latchnetworkpolicies", naming("db"))
	server.set("services", named("db", "2"), named("cache", "3"))
	server.set("endpointslices")
	r := server.follow(t)
	r.Next("[policy shop/p, service shop/db]")
	server.send("endpointslices", "ADDED", slice("cache"))
	server.send("endpointslices", "MODIFIED", slice("db"))
	r.Next("[service shop/db]")
	server.send("latchnetworkpolicies", "MODIFIED", naming("cache"))
	r.Next("[policy shop/p, -service shop/db, service shop/cache]")
	server.send("services", "DELETED", named("cache", "3"))
	r.Next("[-service shop/cache]")
}

func TestKubeStopsWhileItWaitsToListAgain(t *testing.T) {
	usual := backoff
	backoff.Duration, backoff.Cap = time.Hour, time.Hour
	t.Cleanup(func() { backoff = usual })
	server := newScriptedServer(t, true)
	server.fail("pods", http.StatusTooManyRequests)
	kube, err := New(&rest.Config{Host: server.URL}, "node1", nil, slog.New(slog.DiscardHandler))
	must.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	var stopped atomic.Bool
	go func() { stopped.Store(kube.Run(ctx, func(model.Update) {}) == nil) }()
	must.Become(t, "the refusal is reported", func() bool { return !kube.Status().StaleSince.IsZero() })
	stop()
	must.Become(t, "Run has returned", stopped.Load)
}

func TestSnapshotReadsEveryPageOfEveryKind(t *testing.T) {
	server := newScriptedServer(t, true)
	server.set("pods", named("a", "1"), named("b", "2"))
	server.set("namespaces", `"metadata": {"name": "shop"}`)
	server.set(clusterPolicies, tenancy)
	u, err := Snapshot(t.Context(), &rest.Config{Host: server.URL})
	if want := "namespace shop, pod shop/a, pod shop/b, policy tenancy"; err != nil || modeltest.Summary(u) != want {
		t.Errorf("got %s, %v, want %s", modeltest.Summary(u), err, want)
	}
	server.fail("nodes", http.StatusForbidden)
	if u, err := Snapshot(t.Context(), &rest.Config{Host: server.URL}); err == nil {
		t.Errorf("without nodes, got %s", modeltest.Summary(u))
	}
}

// replica is the i-th pod of a cluster of ten-pod workloads. Every fifth is a
// StatefulSet, whose pods have labels of their own.
func replica(i int) *corev1.Pod {
	app, hash := fmt.Sprint("app-", i/10), fmt.Sprintf("%010x", i/10)
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
		Namespace: fmt.Sprint("team-", i/30), Name: fmt.Sprintf("%s-%s-%05d", app, hash, i), UID: types.UID(fmt.Sprintf("%036d", i)),
		Labels:          map[string]string{"app.kubernetes.io/name": app, "app.kubernetes.io/version": "1.2.3", "pod-template-hash": hash},
		OwnerReferences: []metav1.OwnerReference{{Kind: "ReplicaSet", Name: app + "-" + hash, Controller: new(true)}},
	}}
	if i/10%5 == 0 {
		pod.Labels["statefulset.kubernetes.io/pod-name"] = pod.Name
	}
	pod.Spec.NodeName = fmt.Sprintf("node-%d.example.internal", i%2000)
	pod.Spec.Containers = []corev1.Container{{Ports: []corev1.ContainerPort{{Name: "http", ContainerPort: 80}}}}
	pod.Status.PodIP = fmt.Sprintf("10.%d.%d.%d", i>>16, i>>8&255, i&255)
	return pod
}

func TestReplicasShareOneSetOfLabels(t *testing.T) {
	s := newSharer()
	labelsOf := func(i int) uintptr {
		e := convert(model.KindPod, replica(i))
		s.share(e)
		if want := model.FromPod(replica(i)); !reflect.DeepEqual(e.Pod, want) {
			t.Errorf("got %#v, want %#v", e.Pod, want)
		}
		return reflect.ValueOf(e.Pod.Labels).Pointer()
	}
	if first := labelsOf(10); labelsOf(11) != first || labelsOf(20) == first {
		t.Error("labels are shared by other pods than the replicas of one workload")
	}
}

func TestAPodThatChangesItsOwnerLeavesNothingBehind(t *testing.T) {
	s, last := newSharer(), model.Object{}
	for n := range 10 {
		pod := replica(0)
		pod.OwnerReferences[0].Name = fmt.Sprint("owner-", n)
		e := convert(model.KindPod, pod)
		s.share(e)
		s.replace(last, e.Object)
		last = e.Object
	}
	if s.replace(last, model.Object{}); len(s.replicas) != 0 {
		t.Errorf("%d versions of the deleted pod are kept", len(s.replicas))
	}
}

func TestPoliciesOfOneNameShareOnlyWhatMeansTheSame(t *testing.T) {
	s := newSharer()
	shared := func(namespace string) *model.Policy {
		everywhere := []networkingv1.NetworkPolicyPeer{{NamespaceSelector: &metav1.LabelSelector{}}}
		in := &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "default"}, Spec: networkingv1.NetworkPolicySpec{
			Ingress: []networkingv1.NetworkPolicyIngressRule{{From: everywhere}, {From: []networkingv1.NetworkPolicyPeer{{PodSelector: &metav1.LabelSelector{}}}}},
		}}
		e := convert(model.KindNetworkPolicy, in)
		s.share(e)
		if want, _ := model.FromNetworkPolicy(in); !reflect.DeepEqual(e.Policy, want) {
			t.Errorf("got %#v, want %#v", e.Policy, want)
		}
		return e.Policy
	}
	if a, b := shared("a").Sides[model.Ingress].Rules, shared("b").Sides[model.Ingress].Rules; &a[0].Peers[0] != &b[0].Peers[0] {
		t.Error("equal peers are not shared")
	}
}

func BenchmarkKubeHolds50000Pods(b *testing.B) {
	const pods = 50_000
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc)
	}
	for b.Loop() {
		before := heap()
		kube, err := New(&rest.Config{Host: "unused.invalid"}, "node1", nil, slog.New(slog.DiscardHandler))
		must.NoError(b, err)
		for i := range pods {
			wire, err := replica(i).Marshal()
			must.NoError(b, err)
			var pod corev1.Pod
			must.NoError(b, pod.Unmarshal(wire))
			must.NoError(b, kube.stores[model.KindPod].Add(&pod))
		}
		kube.next = newBatch()
		b.ReportMetric((heap()-before)/pods, "B/pod")
		runtime.KeepAlive(kube)
	}
}
