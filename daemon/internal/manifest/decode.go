package manifest

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	strictjson "sigs.k8s.io/json"
	cnp "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// storedNetworkPolicy has room for the status that Kubernetes 1.24 to 1.27 printed.
type storedNetworkPolicy struct {
	networkingv1.NetworkPolicy `json:",inline"`
	Status                     json.RawMessage `json:"status"`
}

func convert(v *value, id model.ObjectID) (model.Object, error) {
	limit := maxPodValues
	if id.Kind == model.KindNetworkPolicy || id.Kind == model.KindClusterPolicy {
		limit = maxObjectValues
	}
	if v.size() > limit {
		return model.Object{}, errorAt(v.line, "more than %d values in one %s", limit, id.Kind)
	}
	switch id.Kind {
	case model.KindPod:
		return decodeAs(v, id, func(in *corev1.Pod) (model.Object, field.ErrorList) {
			return model.Object{Pod: model.FromPod(in)}, model.ValidatePod(in)
		})
	case model.KindNamespace:
		return decodeAs(v, id, func(in *corev1.Namespace) (model.Object, field.ErrorList) {
			return model.Object{Namespace: model.FromNamespace(in)}, nil
		})
	case model.KindNode:
		return decodeAs(v, id, func(in *corev1.Node) (model.Object, field.ErrorList) {
			return model.Object{Node: model.FromNode(in)}, model.ValidateNode(in)
		})
	case model.KindNetworkPolicy:
		return decodeAs(v, id, func(in *storedNetworkPolicy) (model.Object, field.ErrorList) {
			policy, faults := model.FromNetworkPolicy(&in.NetworkPolicy)
			return model.Object{Policy: policy}, faults
		})
	case model.KindClusterPolicy:
		return decodeAs(v, id, func(in *cnp.ClusterNetworkPolicy) (model.Object, field.ErrorList) {
			policy, faults := model.FromClusterNetworkPolicy(in)
			return model.Object{Policy: policy}, append(faults, missingFields(v.get("spec"))...)
		})
	}
	return convertWorkload(v, id)
}

// missingFields finds what the CRD requires of a cluster policy and its Go type
// cannot miss. A priority would silently outrank all others, and a selector select all.
func missingFields(spec *value) (faults field.ErrorList) {
	path := field.NewPath("spec")
	if spec.get("priority").isNull() {
		faults = append(faults, field.Required(path.Child("priority"), ""))
	}
	check := func(peer *value, path *field.Path) {
		if pods := peer.get("pods"); !pods.isNull() && pods.get("podSelector").isNull() {
			faults = append(faults, field.Required(path.Child("pods", "podSelector"), "{} selects all"))
		}
	}
	check(spec.get("subject"), path.Child("subject"))
	for _, side := range [][2]string{{"ingress", "from"}, {"egress", "to"}} {
		for i, rule := range spec.get(side[0]).items() {
			for k, peer := range rule.get(side[1]).items() {
				check(peer, path.Child(side[0]).Index(i).Child(side[1]).Index(k))
			}
		}
	}
	return faults
}

// apiObject is a pointer to an API type.
type apiObject[T any] interface {
	*T
	metav1.Object
}

// decodeAs decodes v strictly, checks its metadata, and has from convert it.
func decodeAs[T any, P apiObject[T]](v *value, id model.ObjectID, from func(P) (model.Object, field.ErrorList)) (model.Object, error) {
	try := func(v *value) error { return strictjson.UnmarshalCaseSensitivePreserveInts(v.appendJSON(nil), new(T)) }
	if safe := v.defused(); safe != v {
		if err := try(safe); err != nil {
			return model.Object{}, mismatch(safe, err, try)
		}
	}
	in := P(new(T))
	unknown, err := strictjson.UnmarshalStrict(v.appendJSON(nil), in, strictjson.DisallowUnknownFields)
	if err != nil {
		return model.Object{}, mismatch(v, err, try)
	}
	if len(unknown) > 0 {
		line := v.line
		if fault, ok := errors.AsType[strictjson.FieldError](unknown[0]); ok {
			line = v.lineOf(fault.FieldPath())
		}
		if in.GetResourceVersion() != "" {
			return model.Object{}, errorAt(line, "%v: mend it or, if a cluster of another version wrote it, delete it", unknown[0])
		}
		return model.Object{}, errorAt(line, "%v", unknown[0])
	}
	in.SetNamespace(id.Namespace)
	m, faults := from(in)
	if faults = append(validateMetadata(id, in.GetLabels()), faults...); len(faults) > 0 {
		return model.Object{}, errorAt(v.lineOf(faults[0].Field), "%v", faults[0])
	}
	return m, nil
}

// mismatch names the part of v that made decode fail with err.
func mismatch(v *value, err error, decode func(*value) error) error {
	path, culprit := v.blame(decode)
	return errorAt(culprit.line, "%s: %s", strings.TrimPrefix(path, "."), describeMismatch(culprit, err))
}

func describeMismatch(v *value, err error) string {
	found := [...]string{scalar: fmt.Sprintf("%.40s", v.json), mapping: "a mapping", sequence: "a list"}[v.shape]
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return fmt.Sprintf("cannot be %s: %v", found, err)
	}
	want := "a whole number in range"
	switch mismatch.Type.Kind() {
	case reflect.String:
		want = "text (quote a number or a boolean)"
	case reflect.Bool:
		want = "true or false"
	case reflect.Slice:
		want = "a list"
	case reflect.Map, reflect.Struct:
		want = "a mapping"
	}
	return fmt.Sprintf("must be %s, not %s", want, found)
}

func validateMetadata(id model.ObjectID, labels map[string]string) field.ErrorList {
	path := field.NewPath("metadata")
	var faults field.ErrorList
	check := func(child, name string, validate apivalidation.ValidateNameFunc) {
		if name == "" {
			faults = append(faults, field.Required(path.Child(child), ""))
		} else if causes := validate(name, false); len(causes) > 0 {
			faults = append(faults, field.Invalid(path.Child(child), name, causes[0]))
		}
	}
	if id.Kind == model.KindNamespace {
		check("name", id.Name, apivalidation.ValidateNamespaceName)
	} else {
		check("name", id.Name, apivalidation.NameIsDNSSubdomain)
	}
	if id.Namespace != "" {
		check("namespace", id.Namespace, apivalidation.ValidateNamespaceName)
	}
	return append(faults, metavalidation.ValidateLabels(labels, path.Child("labels"))...)
}
