package manifest

import (
	"fmt"
	"slices"
	"strings"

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

// otherKinds lists the rest of each API group that has a kind of ours, so that
// a misspelt kind can be told from an unrelated one.
var otherKinds = map[string][]string{
	"": {
		"Binding", "ComponentStatus", "Config", "ConfigMap", "Endpoints", "Event", "LimitRange", "PersistentVolume",
		"PersistentVolumeClaim", "PodTemplate", "ResourceQuota", "Secret", "Service", "ServiceAccount",
	},
	"apps":                   {"ControllerRevision"},
	"batch":                  {},
	model.NetworkingGroup:    {"ClusterCIDR", "IPAddress", "Ingress", "IngressClass", "ServiceCIDR"},
	model.ClusterPolicyGroup: {},
}

// foreignPolicyGroups belong to other products that use our policies' kind names.
var foreignPolicyGroups = []string{"projectcalico.org", "crd.projectcalico.org", "crd.antrea.io", "networking.k8s.aws"}

// wanted reports whether objects of this type are to be read. A type that
// looks like a slip of the pen is an error: to skip it could leave pods open.
func wanted(apiVersion, kind string, workloads bool) (bool, error) {
	group, _, hasGroup := strings.Cut(apiVersion, "/")
	if !hasGroup {
		group = ""
	}
	versions, ours := model.APIVersions[kind]
	if !ours {
		if versions, ours = workloadVersions[kind]; ours && !workloads {
			return false, nil
		}
	}
	if slices.Contains(versions, apiVersion) {
		return true, nil
	}
	others, listed := otherKinds[group]
	isPolicy := strings.EqualFold(kind, model.KindNetworkPolicy) || strings.EqualFold(kind, model.KindClusterPolicy)
	switch {
	case slices.Contains(foreignPolicyGroups, group), slices.Contains(others, kind):
		return false, nil
	case ours && (isPolicy || listed || !strings.Contains(group, ".")):
		return false, fmt.Errorf("apiVersion: a %s needs %s, not %q", kind, strings.Join(versions, " or "), apiVersion)
	case group == model.ClusterPolicyGroup:
		return false, fmt.Errorf("kind: of %s, Latch enforces only %s, not %q", group, model.KindClusterPolicy, kind)
	case listed || isPolicy:
		return false, fmt.Errorf("kind: there is no kind %q in %q", kind, apiVersion)
	}
	return false, nil
}
