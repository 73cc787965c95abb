package lab

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/internal/must"
)

// NodeConfig describes a node. The zero value is a dual-stack node with the
// chain ptp, latch and a running latchd.
type NodeConfig struct {
	// Name defaults to node1, node2 and so on.
	Name   string
	Labels Labels
	// Families defaults to both. A node without IPv6 has it disabled.
	Families []Family
	// PodCIDRs defaults to 10.244.N.0/24 and fd00:244:N::/64 on the Nth node.
	PodCIDRs []netip.Prefix
	// Primary defaults to PTP.
	Primary Primary
	// Flags go to every latchd that the node starts.
	Flags []string
	// NoLatch leaves latch out of the chain, and NoDaemon leaves latchd unstarted.
	NoLatch, NoDaemon bool
}

// Node is a host that runs pods and, usually, latchd.
type Node struct {
	*Host
	PodCIDRs []netip.Prefix
	// Dir holds the directories below. BPFDir is the root of a bpffs.
	Dir, RunDir, BPFDir, ManifestDir, NetNSDir string

	// Chain and CNIVersion make the conflist. They may be changed between calls.
	Chain      []Plugin
	CNIVersion string
	// Latchd is the program that Start runs, if not $LATCH_LATCHD or the checkout's.
	Latchd string
	// Latchctl is the program that Ctl runs, if not the checkout's.
	Latchctl string
	// PluginDirs are searched for CNI plugins before BinDir.
	PluginDirs []string
	// Kubeconfig, if set, is latchd's source in place of ManifestDir.
	Kubeconfig string
	// Daemon is the latest latchd, or nil.
	Daemon *Process

	lab   *Lab
	flags []string
}

// AddNode makes a node, joins it to the router and describes it in the manifests.
func (l *Lab) AddNode(cfg NodeConfig) *Node {
	l.t.Helper()
	number := len(l.Nodes()) + 1
	name := cmp.Or(cfg.Name, fmt.Sprintf("node%d", number))
	dir := filepath.Join(l.Dir, name)
	n := &Node{
		Host: l.NewHost(name), PodCIDRs: cfg.PodCIDRs, CNIVersion: "1.1.0", lab: l, flags: cfg.Flags,
		Dir: dir, RunDir: dir + "/run", BPFDir: dir + "/bpf", ManifestDir: dir + "/manifests", NetNSDir: dir + "/netns",
	}
	for _, dir := range []string{n.BPFDir, n.ManifestDir, n.NetNSDir} {
		must.NoError(l.t, os.MkdirAll(dir, 0o755))
	}
	must.NoError(l.t, unix.Mount("bpf", n.BPFDir, "bpf", 0, "mode=0700"))
	l.t.Cleanup(func() { _ = unix.Unmount(n.BPFDir, unix.MNT_DETACH) })

	families := cfg.Families
	if families == nil {
		families = Families
	}
	if cfg.PodCIDRs == nil {
		for _, f := range families {
			n.PodCIDRs = append(n.PodCIDRs, pick(f, "10.244.%d.0/24", "fd00:244:%d::/64", number))
		}
	}
	must.NoError(l.t, n.forward())
	if !slices.Contains(families, IPv6) {
		must.NoError(l.t, n.Sysctl("net/ipv6/conf/all/disable_ipv6=1"))
	}
	must.NoError(l.t, l.plug(n.Host, families, n.PodCIDRs))

	l.mu.Lock()
	l.nodes = append(l.nodes, n)
	shared := maps.Clone(l.manifests)
	l.mu.Unlock()
	for file, text := range shared {
		n.Write(file, text)
	}
	must.NoError(l.t, l.writeObject("node."+name+".json", n.Object(cfg.Labels)))

	Build(l.t, ReferencePlugins...)
	if cfg.Primary == nil {
		cfg.Primary = PTP
	}
	n.Chain = cfg.Primary(n)
	if !cfg.NoLatch {
		n.Chain = append(n.Chain, n.LatchPlugin())
	}
	if !cfg.NoDaemon {
		n.Start()
	}
	return n
}

// Object returns the node as an API server would have it.
func (n *Node) Object(labels Labels) *corev1.Node {
	node := &corev1.Node{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
		ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: labels},
	}
	for _, cidr := range n.PodCIDRs {
		node.Spec.PodCIDRs = append(node.Spec.PodCIDRs, cidr.String())
	}
	for _, addr := range n.Addrs {
		node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: addr.String()})
	}
	return node
}
