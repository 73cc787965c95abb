package clusterlab

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/google/renameio/v2"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/internal/must"
)

// ExampleAddrs are those of allowed.example and other.example. Nothing has them.
var ExampleAddrs = []netip.Addr{netip.MustParseAddr("203.0.113.7"), netip.MustParseAddr("2001:db8::7")}

// ExampleZone is a Corefile for those two names.
var ExampleZone = fmt.Sprintf(`example {
	hosts /dev/null {
		%s allowed.example other.example
		%s allowed.example other.example
	}
}
`, ExampleAddrs[0], ExampleAddrs[1])

// No name is forwarded. ready answers once the kubernetes plugin has the cluster.
const clusterZone = `. {
	errors
	ready
	kubernetes cluster.local in-addr.arpa ip6.arpa
}
`

// corednsImage is for another cluster. A lab's pods run the machine's program.
const corednsImage = "registry.k8s.io/coredns/coredns:v1.12.1"

const dnsObjects = `---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: coredns, namespace: kube-system}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: coredns}
rules:
  - {apiGroups: ["", discovery.k8s.io], resources: [services, namespaces, endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: coredns}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: coredns}
subjects: [{kind: ServiceAccount, name: coredns, namespace: kube-system}]
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  selector: {k8s-app: kube-dns}
  ipFamilyPolicy: PreferDualStack
  clusterIP: %q
  clusterIPs: %s
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}]
`

// dnsAddrs returns the tenth address of each Service range, where clusters usually have their DNS.
func (p Primary) dnsAddrs() (addrs []netip.Addr) {
	for _, prefix := range p.only(serviceRanges) {
		raw := prefix.Addr().AsSlice()
		raw[len(raw)-1] = 10
		addr, _ := netip.AddrFromSlice(raw)
		addrs = append(addrs, addr)
	}
	return addrs
}

func yamlList(addrs []netip.Addr) string {
	return strings.ReplaceAll(fmt.Sprintf("%q", addrs), " ", ", ")
}

// StartDNS runs CoreDNS as the lab's kube-dns, which every pod's resolv.conf names, and returns
// the Service's addresses. It stays for later tests. Suites that need no names are spared the pod.
func (c *Cluster) StartDNS(t testing.TB) (addresses []netip.AddrPort) {
	t.Helper()
	primary, err := c.Lab(t).dir.primary()
	must.NoError(t, err)
	_, err = c.Kubectl(fmt.Sprintf(dnsObjects, primary.dnsAddrs()[0], yamlList(primary.dnsAddrs())), "apply", "--server-side", "--filename", "-")
	must.NoError(t, err)

	system := &Namespace{Name: metav1.NamespaceSystem, t: t, cluster: c}
	pod := system.Object(PodSpec{Name: "coredns", Node: c.Nodes[1], Corefile: clusterZone + ExampleZone})
	pod.Labels = map[string]string{"k8s-app": "kube-dns"}
	pod.Spec.ServiceAccountName, pod.Spec.AutomountServiceAccountToken = "coredns", nil
	pod.Spec.Containers[0].ReadinessProbe = &corev1.Probe{
		ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: "/ready", Port: intstr.FromInt(8181)}},
		// A busy machine must not take the only resolver out of its Service.
		PeriodSeconds: 1, TimeoutSeconds: 30, FailureThreshold: 30,
	}
	_, err = c.Client.AppsV1().Deployments(system.Name).Create(t.Context(), &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name},
		Spec: appsv1.DeploymentSpec{
			Selector: &metav1.LabelSelector{MatchLabels: pod.Labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels, Annotations: pod.Annotations}, Spec: pod.Spec},
		},
	}, metav1.CreateOptions{})
	if !apierrors.IsAlreadyExists(err) {
		must.NoError(t, err)
	}
	_, err = c.Kubectl("", "rollout", "status", "deployment/coredns", "--namespace", system.Name, "--timeout", Patience.String())
	must.NoError(t, err)
	for _, addr := range primary.dnsAddrs() {
		addresses = append(addresses, netip.AddrPortFrom(addr, 53))
	}
	return addresses
}

// runCoreDNS makes a pod run CoreDNS. Its Corefile is an annotation, which needs no further object.
func (n *Namespace) runCoreDNS(pod *corev1.Pod, corefile string) {
	n.t.Helper()
	mount := func(name, path string, source corev1.VolumeSource) {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
		pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, corev1.VolumeMount{Name: name, MountPath: path})
	}
	pod.Annotations = map[string]string{"corefile": corefile}
	pod.Spec.Containers[0].Command = []string{"/coredns", "-conf", "/config/Corefile"}
	mount("config", "/config", corev1.VolumeSource{DownwardAPI: &corev1.DownwardAPIVolumeSource{Items: []corev1.DownwardAPIVolumeFile{
		{Path: "Corefile", FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.annotations['corefile']"}},
	}}})
	if n.cluster.lab == nil {
		pod.Spec.Containers[0].Image = corednsImage
		return
	}
	program := n.cluster.lab.dir.program("coredns")
	must.NoError(n.t, copyTool("coredns", program))
	mount("program", "/coredns", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: program}})
}

// copyTool puts a program where the nodes can see it, unless it is there.
func copyTool(name, target string) error {
	if _, err := os.Stat(target); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	path, err := controlplane.Tool(name)
	if err != nil {
		return err
	}
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return renameio.WriteFile(target, content, 0o755)
}
