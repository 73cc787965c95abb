package wire

import (
	"errors"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// ToFeed returns an object, or its deletion, as the hub's feed carries it.
func ToFeed(key model.Key, o model.Object, stored model.Stored) *hubv1.Object {
	m := &hubv1.Object{}
	switch {
	case o.Pod != nil:
		m.Content = &hubv1.Object_Pod{Pod: encodePod(o.Pod)}
	case o.Node != nil:
		m.Content = &hubv1.Object_Node{Node: encodeNode(o.Node)}
	case o.Namespace != nil:
		m.Content = &hubv1.Object_Namespace{Namespace: &adminv1.Namespace{Name: o.Namespace.Name, Labels: o.Namespace.Labels.Set()}}
		m.Uid, m.ResourceVersion = o.Namespace.UID, stored.ResourceVersion()
	case o.Service != nil:
		m.Content = &hubv1.Object_Service{Service: encodeService(o.Service)}
	case o.Policy != nil:
		m.Content = &hubv1.Object_Policy{Policy: stored.Document}
	default:
		m.Content = &hubv1.Object_Deletion{Deletion: &hubv1.Deletion{Namespace: key.Namespace, Name: key.Name}}
	}
	return m
}

// FromFeed reverses ToFeed, except for a policy.
func FromFeed(kind string, m *hubv1.Object) (key model.Key, o model.Object, _ error) {
	var d decoder
	switch {
	case m.GetDeletion() != nil:
		key = model.Key{Namespace: m.GetDeletion().Namespace, Name: m.GetDeletion().Name}
	case kind == model.KindPod && m.GetPod() != nil:
		o.Pod = d.pod(m.GetPod())
		key = o.Pod.Key
	case kind == model.KindNode && m.GetNode() != nil:
		o.Node = d.node(m.GetNode())
		key.Name = o.Node.Name
	case kind == model.KindNamespace && m.GetNamespace() != nil:
		o.Namespace = &model.Namespace{Name: m.GetNamespace().Name, UID: m.Uid, Labels: model.LabelsOf(m.GetNamespace().Labels)}
		key.Name = o.Namespace.Name
	case kind == model.KindService && m.GetService() != nil:
		o.Service = d.service(m.GetService())
		key = o.Service.Key
	default:
		d.note(errors.New("this release does not know its form"))
	}
	return key, o, d.err
}
