//go:build e2e

package install_test

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/latch-policy/latch/internal/must"
)

// rights says, for each container of both DaemonSets, what it has beyond nothing.
func rights(t *testing.T, values string) map[string]string {
	t.Helper()
	found := map[string]string{}
	for _, file := range []string{"daemonset.yaml", "remove.yaml"} {
		pod := podOf(t, file, values)
		for _, c := range slices.Concat(pod.InitContainers, pod.Containers) {
			s := c.SecurityContext
			if !*s.ReadOnlyRootFilesystem {
				t.Errorf("%q: %s can write to its root", values, c.Name)
			}
			if s.Privileged != nil {
				found[c.Name] = "privileged"
				continue
			}
			filtered := s.SeccompProfile.Type == corev1.SeccompProfileTypeRuntimeDefault
			if *s.AllowPrivilegeEscalation || !slices.Equal(s.Capabilities.Drop, []corev1.Capability{"ALL"}) || filtered == (c.Name == "remove") {
				t.Errorf("%q: %s has %v", values, c.Name, s)
			}
			found[c.Name] = strings.Trim(fmt.Sprint(s.Capabilities.Add), "[]")
		}
	}
	return found
}

var defaultRights = map[string]string{
	"preflight": "DAC_OVERRIDE NET_ADMIN NET_RAW SYS_ADMIN SYS_PTRACE",
	"mount":     "SYS_ADMIN SYS_CHROOT SYS_PTRACE",
	"latchd":    "NET_ADMIN NET_RAW SYS_ADMIN SYS_PTRACE",
	"installer": "CHOWN DAC_OVERRIDE FOWNER LEASE",
	"remove":    "BPF CHOWN DAC_OVERRIDE FOWNER LEASE NET_ADMIN",
	"done":      "",
}

func TestContainersHaveNamedCapabilities(t *testing.T) {
	const gone, oldKernel = "-", "NET_ADMIN NET_RAW SYS_ADMIN SYS_PTRACE SYS_RESOURCE"
	for values, changes := range map[string]map[string]string{
		"":            nil,
		"preset: eks": {"latchd": oldKernel, "preflight": "DAC_OVERRIDE " + oldKernel},
		"security: {extraCapabilities: [SYS_RESOURCE]}": {"latchd": oldKernel, "preflight": "DAC_OVERRIDE " + oldKernel},
		"security: {hostPID: false}":                    {"mount": gone, "latchd": "NET_ADMIN NET_RAW SYS_ADMIN", "preflight": "DAC_OVERRIDE NET_ADMIN NET_RAW SYS_ADMIN"},
		"security: {privileged: true}":                  {"mount": gone, "latchd": "privileged", "preflight": "privileged", "remove": "privileged"},
	} {
		want := maps.Clone(defaultRights)
		maps.Copy(want, changes)
		maps.DeleteFunc(want, func(_, rights string) bool { return rights == gone })
		if got := rights(t, values); !maps.Equal(got, want) {
			t.Errorf("%q: got %q, want %q", values, got, want)
		}
	}
}

func TestSecurityPageExplainsEachCapability(t *testing.T) {
	page, err := os.ReadFile("../SECURITY.md")
	must.NoError(t, err)
	for container, capabilities := range rights(t, "preset: eks") {
		for capability := range strings.FieldsSeq(capabilities) {
			if !strings.Contains(string(page), "`"+capability+"`") {
				t.Errorf("SECURITY.md does not say why %s has %s", container, capability)
			}
		}
	}
}

// An API server before 1.30 knows AppArmor only by annotations.
func TestOldClustersGetAppArmorAnnotations(t *testing.T) {
	out, err := template(t, "chart", "admissionPolicy: {enabled: false}", "--kube-version=1.29.5-eks").CombinedOutput()
	must.NoError(t, err)
	if strings.Contains(string(out), "appArmorProfile") {
		t.Error("the field is set")
	}
	for _, container := range []string{"preflight", "mount", "latchd", "remove"} {
		if !strings.Contains(string(out), "\n        container.apparmor.security.beta.kubernetes.io/"+container+": unconfined\n") {
			t.Errorf("%s lacks the annotation", container)
		}
	}
}
