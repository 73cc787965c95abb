package kube

import (
	"reflect"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/latch-policy/latch/daemon/internal/model"
)

func TestNodesAgreeOnTheEventsOfPoliciesAndNamespaces(t *testing.T) {
	for id, namespace := range map[model.ObjectID]string{
		{Kind: model.KindNetworkPolicy, Key: model.Key{Namespace: "shop", Name: "db"}}: "shop",
		{Kind: model.KindNamespace, Key: model.Key{Name: "shop"}}:                      "shop",
		{Kind: model.KindClusterPolicy, Key: model.Key{Name: "tenancy"}}:               "default",
	} {
		e := model.Event{Object: id, UID: "1", Message: "first"}
		here, there := newEvent(e, "node1"), newEvent(e, "node2")
		e.Message = "second"
		if !reflect.DeepEqual(here.ObjectMeta, there.ObjectMeta) || here.Name == newEvent(e, "node1").Name ||
			here.Namespace != namespace || here.Type != corev1.EventTypeWarning {
			t.Errorf("%s gets %v and %v", id, here, there)
		}
	}
}

func TestEachEventOnAPodIsANewObject(t *testing.T) {
	id := model.ObjectID{Kind: model.KindPod, Key: model.Key{Namespace: "shop", Name: "db"}}
	event := newEvent(model.Event{Object: id, UID: "static", Normal: true}, "node1")
	want := corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: "shop", Name: "db", UID: "static"}
	if event.Name != "" || event.GenerateName == "" || event.InvolvedObject != want || event.Type != corev1.EventTypeNormal || event.Source.Host != "node1" {
		t.Errorf("got %v", event)
	}
}
