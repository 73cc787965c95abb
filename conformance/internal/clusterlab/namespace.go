package clusterlab

import (
	"context"
	"fmt"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/internal/must"
)

// A Namespace holds one test's objects. Its methods end that test on an error.
type Namespace struct {
	Name string

	t       testing.TB
	cluster *Cluster
}

// Namespace makes a namespace with a fresh name, and deletes it after the test.
func (c *Cluster) Namespace(t testing.TB) *Namespace {
	t.Helper()
	namespaces := c.Client.CoreV1().Namespaces()
	created, err := namespaces.Create(t.Context(), &corev1.Namespace{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "latch-test-"},
	}, metav1.CreateOptions{})
	must.NoError(t, err)
	t.Cleanup(func() {
		if err := namespaces.Delete(context.Background(), created.Name, metav1.DeleteOptions{}); err != nil {
			t.Error(err)
		}
	})
	must.Within(t, Patience, func() error {
		_, err := c.Client.CoreV1().ServiceAccounts(created.Name).Get(t.Context(), "default", metav1.GetOptions{})
		return err
	})
	return &Namespace{Name: created.Name, t: t, cluster: c}
}

// Policy creates a NetworkPolicy from the YAML of its spec. It does not wait
// for the policy to take effect.
func (n *Namespace) Policy(name, spec string) {
	n.t.Helper()
	policy := &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Name: name}}
	must.NoError(n.t, yaml.UnmarshalStrict([]byte(spec), &policy.Spec))
	_, err := n.cluster.Client.NetworkingV1().NetworkPolicies(n.Name).Create(n.t.Context(), policy, metav1.CreateOptions{})
	must.NoError(n.t, err)
}

// Service creates a Service over the pods labelled app, for TCP and UDP, and
// returns its address in each of the cluster's families.
func (n *Namespace) Service(app string, port uint16, targetPort int) []netip.AddrPort {
	n.t.Helper()
	service, err := n.cluster.Client.CoreV1().Services(n.Name).Create(n.t.Context(), &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: app},
		Spec: corev1.ServiceSpec{
			Selector:       map[string]string{"app": app},
			IPFamilyPolicy: new(corev1.IPFamilyPolicyPreferDualStack),
			Ports: []corev1.ServicePort{
				{Name: "tcp", Protocol: corev1.ProtocolTCP, Port: int32(port), TargetPort: intstr.FromInt(targetPort)},
				{Name: "udp", Protocol: corev1.ProtocolUDP, Port: int32(port), TargetPort: intstr.FromInt(targetPort)},
			},
		},
	}, metav1.CreateOptions{})
	must.NoError(n.t, err)
	var addresses []netip.AddrPort
	for _, address := range service.Spec.ClusterIPs {
		addresses = append(addresses, netip.AddrPortFrom(netip.MustParseAddr(address), port))
	}
	return addresses
}

// A PodSpec describes a pod with one container of the stand-in.
type PodSpec struct {
	Name string
	App  string // the value of the label "app"; Name if empty
	Node string
	Args []string // a command of the stand-in, such as "echo", "7000"; "pause" if empty
	// Corefile, if set, has the container run CoreDNS instead.
	Corefile string
}

// Object returns the pod that spec describes, for tests that create it themselves.
func (n *Namespace) Object(spec PodSpec) *corev1.Pod {
	if spec.App == "" {
		spec.App = spec.Name
	}
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: n.Name, Name: spec.Name, Labels: map[string]string{"app": spec.App}},
		Spec: corev1.PodSpec{
			NodeName:                      spec.Node,
			Containers:                    []corev1.Container{{Name: "main", Image: n.cluster.Image, Args: spec.Args}},
			TerminationGracePeriodSeconds: new(int64(1)),
			AutomountServiceAccountToken:  new(false),
		},
	}
	if spec.Corefile != "" {
		n.runCoreDNS(pod, spec.Corefile)
	}
	return pod
}

// Pods creates the pods side by side and waits until each is ready.
func (n *Namespace) Pods(specs ...PodSpec) []*Pod {
	n.t.Helper()
	api := n.cluster.Client.CoreV1().Pods(n.Name)
	for _, spec := range specs {
		_, err := api.Create(n.t.Context(), n.Object(spec), metav1.CreateOptions{})
		must.NoError(n.t, err)
	}
	var pods []*Pod
	for _, spec := range specs {
		pods = append(pods, n.WaitForPod(spec.Name))
	}
	return pods
}

// WaitForPod waits until the pod is ready, and returns it with its present addresses.
func (n *Namespace) WaitForPod(name string) *Pod {
	n.t.Helper()
	pod := &Pod{Name: name, namespace: n}
	must.Within(n.t, Patience, func() error {
		object, err := n.cluster.Client.CoreV1().Pods(n.Name).Get(n.t.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if !IsReady(object) {
			return fmt.Errorf("pod %s is not ready: %s", name, object.Status.String())
		}
		pod.Node = object.Spec.NodeName
		for _, address := range object.Status.PodIPs {
			pod.Addresses = append(pod.Addresses, netip.MustParseAddr(address.IP))
		}
		return nil
	})
	return pod
}

// IsReady reports whether the pod is ready and has an address.
func IsReady(pod *corev1.Pod) bool {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodReady {
			return condition.Status == corev1.ConditionTrue && pod.Status.PodIP != ""
		}
	}
	return false
}
