//go:build e2e

package cni_test

import (
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// To map a port, portmap needs iptables or nft on PATH.
func TestHostPortsAreEvaluatedOnThePodsPort(t *testing.T) {
	eachPlace(t, portmap, nil, func(t *testing.T, r *rig) {
		pod := r.NewPod(lab.PodSpec{Name: "web"})
		// The host ports are crossed, so that evaluating them and not the pod's gives the wrong answers.
		pod.Runtime.CapabilityArgs = map[string]any{"portMappings": []lab.Plugin{
			{"hostPort": shut.Number, "containerPort": open.Number, "protocol": "tcp"},
			{"hostPort": open.Number, "containerPort": shut.Number, "protocol": "tcp"},
		}}
		must.NoError(t, pod.Add())
		neighbour := r.AddPod(lab.PodSpec{Name: "neighbour"})
		r.expectEnforced(pod)
		for _, client := range []lab.Peer{r.outside, neighbour} {
			lab.Expect(t,
				lab.Allow(client, pod, open).Via(shut.Number, r.Addrs...),
				lab.Deny(client, pod, shut).Via(open.Number, r.Addrs...))
		}
		must.NoError(t, r.alone("CHECK", pod))
		must.NoError(t, pod.Del())
		r.expectEndpoints("neighbour")
	})
}
