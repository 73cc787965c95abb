package lab

import (
	"encoding/json"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"github.com/containernetworking/cni/libcni"

	"github.com/latch-policy/latch/internal/must"
)

// NetworkName is the name of every node's conflist.
const NetworkName = "lab"

// Plugin is one entry of a conflist.
type Plugin map[string]any

// Primary prepares a node for a primary CNI, and returns the entries that go before latch.
type Primary func(*Node) []Plugin

// PTP routes to each pod over a veth of its own.
func PTP(n *Node) []Plugin {
	return []Plugin{{"type": "ptp", "capabilities": Plugin{"ips": true}, "ipam": n.IPAM()}}
}

// Bridge puts the pods on the bridge cni0, which holds their gateway's address.
func Bridge(n *Node) []Plugin {
	return []Plugin{{
		"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
		"capabilities": Plugin{"ips": true}, "ipam": n.IPAM(),
	}}
}

// IPAM returns a host-local configuration for the node's pod CIDRs, with default routes.
func (n *Node) IPAM() Plugin {
	var ranges [][]Plugin
	var routes []Plugin
	for _, cidr := range n.PodCIDRs {
		ranges = append(ranges, []Plugin{{"subnet": cidr}})
		routes = append(routes, Plugin{"dst": netip.PrefixFrom(cidr.Addr(), 0).Masked()})
	}
	return Plugin{"type": "host-local", "dataDir": filepath.Join(n.Dir, "ipam"), "ranges": ranges, "routes": routes}
}

// LatchPlugin builds the plugin and returns its entry for this node.
func (n *Node) LatchPlugin() Plugin {
	n.lab.t.Helper()
	Build(n.lab.t, Latch)
	return Plugin{"type": "latch", "runDir": n.RunDir, "timeout": min(must.Patience(), 2*time.Minute).String()}
}

// Conflist returns the node's conflist as a file would hold it.
func (n *Node) Conflist() ([]byte, error) {
	return json.Marshal(Plugin{"cniVersion": n.CNIVersion, "name": NetworkName, "plugins": n.Chain})
}

// CNI calls f inside the node, with libcni and the node's conflist.
func (n *Node) CNI(f func(*libcni.CNIConfig, *libcni.NetworkConfigList) error) error {
	conflist, err := n.Conflist()
	if err != nil {
		return err
	}
	list, err := libcni.NetworkConfFromBytes(conflist)
	if err != nil {
		return err
	}
	cni := libcni.NewCNIConfigWithCacheDir(append(slices.Clone(n.PluginDirs), BinDir()), filepath.Join(n.Dir, "cni-cache"), nil)
	return n.Do(func() error { return f(cni, list) })
}
