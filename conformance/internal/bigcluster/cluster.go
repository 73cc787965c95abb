// Package bigcluster makes up large clusters for benchmarks, and serves them as an API server would.
package bigcluster

import (
	"fmt"
	"math/rand/v2"
	"net/netip"

	"k8s.io/apimachinery/pkg/runtime"
)

// Size says how much of everything a cluster has.
type Size struct {
	Pods, Namespaces, Nodes, Policies int
	// Local pods, of Pods, are on LocalNode and have no address until their ADD.
	Local int
}

// LocalNode is the node that a benchmark runs.
const LocalNode = "node1"

// Cluster is a made-up cluster. The same size always gives the same one.
type Cluster struct {
	Size
	// Locals are the pods on LocalNode.
	Locals []*Pod

	rand      *rand.Rand
	workloads [][]*workload // by namespace
	remote    []*Pod
	serial    int
	leases    []int // how many addresses each node has given out
	taken     map[netip.Addr]bool
}

type workload struct {
	kind, name string
	namespace  int
	hash       string
	replicas   int
}

// Pod is what sets a pod apart from its workload's others.
type Pod struct {
	*workload
	Addr netip.Addr

	name          string
	serial, index int
	node          int // -1 for LocalNode
	ready, ending bool
}

// The first namespaces are those that every tenant's policies name.
var (
	systemNamespaces = []string{"kube-system", "monitoring", "ingress"}
	systemApps       = []string{"kube-dns", "prometheus", "gateway"}
)

func namespaceName(n int) string {
	if n < len(systemNamespaces) {
		return systemNamespaces[n]
	}
	return fmt.Sprintf("tenant-%04d", n)
}

// New makes up a cluster. Namespaces and workloads vary in size, with a few large ones.
func New(size Size) *Cluster {
	c := &Cluster{
		Size: size, rand: rand.New(rand.NewPCG(1, 2)), workloads: make([][]*workload, size.Namespaces),
		leases: make([]int, size.Nodes), taken: map[netip.Addr]bool{},
	}
	var all []*Pod
	for n := 0; len(all) < size.Pods; n++ {
		namespace := n
		if n >= size.Namespaces {
			f := c.rand.Float64()
			namespace = size.Namespaces - 1 - int(f*f*float64(size.Namespaces-len(systemNamespaces)))
		}
		w := c.workload(namespace)
		for index := range min(w.replicas, size.Pods-len(all)) {
			all = append(all, c.newPod(w, index))
		}
	}
	c.rand.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	c.Locals, c.remote = all[:size.Local], all[size.Local:]
	for _, p := range c.Locals {
		p.node = -1
	}
	for _, p := range c.remote {
		c.lease(p)
		p.ready = true
	}
	return c
}

var apps = []string{"web", "api", "worker", "cache", "db", "queue", "auth", "search", "billing", "report"}

func (c *Cluster) workload(namespace int) *workload {
	n := len(c.workloads[namespace])
	w := &workload{
		kind: "ReplicaSet", name: fmt.Sprintf("%s-%d", apps[(namespace+n)%len(apps)], n), namespace: namespace,
		hash: fmt.Sprintf("%010x", c.rand.Int64N(1<<40)), replicas: 1 + int(c.rand.ExpFloat64()*5),
	}
	switch chance := c.rand.IntN(100); {
	case namespace < len(systemApps):
		w.name, w.replicas = systemApps[namespace], 2+c.Nodes/100
	case chance < 15:
		w.kind = "StatefulSet"
	case chance < 25:
		w.kind = "Job"
	case chance == 99:
		w.replicas *= 20
	}
	c.workloads[namespace] = append(c.workloads[namespace], w)
	return w
}

func (c *Cluster) newPod(w *workload, index int) *Pod {
	c.serial++
	p := &Pod{workload: w, serial: c.serial, index: index, node: c.rand.IntN(c.Nodes)}
	p.name = fmt.Sprintf("%s-%s-%05x", w.name, w.hash, c.serial)
	if w.kind == "StatefulSet" {
		p.name = fmt.Sprint(w.name, "-", index)
	}
	return p
}

// lease gives a pod the next free address of its node's range.
func (c *Cluster) lease(p *Pod) {
	for !p.Addr.IsValid() || c.taken[p.Addr] {
		c.leases[p.node]++
		p.Addr = netip.AddrFrom4([4]byte{10, byte(128 + p.node>>8), byte(p.node), byte(1 + c.leases[p.node]%250)})
	}
	c.taken[p.Addr] = true
}

// Objects calls put with every object. Cluster policies are apart, since they need a CRD.
func (c *Cluster) Objects(put func(runtime.Object)) {
	for n := range c.Namespaces {
		put(namespaceObject(n))
	}
	for n := -1; n < c.Nodes; n++ {
		put(nodeObject(n))
	}
	for n := range c.Policies {
		put(c.policy(n))
	}
	for _, pods := range [][]*Pod{c.Locals, c.remote} {
		for _, p := range pods {
			put(p.Object())
		}
	}
}

// A Change is one event in a pod's life.
type Change struct {
	Object  runtime.Object
	Deleted bool
	// Moves is the address that the change gives to the pod, or takes from it, if any.
	Moves netip.Addr
}

// Replace returns the five changes by which some remote pod gives way to a new
// one: terminating, deleted, created, given an address, and ready.
func (c *Cluster) Replace() []Change {
	slot := &c.remote[c.rand.IntN(len(c.remote))]
	old := *slot
	old.ending = true
	changes := []Change{{Object: old.Object()}, {Object: old.Object(), Deleted: true, Moves: old.Addr}}
	p := c.newPod(old.workload, old.index)
	changes = append(changes, Change{Object: p.Object()})
	c.lease(p)
	changes = append(changes, Change{Object: p.Object(), Moves: p.Addr})
	p.ready, *slot = true, p
	delete(c.taken, old.Addr)
	return append(changes, Change{Object: p.Object()})
}
