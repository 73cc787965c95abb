package bigcluster

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
)

const (
	nameLabel = "app.kubernetes.io/name"
	podLabel  = "statefulset.kubernetes.io/pod-name"
)

var (
	created = metav1.NewTime(time.Date(2025, 1, 1, 0, 0, 0, 0, time.UTC))
	digest  = strings.Repeat("0123456789abcdef", 4)
	amounts = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("250m"), corev1.ResourceMemory: resource.MustParse("512Mi")}
)

func uid(kind, n int) types.UID {
	return types.UID(fmt.Sprintf("%08x-0000-4000-8000-%012x", kind, uint32(n)))
}

// managed returns a field manager's record, of about 27 bytes for each field.
func managed(manager string, fields int) metav1.ManagedFieldsEntry {
	var text strings.Builder
	for n := range fields {
		fmt.Fprintf(&text, `"f:someManagedField%03d":{},`, n)
	}
	return metav1.ManagedFieldsEntry{
		Manager: manager, Operation: metav1.ManagedFieldsOperationUpdate, APIVersion: "v1", Time: &created,
		FieldsType: "FieldsV1", FieldsV1: metav1.NewFieldsV1(`{"f:spec":{` + text.String() + `".":{}}}`),
	}
}

var managers = []metav1.ManagedFieldsEntry{managed("kube-controller-manager", 75), managed("kubelet", 30)}

func team(namespace int) string { return fmt.Sprint("team-", namespace/10) }

func namespaceObject(n int) *corev1.Namespace {
	labels := map[string]string{corev1.LabelMetadataName: namespaceName(n), "pod-security.kubernetes.io/enforce": "baseline"}
	if n >= len(systemNamespaces) {
		labels["team"], labels["env"] = team(n), []string{"prod", "staging", "dev"}[n%3]
	}
	return &corev1.Namespace{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Namespace"},
		ObjectMeta: metav1.ObjectMeta{Name: namespaceName(n), UID: uid(1, n), CreationTimestamp: created, Labels: labels},
		Status:     corev1.NamespaceStatus{Phase: corev1.NamespaceActive},
	}
}

// NodeName names the nth of a cluster's other nodes.
func NodeName(n int) string {
	if n < 0 {
		return LocalNode
	}
	return fmt.Sprintf("ip-172-16-%d-%d.eu-west-1.compute.internal", n>>8, n&255)
}

func nodeAddr(n int) string { return fmt.Sprintf("172.16.%d.%d", (n+2)>>8, (n+2)&255) }

func nodeObject(n int) *corev1.Node {
	node := &corev1.Node{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
		ObjectMeta: metav1.ObjectMeta{Name: NodeName(n), UID: uid(2, n), CreationTimestamp: created, ManagedFields: managers, Labels: map[string]string{
			corev1.LabelHostname: NodeName(n), corev1.LabelArchStable: "amd64", corev1.LabelOSStable: "linux",
			"beta.kubernetes.io/arch": "amd64", "beta.kubernetes.io/os": "linux", corev1.LabelInstanceTypeStable: "m6i.4xlarge",
			corev1.LabelTopologyRegion: "eu-west-1", corev1.LabelTopologyZone: fmt.Sprint("eu-west-1-", (n+3)%3), "pool": fmt.Sprint("pool-", n/250),
		}},
		Status: corev1.NodeStatus{
			Capacity: amounts, Allocatable: amounts,
			Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: nodeAddr(n)}, {Type: corev1.NodeHostName, Address: NodeName(n)}},
		},
	}
	if n >= 0 {
		node.Spec.PodCIDRs = []string{fmt.Sprintf("10.%d.%d.0/24", 128+n>>8, n&255)}
	}
	for i := range 30 {
		image := fmt.Sprint("registry.example/team/image-", i)
		node.Status.Images = append(node.Status.Images, corev1.ContainerImage{Names: []string{image + "@sha256:" + digest, image + ":1.2.3"}, SizeBytes: 1 << 27})
	}
	return node
}

// Object returns the pod as an API server has it: about 6 kB, little of which policy needs.
func (p *Pod) Object() *corev1.Pod {
	labels := map[string]string{
		nameLabel: p.workload.name, "app.kubernetes.io/instance": p.workload.name + "-" + team(p.namespace),
		"app.kubernetes.io/version": "1." + p.hash[:2], "app.kubernetes.io/managed-by": "Helm", "helm.sh/chart": p.workload.name + "-0." + p.hash[:1],
		"tier": []string{"frontend", "backend", "data"}[int(p.hash[9])%3],
	}
	owner := metav1.OwnerReference{APIVersion: "apps/v1", Kind: p.kind, Name: p.workload.name, UID: uid(3, p.namespace), Controller: new(true)}
	switch p.kind {
	case "ReplicaSet":
		labels["pod-template-hash"], owner.Name = p.hash, owner.Name+"-"+p.hash
	case "StatefulSet":
		labels["controller-revision-hash"], labels[podLabel], labels["apps.kubernetes.io/pod-index"] = owner.Name+"-"+p.hash, p.name, fmt.Sprint(p.index)
	case "Job":
		owner.APIVersion = "batch/v1"
		for _, prefix := range []string{"", "batch.kubernetes.io/"} {
			labels[prefix+"job-name"], labels[prefix+"controller-uid"] = owner.Name, p.hash+string(owner.UID[10:])
		}
	}
	pod := &corev1.Pod{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{
			Namespace: namespaceName(p.namespace), Name: p.name, GenerateName: owner.Name + "-", UID: uid(4, p.serial), CreationTimestamp: created,
			Labels: labels, OwnerReferences: []metav1.OwnerReference{owner}, ManagedFields: managers,
			Annotations: map[string]string{"checksum/config": digest, "prometheus.io/scrape": "true", "prometheus.io/port": "9090"},
		},
		Spec: corev1.PodSpec{
			NodeName: NodeName(p.node), ServiceAccountName: p.workload.name, Containers: containers, Volumes: volumes, Tolerations: tolerations,
			RestartPolicy: corev1.RestartPolicyAlways, DNSPolicy: corev1.DNSClusterFirst, SchedulerName: corev1.DefaultSchedulerName,
		},
		Status: corev1.PodStatus{Phase: corev1.PodPending, QOSClass: corev1.PodQOSGuaranteed},
	}
	if p.ending {
		pod.DeletionTimestamp = &created
	}
	if p.Addr.IsValid() {
		p.run(&pod.Status)
	}
	return pod
}

func (p *Pod) run(status *corev1.PodStatus) {
	status.Phase, status.StartTime, status.HostIP = corev1.PodRunning, &created, nodeAddr(p.node)
	status.PodIP, status.PodIPs = p.Addr.String(), []corev1.PodIP{{IP: p.Addr.String()}}
	status.Conditions = []corev1.PodCondition{{Type: "latch/Enforced", Status: corev1.ConditionTrue, LastTransitionTime: created, Reason: "PolicyInForce", Message: status.PodIP}}
	for _, kind := range []corev1.PodConditionType{corev1.PodReadyToStartContainers, corev1.PodInitialized, corev1.PodReady, corev1.ContainersReady, corev1.PodScheduled} {
		status.Conditions = append(status.Conditions, corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue, LastTransitionTime: created})
	}
	for _, c := range containers {
		status.ContainerStatuses = append(status.ContainerStatuses, corev1.ContainerStatus{
			Name: c.Name, Ready: p.ready, Image: c.Image, ImageID: c.Image + "@sha256:" + digest, ContainerID: "containerd://" + digest,
			State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: created}}, Resources: &c.Resources,
		})
	}
}

var containers = []corev1.Container{container("main", "http", 8080, 12), container("exporter", "metrics", 9090, 3)}

func container(name, portName string, port int32, variables int) corev1.Container {
	probe := &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: "/healthz", Port: intstr.FromString(portName)}}}
	c := corev1.Container{
		Name: name, Image: "registry.example/team/" + name + ":1.2.3", Args: []string{"--config=/etc/app/config.yaml", "--log-format=json"},
		Ports:     []corev1.ContainerPort{{Name: portName, ContainerPort: port, Protocol: corev1.ProtocolTCP}},
		Resources: corev1.ResourceRequirements{Requests: amounts, Limits: amounts}, LivenessProbe: probe, ReadinessProbe: probe,
		VolumeMounts: []corev1.VolumeMount{
			{Name: "config", MountPath: "/etc/app"}, {Name: "kube-api-access", MountPath: "/var/run/secrets/kubernetes.io/serviceaccount", ReadOnly: true},
		},
		TerminationMessagePath: corev1.TerminationMessagePathDefault, ImagePullPolicy: corev1.PullIfNotPresent,
	}
	for n := range variables {
		c.Env = append(c.Env, corev1.EnvVar{Name: fmt.Sprint("APP_SETTING_", n), Value: "https://service.example/v1"})
	}
	return c
}

var volumes = []corev1.Volume{
	{Name: "config", VolumeSource: corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: "config"}}}},
	{Name: "kube-api-access", VolumeSource: corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{
		{ServiceAccountToken: &corev1.ServiceAccountTokenProjection{Path: "token", ExpirationSeconds: new(int64(3607))}},
		{ConfigMap: &corev1.ConfigMapProjection{LocalObjectReference: corev1.LocalObjectReference{Name: "kube-root-ca.crt"}}},
	}}}},
}

var tolerations = []corev1.Toleration{
	{Key: corev1.TaintNodeNotReady, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: new(int64(300))},
	{Key: corev1.TaintNodeUnreachable, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: new(int64(300))},
}
