package wire

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// CheckNames returns a warning for each name in a valid filter that no new
// record can have. The daemon's own node, here, needs no Node object.
func CheckNames(s *model.State, here string, spec *adminv1.FlowFilter) (warnings []string) {
	for _, warning := range []string{
		checkNamespace(s, spec.GetNamespace()), checkEnd(s, here, spec.GetFrom()), checkEnd(s, here, spec.GetTo()), checkEnd(s, here, spec.GetEither()),
	} {
		if warning != "" && !slices.Contains(warnings, warning) {
			warnings = append(warnings, warning)
		}
	}
	return warnings
}

func checkNamespace(s *model.State, name string) string {
	if name == "" || s.HasNamespace(name) || s.Members(name).Count() > 0 {
		return ""
	}
	return fmt.Sprintf("namespace %q not found", name)
}

func checkEnd(s *model.State, here, text string) string {
	if node, ok := strings.CutPrefix(text, "node:"); ok {
		if node == here || s.Node(node) != nil {
			return ""
		}
		return fmt.Sprintf("node %q not found", node)
	}
	namespace, _, named := strings.Cut(text, "/")
	selects, err := partyFilter(text)
	if _, notNetwork := netip.ParsePrefix(text); !named || notNetwork == nil || err != nil {
		return ""
	}
	if warning := checkNamespace(s, namespace); warning != "" {
		return warning
	}
	pods := s.PodsIn(namespace)
	for _, sandbox := range s.Sandboxes() {
		pods = append(pods, sandbox.Pod)
	}
	pods = slices.DeleteFunc(pods, func(pod *model.Pod) bool { return !selects(Party(model.Party{Pod: pod}, 0)) })
	switch {
	case len(pods) == 0:
		return fmt.Sprintf("pod or workload %q not found", text)
	case !slices.ContainsFunc(pods, func(pod *model.Pod) bool { return !pod.HostNetwork }):
		return fmt.Sprintf("%s is on the host's network, so its traffic is recorded as that of node:%s", text, pods[0].Node)
	default:
		return ""
	}
}
