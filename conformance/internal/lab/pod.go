package lab

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/netip"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	k8stypes "k8s.io/apimachinery/pkg/types"

	"github.com/latch-policy/latch/internal/must"
)

// PodSpec describes a pod.
type PodSpec struct {
	// Namespace defaults to "default".
	Namespace, Name string
	Labels          Labels
	// Ports are the container's named ports.
	Ports map[string]Port
	// Addrs asks host-local for these addresses.
	Addrs []netip.Addr
}

// Spec describes the pod "name" or "namespace/name", with labels written "key=value".
func Spec(name string, labels ...string) PodSpec {
	s := PodSpec{Name: name, Labels: Labels{}}
	if namespace, name, ok := strings.Cut(name, "/"); ok {
		s.Namespace, s.Name = namespace, name
	}
	for _, label := range labels {
		key, value, _ := strings.Cut(label, "=")
		s.Labels[key] = value
	}
	return s
}

// Pod is a sandbox and its Pod object. Its Name is "namespace/name".
type Pod struct {
	*Host
	Node *Node
	// Object is what the manifests say. Change it with Update.
	Object *corev1.Pod
	// Runtime is what the chain is told. It may be changed between calls.
	Runtime *libcni.RuntimeConf
	// Result is what the latest successful ADD returned.
	Result types.Result
}

// AddPod starts a pod as a kubelet would: its object, then ADD, then its
// status.podIPs. When it returns, every running latchd knows the addresses.
func (n *Node) AddPod(spec PodSpec) *Pod {
	t := n.lab.t
	t.Helper()
	p := n.NewPod(spec)
	must.NoError(t, p.Add())
	must.NoError(t, p.Publish())
	if len(n.lab.Nodes()) > 1 {
		n.lab.Sync()
	}
	return p
}

// NewPod writes a pod's object and makes its empty sandbox, ready for Add.
func (n *Node) NewPod(spec PodSpec) *Pod {
	n.lab.t.Helper()
	p, err := n.NewSandbox(spec)
	must.NoError(n.lab.t, err)
	must.NoError(n.lab.t, p.WriteObject())
	return p
}

// NewSandbox makes the empty sandbox of a pod that the manifests do not hold yet.
func (n *Node) NewSandbox(spec PodSpec) (*Pod, error) {
	namespace, id := cmp.Or(spec.Namespace, "default"), strings.ToLower(rand.Text())
	h, err := n.lab.newHost(namespace+"/"+spec.Name, n.NetNSDir)
	if err != nil {
		return nil, err
	}
	container := corev1.Container{Name: "main", Image: "none"}
	for name, port := range spec.Ports {
		container.Ports = append(container.Ports, corev1.ContainerPort{
			Name: name, ContainerPort: int32(port.Number), Protocol: corev1.Protocol(strings.ToUpper(port.Protocol)),
		})
	}
	p := &Pod{Host: h, Node: n}
	p.Object = &corev1.Pod{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: spec.Name, UID: k8stypes.UID("uid-" + id), Labels: spec.Labels},
		Spec:       corev1.PodSpec{NodeName: n.Name, Containers: []corev1.Container{container}},
	}
	p.Runtime = &libcni.RuntimeConf{ContainerID: id, NetNS: h.NetNS, IfName: "eth0", Args: [][2]string{
		{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", namespace}, {"K8S_POD_NAME", spec.Name},
		{"K8S_POD_INFRA_CONTAINER_ID", id}, {"K8S_POD_UID", string(p.Object.UID)},
	}}
	if spec.Addrs != nil {
		// host-local takes one address from CNI_ARGS, and any number from this capability.
		p.Runtime.CapabilityArgs = map[string]any{"ips": spec.Addrs}
	}
	return p, nil
}

// Add runs the chain's ADD, and takes the pod's addresses from the result.
func (p *Pod) Add() error {
	return p.call("ADD", func(cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		result, err := cni.AddNetworkList(context.Background(), list, p.Runtime)
		if err != nil {
			return err
		}
		current, err := types100.GetResult(result)
		if err != nil {
			return err
		}
		p.Result, p.Addrs = result, nil
		for _, ip := range current.IPs {
			addr, _ := netip.AddrFromSlice(ip.Address.IP)
			p.Addrs = append(p.Addrs, addr.Unmap())
		}
		return nil
	})
}

// Check runs the chain's CHECK.
func (p *Pod) Check() error {
	return p.call("CHECK", func(cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.CheckNetworkList(context.Background(), list, p.Runtime)
	})
}

// Del runs the chain's DEL. The namespace and the object stay.
func (p *Pod) Del() error {
	return p.call("DEL", func(cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.DelNetworkList(context.Background(), list, p.Runtime)
	})
}

func (p *Pod) call(verb string, f func(*libcni.CNIConfig, *libcni.NetworkConfigList) error) error {
	if err := p.Node.CNI(f); err != nil {
		return fmt.Errorf("%s %s: %w", verb, p.Name, err)
	}
	return nil
}

// Delete ends a pod as a kubelet would: DEL, then its namespace, then its object.
func (p *Pod) Delete() error {
	if err := p.Del(); err != nil {
		return err
	}
	p.Destroy()
	return p.RemoveObject()
}

// Publish writes the pod's addresses into its object's status, and does not wait.
func (p *Pod) Publish() error {
	p.Object.Status = corev1.PodStatus{Phase: corev1.PodRunning}
	for _, addr := range p.Addrs {
		p.Object.Status.PodIP = cmp.Or(p.Object.Status.PodIP, addr.String())
		p.Object.Status.PodIPs = append(p.Object.Status.PodIPs, corev1.PodIP{IP: addr.String()})
	}
	return p.WriteObject()
}

// Update edits the pod's object, and returns once the change is in force.
func (p *Pod) Update(edit func(*corev1.Pod)) {
	l := p.Node.lab
	l.t.Helper()
	edit(p.Object)
	must.NoError(l.t, p.WriteObject())
	l.Sync()
}

// Relabel replaces the pod's labels, and returns once the change is in force.
func (p *Pod) Relabel(labels Labels) {
	p.Node.lab.t.Helper()
	p.Update(func(pod *corev1.Pod) { pod.Labels = labels })
}

// WriteObject puts Object in every node's manifests, and does not wait.
func (p *Pod) WriteObject() error { return p.Node.lab.writeObject(p.file(), p.Object) }

// RemoveObject takes the pod from every node's manifests, and does not wait.
func (p *Pod) RemoveObject() error { return p.Node.lab.remove(p.file()) }

func (p *Pod) file() string { return "pod." + p.Object.Namespace + "." + p.Object.Name + ".json" }

// HostVeth returns the node's end of the pod's eth0.
func (p *Pod) HostVeth() netlink.Link {
	t := p.Node.lab.t
	t.Helper()
	var peer netlink.Link
	must.NoError(t, p.Link("eth0", func(eth0 netlink.Link) error {
		return p.Node.Do(func() (err error) {
			peer, err = netlink.LinkByIndex(eth0.Attrs().ParentIndex)
			return err
		})
	}))
	return peer
}
