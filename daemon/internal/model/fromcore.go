package model

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/api"
)

// FromPod keeps what policy needs of a pod.
func FromPod(in *corev1.Pod) *Pod {
	condition := findCondition(in, api.PodCondition)
	pod := &Pod{
		Key:         Key{Namespace: in.Namespace, Name: in.Name},
		UID:         string(in.UID),
		Labels:      LabelsOf(in.Labels),
		Node:        in.Spec.NodeName,
		Workload:    workloadOf(in),
		HostNetwork: in.Spec.HostNetwork,
		Terminating: in.DeletionTimestamp != nil,
		Running:     in.Status.Phase == corev1.PodRunning && findCondition(in, corev1.PodReadyToStartContainers).Status != corev1.ConditionFalse,
		Finished:    in.Status.Phase == corev1.PodSucceeded || in.Status.Phase == corev1.PodFailed,
		Published:   publishedState(condition),
		Ports:       namedPorts(&in.Spec),
	}
	extras := Extras{HostPorts: hostPortsOf(&in.Spec), Networks: networksOf(&in.ObjectMeta)}
	if !pod.Finished {
		pod.Claims = claimsOf(in, condition)
	}
	// A manifest has no phase, where an API server would write Pending.
	pod.Pending = cmp.Or(in.Status.Phase, corev1.PodPending) == corev1.PodPending && pod.Claims == nil && !pod.HostNetwork && !pod.Terminating
	if static := in.Annotations[corev1.MirrorPodAnnotationKey]; static != "" {
		pod.UID, extras.MirrorUID = static, pod.UID
	}
	pod.SetExtras(extras)
	return pod
}

func workloadOf(pod *corev1.Pod) string {
	owner := metav1.GetControllerOfNoCopy(pod)
	// A node owns all its static pods, which have nothing else in common.
	if owner == nil || owner.Kind == "Node" {
		return ""
	}
	if owner.Kind == "ReplicaSet" {
		if name, ok := strings.CutSuffix(owner.Name, "-"+pod.Labels["pod-template-hash"]); ok {
			return "Deployment/" + name
		}
		if name, ok := strings.CutSuffix(owner.Name, "-"+pod.Labels["rollouts-pod-template-hash"]); ok {
			return "Rollout/" + name
		}
	}
	return owner.Kind + "/" + owner.Name
}

// scheduledJob matches the name that a CronJob gives a Job: its own, and the
// minutes since 1970. A date such as 20260131 is a smaller number than any since 2021.
var scheduledJob = regexp.MustCompile(`^Job/(.+)-(2[7-9]|[3-9]\d)\d{6}$`)

// Recurring returns the CronJob of a scheduled Job, and any other workload as it is.
func Recurring(workload string) string {
	if match := scheduledJob.FindStringSubmatch(workload); match != nil {
		return "CronJob/" + match[1]
	}
	return workload
}

// namedPorts resolves names as a Service does: containers come before
// sidecars, and the first declaration of a name and protocol wins.
func namedPorts(spec *corev1.PodSpec) []NamedPort {
	var ports []NamedPort
	taken := map[NamedPort]bool{}
	declare := func(c *corev1.Container) {
		for _, p := range c.Ports {
			protocol, known := portProtocol(p.Protocol)
			name := NamedPort{Name: p.Name, Protocol: protocol}
			if p.Name != "" && known && validPort(p.ContainerPort) && !taken[name] {
				taken[name] = true
				ports = append(ports, NamedPort{Name: p.Name, Protocol: protocol, Port: uint16(p.ContainerPort)})
			}
		}
	}
	for i := range spec.Containers {
		declare(&spec.Containers[i])
	}
	for i := range spec.InitContainers {
		if c := &spec.InitContainers[i]; c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways {
			declare(c)
		}
	}
	return ports
}

func claimsOf(pod *corev1.Pod, condition corev1.PodCondition) []Claim {
	status := &pod.Status
	var claims []Claim
	claim := func(text string, since time.Time, published bool) {
		addr, ok := parseAddr(text)
		if !ok {
			return
		}
		i := slices.IndexFunc(claims, func(c Claim) bool { return c.Addr == addr })
		if i < 0 {
			claims = append(claims, Claim{Addr: addr, Since: SecondOf(since), Unconfirmed: published})
		} else {
			claims[i].Since = max(claims[i].Since, SecondOf(since))
		}
	}
	started := pod.CreationTimestamp.Time
	if status.StartTime != nil {
		started = status.StartTime.Time
	}
	claim(status.PodIP, started, false)
	for _, ip := range status.PodIPs {
		claim(ip.IP, started, false)
	}
	for _, text := range publishedAddrs(condition) {
		claim(strings.TrimSpace(text), condition.LastTransitionTime.Time, true)
	}
	slices.SortFunc(claims, func(a, b Claim) int { return a.Addr.Compare(b.Addr) })
	return claims
}

// FromNamespace keeps what policy needs of a namespace.
func FromNamespace(in *corev1.Namespace) *Namespace {
	return &Namespace{Name: in.Name, UID: string(in.UID), Labels: LabelsOf(in.Labels).With(labels.Set{corev1.LabelMetadataName: in.Name})}
}
