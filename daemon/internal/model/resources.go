package model

import (
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Resources returns where an API server may keep a kind, in the order of APIVersions.
func Resources(kind string) (resources []schema.GroupVersionResource) {
	for _, version := range APIVersions[kind] {
		plural, _ := meta.UnsafeGuessKindToResource(schema.FromAPIVersionAndKind(version, kind))
		resources = append(resources, plural)
	}
	return resources
}

var shortNames = map[string]string{
	KindNetworkPolicy: "netpol", KindLatchPolicy: "lnp", KindClusterPolicy: "cnp", KindAdminPolicy: "anp", KindBaselinePolicy: "banp",
}

// PolicyKindOf returns the kind of policy that a word names to kubectl, or "".
func PolicyKindOf(word string) string {
	for _, kind := range PolicyKinds {
		gvr := Resources(kind)[0]
		name := strings.TrimSuffix(strings.ToLower(word), "."+gvr.Group)
		if name == strings.ToLower(kind) || name == gvr.Resource || name == shortNames[kind] {
			return kind
		}
	}
	return ""
}

// VersionNumber returns a resource version as a number, or 0 if it is none. Only those of one kind can be compared.
func VersionNumber(resourceVersion string) uint64 {
	n, err := strconv.ParseUint(resourceVersion, 10, 64)
	if err != nil {
		return 0
	}
	return n
}
