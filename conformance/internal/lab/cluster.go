package lab

import (
	"strings"

	"github.com/latch-policy/latch/internal/must"
)

// OldHooks are the flags that make latchd attach its programs as it does on Linux 5.10.
var OldHooks = []string{"--tc-hook=clsact", "--verdict-hook=xt_bpf"}

// Paths describes a node for each way that a packet can take through one.
func Paths() map[string]NodeConfig {
	return map[string]NodeConfig{
		"routed":                 {Primary: PTP},
		"bridged":                {Primary: Bridge},
		"routed with old hooks":  {Primary: PTP, Flags: OldHooks},
		"bridged with old hooks": {Primary: Bridge, Flags: OldHooks},
	}
}

// Cluster is a lab with one node to begin with.
type Cluster struct {
	*Lab
	T      T
	Node   *Node
	Config NodeConfig
}

// NewCluster makes a lab and its first node.
func NewCluster(t T, config NodeConfig) *Cluster {
	t.Helper()
	l := New(t)
	return &Cluster{Lab: l, T: t, Node: l.AddNode(config), Config: config}
}

// SecondNode adds a node with the first one's primary.
func (c *Cluster) SecondNode() *Node { return c.AddNode(NodeConfig{Primary: c.Config.Primary}) }

// Pod starts a pod on the first node. The arguments are those of Spec.
func (c *Cluster) Pod(name string, labels ...string) *Pod {
	c.T.Helper()
	return c.Node.AddPod(Spec(name, labels...))
}

// Policy puts in force the NetworkPolicy "name" or "namespace/name".
func (c *Cluster) Policy(name, spec string) {
	c.T.Helper()
	c.Apply(PolicyFile(name), NetworkPolicy(name, spec))
}

// ClusterPolicy puts a ClusterNetworkPolicy in force.
func (c *Cluster) ClusterPolicy(name, spec string) {
	c.T.Helper()
	c.Apply(PolicyFile(name), ClusterPolicy(name, spec))
}

// PolicyFile names the manifest that Policy and ClusterPolicy write.
func PolicyFile(name string) string { return strings.ReplaceAll(name, "/", ".") + ".yaml" }

// Expect reports each expectation that is not met.
func (c *Cluster) Expect(expectations ...Expectation) {
	c.T.Helper()
	Expect(c.T, expectations...)
}

// ExpectSoon waits until all the expectations are met.
func (c *Cluster) ExpectSoon(expectations ...Expectation) {
	c.T.Helper()
	must.Eventually(c.T, func() error { return Verify(expectations...) })
}
