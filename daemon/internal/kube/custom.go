package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	strictjson "sigs.k8s.io/json"
	anp "sigs.k8s.io/network-policy-api/apis/v1alpha1"
	cnp "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// customKinds are the policies whose CRD a cluster may lack.
var customKinds = []string{model.KindLatchPolicy, model.KindClusterPolicy, model.KindAdminPolicy, model.KindBaselinePolicy}

// document is a policy whose spec is still text. The API's own types would drop the
// fields of a newer CRD. Such a field may narrow a rule, so the rule must fail closed.
type document struct {
	metav1.TypeMeta   `json:"-"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              json.RawMessage `json:"spec"`
}

func (d *document) DeepCopyObject() runtime.Object {
	return &document{d.TypeMeta, *d.DeepCopy(), slices.Clone(d.Spec)}
}

type documentList struct {
	metav1.TypeMeta
	metav1.ListMeta `json:"metadata"`
	Items           []document `json:"items"`
}

func (l *documentList) DeepCopyObject() runtime.Object {
	out := &documentList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for i := range l.Items {
		out.Items = append(out.Items, *l.Items[i].DeepCopyObject().(*document))
	}
	return out
}

// documentOf returns what the feed carries of a policy, or nil for another object.
func documentOf(object any) []byte {
	var d document
	switch in := object.(type) {
	case *document:
		d = *in
	case *networkingv1.NetworkPolicy:
		d.ObjectMeta = in.ObjectMeta
		d.Spec, _ = json.Marshal(in.Spec) // no value of the type can fail
	default:
		return nil
	}
	d.ObjectMeta = metav1.ObjectMeta{
		Namespace: d.Namespace, Name: d.Name, UID: d.UID, ResourceVersion: d.ResourceVersion, Generation: d.Generation, Labels: d.Labels,
	}
	text, _ := json.Marshal(d) // the spec came from a decoder
	return text
}

// policy converts the document. Policy.Fault sums up the errors.
func (d *document) policy(kind string) (p *model.Policy) {
	switch kind {
	case model.KindNetworkPolicy:
		in := networkingv1.NetworkPolicy{ObjectMeta: d.ObjectMeta}
		d.decodeSpec(&in.Spec)
		p, _ = model.FromNetworkPolicy(&in)
	case model.KindLatchPolicy:
		in := v1alpha1.LatchNetworkPolicy{ObjectMeta: d.ObjectMeta}
		unknown := d.decodeSpec(&in.Spec)
		p, _ = model.FromLatchNetworkPolicy(&in, unknown...)
	case model.KindClusterPolicy:
		in := cnp.ClusterNetworkPolicy{ObjectMeta: d.ObjectMeta}
		unknown := d.decodeSpec(&in.Spec)
		p, _ = model.FromClusterNetworkPolicy(&in, unknown...)
	case model.KindAdminPolicy:
		in := anp.AdminNetworkPolicy{ObjectMeta: d.ObjectMeta}
		unknown := d.decodeSpec(&in.Spec)
		p, _ = model.FromAdminNetworkPolicy(&in, unknown...)
	case model.KindBaselinePolicy:
		in := anp.BaselineAdminNetworkPolicy{ObjectMeta: d.ObjectMeta}
		unknown := d.decodeSpec(&in.Spec)
		p, _ = model.FromBaselineAdminNetworkPolicy(&in, unknown...)
	}
	return p
}

// maxUnknown is how many unknown fields the decoder reports.
const maxUnknown = 100

// decodeSpec returns the paths of the fields that it dropped, such as "spec.egress[0].ports".
func (d *document) decodeSpec(spec any) (unknown []string) {
	if d.Spec == nil {
		return nil
	}
	dropped, err := strictjson.UnmarshalStrict(d.Spec, spec, strictjson.DisallowUnknownFields)
	for _, err := range dropped {
		if field, ok := errors.AsType[strictjson.FieldError](err); ok {
			unknown = append(unknown, "spec."+field.FieldPath())
		}
	}
	if err != nil || len(dropped) >= maxUnknown {
		unknown = append(unknown, "spec.*")
	}
	return unknown
}

// find returns nil if the cluster has no CRD for a kind. It asks for the objects
// themselves, since discovery can lag while an API server starts, and to take
// the CRD for absent would lift every such policy.
func (c *client) find(ctx context.Context, kind, namespace string) (*resource, error) {
	for _, gvr := range model.Resources(kind) {
		r := resource{kind: kind, plural: gvr.Resource, client: c.custom[gvr.GroupVersion()]}
		_, err := r.narrow(scope{kind, namespace}, true).probe(ctx)
		switch {
		case err == nil:
			return &r, nil
		case apierrors.IsNotFound(err):
			continue
		case apierrors.IsForbidden(err):
			// Authorization comes first, so a kind that does not exist can be forbidden too.
			if maybe, err := c.discover(ctx, gvr.Group); err == nil && !slices.Contains(maybe, kind) {
				return nil, nil
			}
		}
		return nil, err
	}
	return nil, nil
}

// probe returns a list of one object at most, whose version is the current one.
func (r resource) probe(ctx context.Context) (metav1.ListInterface, error) {
	r.metadataOnly = true
	list, err := r.get(metav1.ListOptions{Limit: 1}).Timeout(pageTimeout).Do(ctx).Get()
	if err != nil {
		return nil, fmt.Errorf("list %s: %w", r.plural, err)
	}
	if info, ok := list.(metav1.ListInterface); ok {
		return info, nil
	}
	return nil, fmt.Errorf("list %s: the answer is a %T", r.plural, list)
}

// discover returns the kinds of an API group whose CRD the cluster may have. Discovery is cheap, and as a rule needs no rights.
func (c *client) discover(ctx context.Context, name string) (maybe []string, _ error) {
	var group metav1.APIGroup
	err := c.core.Get().AbsPath("/apis", name).SetHeader("Accept", runtime.ContentTypeJSON).Timeout(heartbeatTimeout).MaxRetries(0).Do(ctx).Into(&group)
	if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
		return nil, err
	}
	for _, kind := range customKinds {
		for _, gvr := range model.Resources(kind) {
			listed := slices.ContainsFunc(group.Versions, func(v metav1.GroupVersionForDiscovery) bool { return v.Version == gvr.Version })
			if gvr.Group == name && (listed || apierrors.IsForbidden(err)) {
				maybe = append(maybe, kind)
			}
		}
	}
	return maybe, nil
}
