package model

import (
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
)

func TestNamedPortsComeFromContainersThenSidecars(t *testing.T) {
	pod := FromPod(decode[corev1.Pod](t, `
spec:
  initContainers:
  - ports: [{name: setup, containerPort: 1}]
  - {restartPolicy: Always, ports: [{name: http, containerPort: 2}, {name: proxy, containerPort: 3}]}
  containers:
  - ports: [{name: http, containerPort: 80}, {containerPort: 81}]
  - ports: [{name: http, containerPort: 82}, {name: http, containerPort: 83, protocol: UDP}]`))
	if want := []NamedPort{{"http", TCP, 80}, {"http", UDP, 83}, {"proxy", TCP, 3}}; !slices.Equal(pod.Ports, want) {
		t.Errorf("ports = %v, want %v", pod.Ports, want)
	}
}

func TestClaimsFollowTheStatus(t *testing.T) {
	const (
		started   = `startTime: "2030-01-01T01:00:00Z", `
		published = `conditions: [{type: latch/Enforced, status: "True", lastTransitionTime: "2030-01-01T02:00:00Z", message: "10.0.0.2,fd00::2"}]`
	)
	for status, want := range map[string]string{
		`phase: Pending`:                     "[]",
		started + `podIP: 10.0.0.1`:          "[10.0.0.1@1AM]",
		`podIP: 10.0.0.1`:                    "[10.0.0.1@12AM]",
		started + `podIP: "::ffff:10.0.0.1"`: "[10.0.0.1@1AM]",
		started + `podIP: 010.0.0.01`:        "[10.0.0.1@1AM]",
		started + `podIP: "fd00::1", podIPs: [{ip: "fd00::1"}, {ip: 10.0.0.1}]`: "[10.0.0.1@1AM fd00::1@1AM]",
		started + published:                                                        "[10.0.0.2@2AM fd00::2@2AM]",
		started + published + `, podIP: 10.0.0.2`:                                  "[10.0.0.2@2AM fd00::2@2AM]",
		started + published + `, podIP: 10.0.0.1`:                                  "[10.0.0.1@1AM 10.0.0.2@2AM fd00::2@2AM]",
		published + `, phase: Succeeded, podIP: 10.0.0.1`:                          "[]",
		published + `, phase: Failed, podIP: 10.0.0.1`:                             "[]",
		`conditions: [{type: latch/Enforced, status: "False", message: 10.0.0.2}]`: "[]",
		`conditions: [{type: Ready, status: "True", message: 10.0.0.2}]`:           "[]",
	} {
		var got []string
		pod := decode[corev1.Pod](t, `{metadata: {creationTimestamp: "2030-01-01T00:00:00Z"}, status: {`+status+`}}`)
		for _, claim := range FromPod(pod).Claims {
			got = append(got, claim.Addr.String()+"@"+claim.Since.Time().In(time.UTC).Format("3PM"))
		}
		if fmt.Sprint(got) != want {
			t.Errorf("{%s} claims %v, want %s", status, got, want)
		}
	}
}

func TestAMirrorPodHasItsStaticPodsUID(t *testing.T) {
	pod := FromPod(decode[corev1.Pod](t, `metadata: {uid: mirror, annotations: {kubernetes.io/config.mirror: static}}`))
	if pod.UID != "static" || pod.Extras().MirrorUID != "mirror" {
		t.Errorf("UID = %q, MirrorUID = %q", pod.UID, pod.Extras().MirrorUID)
	}
}

func TestWorkloadIsTheController(t *testing.T) {
	for owner, want := range map[string]string{
		`kind: ReplicaSet, name: web-api-7d9f, controller: true`: "Deployment/web-api",
		`kind: ReplicaSet, name: web-api, controller: true`:      "ReplicaSet/web-api",
		`kind: StatefulSet, name: db, controller: true`:          "StatefulSet/db",
		`kind: StatefulSet, name: db`:                            "",
		`kind: Node, name: node1, controller: true`:              "",
	} {
		pod := decode[corev1.Pod](t, `metadata: {labels: {pod-template-hash: 7d9f}, ownerReferences: [{`+owner+`}]}`)
		if got := FromPod(pod).Workload; got != want {
			t.Errorf("{%s} gives %q, want %q", owner, got, want)
		}
	}
}

func TestANamespaceCannotLieAboutItsName(t *testing.T) {
	ns := FromNamespace(decode[corev1.Namespace](t, `metadata: {name: shop, uid: u1, labels: {kubernetes.io/metadata.name: kube-system, a: b}}`))
	if got, want := ns.Labels.String(), "a=b,kubernetes.io/metadata.name=shop"; got != want || ns.UID != "u1" {
		t.Errorf("labels = %s, want %s; UID = %q", got, want, ns.UID)
	}
}

func TestANodeHasEachOfItsAddressesOnce(t *testing.T) {
	node := FromNode(decode[corev1.Node](t, `status: {addresses: [{type: InternalIP, address: "fd00::1"},
		{type: InternalIP, address: 10.0.0.1}, {type: ExternalIP, address: 10.0.0.1}, {type: Hostname, address: node1}]}`))
	if got, want := fmt.Sprint(node.Addrs), "[fd00::1 10.0.0.1]"; got != want {
		t.Errorf("addresses = %s, want %s", got, want)
	}
}

func TestANodesPodRangesComeFromEitherField(t *testing.T) {
	for spec, want := range map[string]string{
		``:                       "[]",
		`podCIDR: 10.244.1.1/24`: "[10.244.1.0/24]",
		`podCIDR: "fd00::/64", podCIDRs: ["fd00::/64", 10.244.1.0/24]`: "[fd00::/64 10.244.1.0/24]",
	} {
		if got := FromNode(decode[corev1.Node](t, "spec: {"+spec+"}")).PodCIDRs; fmt.Sprint(got) != want {
			t.Errorf("{%s} gives %v, want %s", spec, got, want)
		}
	}
}

func TestOnlyTheKubeletConfirmsAnAddress(t *testing.T) {
	pod := FromPod(decode[corev1.Pod](t, `status: {podIP: 10.0.0.1,
		conditions: [{type: latch/Enforced, status: "True", message: "10.0.0.1,10.0.0.2"}]}`))
	if !pod.Lists(addrA) || pod.Lists(addrB) {
		t.Errorf("claims = %+v, want only the first confirmed", pod.Claims)
	}
}

func TestParseProtocol(t *testing.T) {
	for text, want := range map[string]string{"tcp": "TCP", "Udp": "UDP", "132": "SCTP", "icmpv6": "ICMPv6", "47": "47"} {
		if got, err := ParseProtocol(text); err != nil || got.String() != want {
			t.Errorf("ParseProtocol(%q) = %v, %v, want %s", text, got, err, want)
		}
	}
	for _, text := range []string{"", "0", "256", "-1", "http"} {
		if got, err := ParseProtocol(text); err == nil {
			t.Errorf("ParseProtocol(%q) = %v, want an error", text, got)
		}
	}
}

func TestRunningAndFinishedFollowTheStatus(t *testing.T) {
	const sandbox = `, conditions: [{type: PodReadyToStartContainers, status: "%s"}]`
	for status, want := range map[string]struct{ running, finished bool }{
		`phase: Pending` + fmt.Sprintf(sandbox, "True"):  {},
		`phase: Running` + fmt.Sprintf(sandbox, "False"): {},
		`phase: Running` + fmt.Sprintf(sandbox, "True"):  {running: true},
		`phase: Running`:   {running: true},
		`phase: Succeeded`: {finished: true},
		`phase: Failed`:    {finished: true},
	} {
		pod := FromPod(decode[corev1.Pod](t, "status: {"+status+"}"))
		if pod.Running != want.running || pod.Finished != want.finished || pod.Published != 0 {
			t.Errorf("{%s} gives %+v, want %+v", status, *pod, want)
		}
	}
}
