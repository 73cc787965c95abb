package kube

import (
	"encoding/json"
	"errors"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	strictjson "sigs.k8s.io/json"
	cnp "sigs.k8s.io/network-policy-api/apis/v1beta1"
)

// clusterPolicy is decoded in place of the API's type, which would drop the fields
// of a newer CRD. Such a field may narrow a rule, so the rule must fail closed.
type clusterPolicy struct {
	cnp.ClusterNetworkPolicy
	// unknown has the paths of those fields, such as "spec.egress[0].ports".
	unknown []string
}

// maxUnknown is how many unknown fields the decoder reports.
const maxUnknown = 100

func (p *clusterPolicy) UnmarshalJSON(data []byte) error {
	var object struct {
		metav1.TypeMeta
		Metadata metav1.ObjectMeta `json:"metadata"`
		Spec     json.RawMessage   `json:"spec"`
	}
	if err := strictjson.UnmarshalCaseSensitivePreserveInts(data, &object); err != nil {
		return err
	}
	*p = clusterPolicy{ClusterNetworkPolicy: cnp.ClusterNetworkPolicy{TypeMeta: object.TypeMeta, ObjectMeta: object.Metadata}}
	if object.Spec == nil {
		return nil // a bookmark
	}
	unknown, err := strictjson.UnmarshalStrict(object.Spec, &p.Spec, strictjson.DisallowUnknownFields)
	for _, err := range unknown {
		if field, ok := errors.AsType[strictjson.FieldError](err); ok {
			p.unknown = append(p.unknown, "spec."+field.FieldPath())
		}
	}
	if len(unknown) >= maxUnknown {
		p.unknown = append(p.unknown, "spec.*")
	}
	return err
}

func (p *clusterPolicy) DeepCopyObject() runtime.Object {
	return &clusterPolicy{*p.DeepCopy(), slices.Clone(p.unknown)}
}

type clusterPolicyList struct {
	metav1.TypeMeta
	metav1.ListMeta `json:"metadata"`
	Items           []clusterPolicy `json:"items"`
}

func (l *clusterPolicyList) DeepCopyObject() runtime.Object {
	out := &clusterPolicyList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for i := range l.Items {
		out.Items = append(out.Items, *l.Items[i].DeepCopyObject().(*clusterPolicy))
	}
	return out
}
