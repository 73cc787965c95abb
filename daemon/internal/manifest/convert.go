package manifest

import (
	"encoding/json"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	anp "sigs.k8s.io/network-policy-api/apis/v1alpha1"
	cnp "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// convert decodes and validates an object of a kind in model.APIVersions, and completes its origin.
func convert(doc document, id model.ObjectID, origin *model.Origin) (model.Object, error) {
	switch id.Kind {
	case model.KindPod:
		return convertWith(doc, id, decodeSubset[podSubset, corev1.Pod], func(in *corev1.Pod) (model.Object, field.ErrorList) {
			in.Name, origin.Ports = id.Name, model.DeclaredPorts(&in.Spec)
			return model.Object{Pod: model.FromPod(in)}, model.ValidatePod(in)
		})
	case model.KindNamespace:
		return convertWith(doc, id, decodeSubset[namespaceSubset, corev1.Namespace], func(in *corev1.Namespace) (model.Object, field.ErrorList) {
			return model.Object{Namespace: model.FromNamespace(in)}, nil
		})
	case model.KindNode:
		return convertWith(doc, id, decodeSubset[nodeSubset, corev1.Node], func(in *corev1.Node) (model.Object, field.ErrorList) {
			return model.Object{Node: model.FromNode(in)}, model.ValidateNode(in)
		})
	case model.KindNetworkPolicy:
		return convertWith(doc, id, decodePolicy[networkingv1.NetworkPolicySpec], fromNetworkPolicy)
	case model.KindLatchPolicy:
		return convertWith(doc, id, decodePolicy[v1alpha1.LatchNetworkPolicySpec], func(in *policy[v1alpha1.LatchNetworkPolicySpec]) (model.Object, field.ErrorList) {
			out, errs := model.FromLatchNetworkPolicy(&v1alpha1.LatchNetworkPolicy{ObjectMeta: in.ObjectMeta, Spec: in.Spec})
			return model.Object{Policy: out}, errs
		})
	case model.KindAdminPolicy:
		return convertWith(doc, id, decodePolicy[anp.AdminNetworkPolicySpec], func(in *policy[anp.AdminNetworkPolicySpec]) (model.Object, field.ErrorList) {
			out, errs := model.FromAdminNetworkPolicy(&anp.AdminNetworkPolicy{ObjectMeta: in.ObjectMeta, Spec: in.Spec})
			return model.Object{Policy: out}, append(errs, missingFields(doc, id.Kind)...)
		})
	case model.KindBaselinePolicy:
		return convertWith(doc, id, decodePolicy[anp.BaselineAdminNetworkPolicySpec], func(in *policy[anp.BaselineAdminNetworkPolicySpec]) (model.Object, field.ErrorList) {
			out, errs := model.FromBaselineAdminNetworkPolicy(&anp.BaselineAdminNetworkPolicy{ObjectMeta: in.ObjectMeta, Spec: in.Spec})
			return model.Object{Policy: out}, append(errs, missingFields(doc, id.Kind)...)
		})
	}
	return convertWith(doc, id, decodePolicy[cnp.ClusterNetworkPolicySpec], func(in *policy[cnp.ClusterNetworkPolicySpec]) (model.Object, field.ErrorList) {
		out, errs := model.FromClusterNetworkPolicy(&cnp.ClusterNetworkPolicy{ObjectMeta: in.ObjectMeta, Spec: in.Spec})
		return model.Object{Policy: out}, append(errs, missingFields(doc, id.Kind)...)
	})
}

func convertWith[T metav1.Object, Out any](
	doc document, id model.ObjectID, decode func(document) (T, error), from func(T) (Out, field.ErrorList),
) (none Out, _ error) {
	in, err := decode(doc)
	if err != nil {
		return none, err
	}
	in.SetNamespace(id.Namespace)
	out, errs := from(in)
	errs = append(validateMetadata(id, in.GetLabels()), errs...)
	if len(errs) > 0 {
		return none, errs[0]
	}
	return out, nil
}

// policy is a policy of any kind. Its status is the cluster's, and differs between versions.
type policy[Spec any] struct {
	metav1.TypeMeta
	metav1.ObjectMeta `json:"metadata"`
	Spec              Spec    `json:"spec"`
	Status            ignored `json:"status"`
}

func fromNetworkPolicy(in *policy[networkingv1.NetworkPolicySpec]) (model.Object, field.ErrorList) {
	out, errs := model.FromNetworkPolicy(&networkingv1.NetworkPolicy{ObjectMeta: in.ObjectMeta, Spec: in.Spec})
	return model.Object{Policy: out}, errs
}

// missingFields finds the fields that the CRD requires and whose absence the Go type
// hides. A missing priority would outrank all others, and a missing selector select all.
func missingFields(doc document, kind string) (errs field.ErrorList) {
	type peer struct {
		Pods *struct{ NamespaceSelector, PodSelector *ignored }
	}
	var in struct {
		Spec struct {
			Priority *ignored
			Subject  peer
			Ingress  []struct{ From []peer }
			Egress   []struct{ To []peer }
		}
	}
	path := field.NewPath("spec")
	if err := json.Unmarshal(doc.json, &in); err != nil {
		return field.ErrorList{field.InternalError(path, err)}
	}
	if in.Spec.Priority == nil && kind != model.KindBaselinePolicy {
		errs = append(errs, field.Required(path.Child("priority"), ""))
	}
	check := func(p peer, path *field.Path) {
		if p.Pods != nil && p.Pods.PodSelector == nil {
			errs = append(errs, field.Required(path.Child("pods", "podSelector"), "{} selects all"))
		}
		if p.Pods != nil && p.Pods.NamespaceSelector == nil && kind != model.KindClusterPolicy {
			errs = append(errs, field.Required(path.Child("pods", "namespaceSelector"), "{} selects all"))
		}
	}
	check(in.Spec.Subject, path.Child("subject"))
	for i, rule := range in.Spec.Ingress {
		for k, p := range rule.From {
			check(p, path.Child("ingress").Index(i).Child("from").Index(k))
		}
	}
	for i, rule := range in.Spec.Egress {
		for k, p := range rule.To {
			check(p, path.Child("egress").Index(i).Child("to").Index(k))
		}
	}
	return errs
}

func validateMetadata(id model.ObjectID, labels map[string]string) field.ErrorList {
	path := field.NewPath("metadata")
	var errs field.ErrorList
	check := func(child, name string, validate apivalidation.ValidateNameFunc) {
		if name == "" {
			errs = append(errs, field.Required(path.Child(child), ""))
		} else if causes := validate(name, false); len(causes) > 0 {
			errs = append(errs, field.Invalid(path.Child(child), name, causes[0]))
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
	return append(errs, metavalidation.ValidateLabels(labels, path.Child("labels"))...)
}
