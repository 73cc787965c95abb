package model

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestAPodsNetworksAreReadAsMultusReadsThem(t *testing.T) {
	unreadable := []Network{{}}
	for _, c := range []struct {
		networks, defaultNetwork string
		want                     []Network
	}{
		{"", "", nil},
		{"[]", "", nil},
		{"a, infra / b @ data0 ,c", "", []Network{{"shop/a", "net1"}, {"infra/b", "data0"}, {"shop/c", "net3"}}},
		{`[{"name": "a", "ips": ["192.0.2.1/24"]}, {"NAME": "b", "namespace": "infra", "interface": "x"}, {"name": "c", "interfaceRequest": "y"}]`, "",
			[]Network{{"shop/a", "net1"}, {"infra/b", "x"}, {"shop/c", "y"}}},
		{"a", "fast", []Network{{"kube-system/fast", ""}, {"shop/a", "net1"}}},
		{"", `[{"name": "fast", "namespace": "infra"}]`, []Network{{"infra/fast", ""}}},
		{`{"name": "a"}`, "", unreadable},
		{`[{"name": "a"}`, "", unreadable},
		{"a@eth0", "", unreadable},
		{strings.Repeat("a,", 1000), "", unreadable},
		{strings.Repeat("a", 1000), "", unreadable},
	} {
		annotations := map[string]string{NetworksAnnotation: c.networks, DefaultNetworkAnnotation: c.defaultNetwork}
		pod := FromPod(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Annotations: annotations}})
		if !slices.Equal(pod.Extras().Networks, c.want) {
			t.Errorf("%.80q and %q: got %q, want %q", c.networks, c.defaultNetwork, pod.Extras().Networks, c.want)
		}
	}
}
