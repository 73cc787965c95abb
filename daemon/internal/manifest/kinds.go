package manifest

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	strictjson "sigs.k8s.io/json"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

var workloadVersions = map[string][]string{
	"Deployment":            {"apps/v1"},
	"StatefulSet":           {"apps/v1"},
	"DaemonSet":             {"apps/v1"},
	"ReplicaSet":            {"apps/v1"},
	"ReplicationController": {"v1"},
	"Job":                   {"batch/v1"},
	"CronJob":               {"batch/v1", "batch/v1beta1"},
}

func isWorkload(kind string) bool { return workloadVersions[kind] != nil }

// foreignPolicyGroups belong to other products that use the same names for their kinds.
var foreignPolicyGroups = []string{"projectcalico.org", "crd.projectcalico.org", "crd.antrea.io", "networking.k8s.aws"}

// otherNetworkingKinds share NetworkPolicy's group. Any other kind there counts as misspelt.
var otherNetworkingKinds = []string{"ClusterCIDR", "IPAddress", "Ingress", "IngressClass", "ServiceCIDR"}

// header is enough of any document to tell what it is.
type header struct {
	metav1.TypeMeta
	Metadata struct {
		Name         string `json:"name"`
		GenerateName string `json:"generateName"`
		Namespace    string `json:"namespace"`

		Annotations map[string]string `json:"annotations"`
	} `json:"metadata"`
	Spec  map[string]ignored `json:"spec"`
	Items []metav1.TypeMeta  `json:"items"`
}

func readHeader(doc document, itemType metav1.TypeMeta) (header, error) {
	// A field of the wrong type stays empty. If it matters, decoding the object reports it.
	var h header
	_ = strictjson.UnmarshalCaseSensitivePreserveInts(doc.json, &h)
	h.APIVersion, h.Kind = cmp.Or(h.APIVersion, itemType.APIVersion), cmp.Or(h.Kind, itemType.Kind)
	// Even in a kind that Latch skips, a second type could hide a policy.
	type typeKeys struct {
		APIVersion ignored `json:"apiVersion"`
		Kind       ignored `json:"kind"`
	}
	if err := checkDuplicates[typeKeys](doc); err != nil {
		return h, fmt.Errorf("%w: is a line of --- missing between two objects?", err)
	}
	return h, nil
}

func (h header) group() string {
	if group, _, ok := strings.Cut(h.APIVersion, "/"); ok {
		return group
	}
	return ""
}

func (h header) hasPolicySpec() bool {
	return slices.ContainsFunc([]string{"podSelector", "policyTypes", "subject", "ingress", "egress"}, func(key string) bool {
		_, ok := h.Spec[key]
		return ok
	})
}

func resemblesPolicy(kind string) bool {
	return slices.ContainsFunc(model.PolicyKinds, func(name string) bool { return model.Resembles(kind, name) })
}

// checkUntyped is for a document that lacks its kind or apiVersion. It tells an
// object that Latch may need from other data, such as a Chart.yaml.
func (h header) checkUntyped() error {
	mayBeRead := h.Kind == "" || model.APIVersions[h.Kind] != nil || isWorkload(h.Kind)
	isObject := mayBeRead && h.Metadata.Name != ""
	isPolicy := resemblesPolicy(h.Kind) || h.hasPolicySpec() || strings.HasSuffix(h.group(), model.NetworkingGroup)
	isList := h.Items != nil && (h.TypeMeta != metav1.TypeMeta{} || len(h.Items) > 0 && h.Items[0].Kind != "")
	switch {
	case !isObject && !isPolicy && !isList:
		return nil
	case h.Kind == "":
		return errors.New("kind: Required value")
	}
	return errors.New("apiVersion: Required value")
}

// wanted reports whether objects of a kind, in h's apiVersion, are to be read.
// A type that looks misspelt is an error, since skipping it could leave pods open.
func (h header) wanted(kind string, workloads bool) (bool, error) {
	versions := model.APIVersions[kind]
	if workloads && isWorkload(kind) {
		versions = workloadVersions[kind]
	}
	if slices.Contains(versions, h.APIVersion) {
		return true, nil
	}
	group := h.group()
	builtIn := !strings.Contains(group, ".") || group == model.NetworkingGroup || group == model.ClusterPolicyGroup || group == v1alpha1.Group
	known := slices.AppendSeq([]string{"List"}, maps.Keys(model.APIVersions))
	if workloads {
		known = slices.AppendSeq(known, maps.Keys(workloadVersions))
	}
	misspelt := slices.ContainsFunc(known, func(name string) bool { return model.Resembles(kind, name) }) ||
		group == model.NetworkingGroup && !slices.Contains(otherNetworkingKinds, kind)
	switch {
	case slices.Contains(foreignPolicyGroups, group):
		return false, nil
	case versions != nil && (builtIn || resemblesPolicy(kind)):
		return false, fmt.Errorf("apiVersion: a %s needs %s, not %q", kind, strings.Join(versions, " or "), h.APIVersion)
	case group == model.ClusterPolicyGroup:
		return false, fmt.Errorf("kind: of %s, Latch enforces only %s, not %q", group, strings.Join(model.PolicyKinds[2:], ", "), kind)
	case h.APIVersion == "v1" && kind == "Status":
		return false, errors.New("this is an API server's error, as after a failed export")
	case resemblesPolicy(kind), builtIn && (misspelt || h.hasPolicySpec()):
		return false, fmt.Errorf("kind: there is no kind %q in %q", h.Kind, h.APIVersion)
	}
	return false, nil
}
