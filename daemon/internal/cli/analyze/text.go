package analyze

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/latch-policy/latch/daemon/internal/model"
)

func podsText(s *model.PodSelector) string {
	pods := "all pods"
	if !s.Pods.Empty() {
		pods = "pods with " + s.Pods.String()
	}
	if s.Namespace != "" {
		return pods + " in " + s.Namespace
	}
	requirements, _ := s.Namespaces.Requirements()
	if name, exact := s.Namespaces.RequiresExactMatch(corev1.LabelMetadataName); exact && len(requirements) == 1 {
		return pods + " in " + name
	}
	if s.Namespaces.Empty() {
		return pods + " in any namespace"
	}
	return pods + " in namespaces with " + s.Namespaces.String()
}

func peerText(p model.Peer) string {
	switch {
	case p.Pods != nil:
		return podsText(p.Pods)
	case p.Service != nil:
		return "the backends of Service " + p.Service.String()
	case p.Nodes != nil && p.Nodes.Empty():
		return "nodes with any labels"
	case p.Nodes != nil:
		return "nodes with " + p.Nodes.String()
	case p.Block != nil && len(p.Block.Except) > 0:
		return fmt.Sprintf("%s except %s", p.Block.Net, strings.Trim(fmt.Sprint(p.Block.Except), "[]"))
	case p.Block != nil:
		return p.Block.Net.String()
	default:
		return p.Domain
	}
}
