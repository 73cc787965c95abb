package kube

import (
	"bytes"
	"fmt"
	"reflect"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"sigs.k8s.io/randfill"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

// Every field is filled, so this fails if the model comes to read one that is cut.
func TestTrimmingChangesNothingInTheModel(t *testing.T) {
	scheme := runtime.NewScheme()
	must.NoError(t, corev1.AddToScheme(scheme))
	whole := protobuf.NewSerializer(scheme, scheme)
	decode := func(object runtime.Object, kind string) (all, trimmed runtime.Object) {
		object.GetObjectKind().SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind(kind))
		var wire bytes.Buffer
		must.NoError(t, whole.Encode(object, &wire))
		all, err := runtime.Decode(whole, wire.Bytes())
		must.NoError(t, err)
		trimmed, err = runtime.Decode(trimming{whole}, wire.Bytes())
		must.NoError(t, err)
		if _, err := runtime.Decode(trimming{whole}, wire.Bytes()[:wire.Len()/2]); err == nil {
			t.Errorf("half a %s was decoded", kind)
		}
		return all, trimmed
	}
	for seed := range 40 {
		var pods corev1.PodList
		var node corev1.Node
		fill := randfill.NewWithSeed(int64(seed)).NilChance(0).NumElements(1, 2)
		fill.Fill(&pods)
		fill.Fill(&node)
		pod, addr := &pods.Items[0], func(n int) string { return fmt.Sprint("10.0.0.", n) }
		pod.Status.PodIP, pod.Status.PodIPs[0].IP = addr(1), addr(2)
		pod.Status.Conditions[0].Type, pod.Status.Conditions[0].Status, pod.Status.Conditions[0].Message = api.PodCondition, corev1.ConditionTrue, addr(3)
		pod.Spec.Containers[0].Ports[0] = corev1.ContainerPort{Name: "http", ContainerPort: 80}
		pod.Spec.InitContainers[0].Ports[0] = corev1.ContainerPort{Name: "proxy", ContainerPort: 81}
		pod.Spec.InitContainers[0].RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
		pod.Status.Conditions[0].Reason = model.Degraded.String()
		switch seed % 4 {
		case 0:
			pod.Status.Phase = corev1.PodRunning
			pod.Status.Conditions = append(pod.Status.Conditions, corev1.PodCondition{Type: corev1.PodReadyToStartContainers, Status: corev1.ConditionFalse})
		case 1:
			pod.Annotations[corev1.MirrorPodAnnotationKey] = "static"
		case 2:
			pod.Status.StartTime = nil
			pod.Annotations[model.NetworksAnnotation], pod.Annotations[model.DefaultNetworkAnnotation] = "storage", "fast"
		case 3:
			pod.Status.Phase = corev1.PodFailed
		}
		pod.Annotations[metav1.InitialEventsAnnotationKey] = "true"
		node.Annotations[model.NodeAnnotations[seed%len(model.NodeAnnotations)]] = []string{addr(5), "vxlan"}[seed%2]
		node.Spec.PodCIDR, node.Spec.PodCIDRs[0] = "10.1.0.0/24", "fd00::/64"
		node.Status.Addresses[0] = corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: addr(4)}

		all, trimmed := decode(pod, model.KindPod)
		want, got := all.(*corev1.Pod), trimmed.(*corev1.Pod)
		if !reflect.DeepEqual(model.FromPod(got), model.FromPod(want)) || got.Spec.Volumes != nil ||
			got.ResourceVersion != want.ResourceVersion || got.Annotations[metav1.InitialEventsAnnotationKey] != "true" {
			t.Fatalf("seed %d: got %+v, want %+v", seed, got, want)
		}
		_, trimmed = decode(&pods, model.KindPod+"List")
		if list := trimmed.(*corev1.PodList); len(list.Items) != len(pods.Items) || list.Continue != pods.Continue ||
			!reflect.DeepEqual(model.FromPod(&list.Items[0]), model.FromPod(want)) {
			t.Fatalf("seed %d: got the list %+v", seed, list)
		}
		all, trimmed = decode(&node, model.KindNode)
		if got, want := model.FromNode(trimmed.(*corev1.Node)), model.FromNode(all.(*corev1.Node)); !reflect.DeepEqual(got, want) {
			t.Fatalf("seed %d: got %+v, want %+v", seed, got, want)
		}
	}
}
