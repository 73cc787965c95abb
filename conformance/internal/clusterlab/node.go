package clusterlab

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/internal/must"
	"github.com/latch-policy/latch/internal/nldump"
)

// A Node is one of a lab's two nodes.
type Node struct {
	Name      string
	Addresses []netip.Addr // IPv4, then IPv6

	lab  *Lab
	spec nodeSpec
}

// Nodes returns node-1, which has kube-proxy in iptables mode, and node-2, which has nftables mode.
func (l *Lab) Nodes() []*Node {
	var nodes []*Node
	for _, spec := range nodeSpecs {
		addresses := []netip.Addr{spec.Addresses[0].Addr(), spec.Addresses[1].Addr()}
		nodes = append(nodes, &Node{Name: spec.Name, Addresses: addresses, lab: l, spec: spec})
	}
	return nodes
}

// Node returns the node of that name.
func (l *Lab) Node(name string) (*Node, error) {
	for _, node := range l.Nodes() {
		if node.Name == name {
			return node, nil
		}
	}
	return nil, fmt.Errorf("the lab has no node %q", name)
}

// Command returns a command that runs in all of the node's namespaces, where
// the machine's own programs are at hand.
func (n *Node) Command(argv ...string) *exec.Cmd {
	pid, err := n.lab.pid(n.Name)
	enter := []string{"--target", strconv.Itoa(pid), "--mount", "--net", "--uts", "--ipc", "--pid", "--cgroup", "--"}
	cmd := exec.Command("nsenter", append(enter, argv...)...)
	cmd.Env = append(os.Environ(), "TMPDIR="+nodeTemp)
	cmd.Err = errors.Join(cmd.Err, err)
	return cmd
}

// Run runs a command on the node and returns its standard output.
func (n *Node) Run(argv ...string) (string, error) {
	cmd := n.Command(argv...)
	return output(cmd, (*exec.Cmd).Run)
}

// Path returns a path by which this process can reach a file of the node,
// until the node stops. Name files below /run, not below the link /var/run.
func (n *Node) Path(path string) (string, error) {
	pid, err := n.lab.pid(n.Name)
	return filepath.Join(fmt.Sprintf("/proc/%d/root", pid), path), err
}

// Stop cuts the node's power: every process, interface, pin and file in /run is lost.
func (n *Node) Stop() error { return n.lab.call("StopNode", n.Name) }

// Start boots a stopped node, and does not wait for it to be ready. It has kept
// /etc, /opt and /var, but its primary writes a clean conflist, sooner or later.
func (n *Node) Start() error { return n.lab.call("StartNode", n.Name) }

// Reboot stops and starts the node.
func (n *Node) Reboot() error {
	if err := n.Stop(); err != nil {
		return err
	}
	return n.Start()
}

// SetProxyMode restarts kube-proxy in the given mode, unless it is in that mode,
// and waits until its rules have replaced the other mode's in both families.
func (n *Node) SetProxyMode(mode ProxyMode) error {
	if n.proxyRulesAre(mode) == nil {
		return nil
	}
	if err := writeProxyConfig(n.lab.dir, n.lab.primary, n.Name, mode); err != nil {
		return err
	}
	return must.Poll(Patience, func() error { return n.proxyRulesAre(mode) })
}

// ResetProxyMode returns kube-proxy to the mode that the node began with.
func (n *Node) ResetProxyMode() error { return n.SetProxyMode(n.spec.Proxy) }

func (n *Node) proxyRulesAre(mode ProxyMode) error {
	for family, iptables := range map[string]string{"ip": "iptables", "ip6": "ip6tables"} {
		_, iptablesErr := n.Run(iptables, "--wait", "--table", "nat", "--list-rules", "KUBE-NODEPORTS")
		_, nftablesErr := n.Run("nft", "list", "chain", family, "kube-proxy", "services")
		if (iptablesErr == nil) != (mode == IPTables) || (nftablesErr == nil) != (mode == NFTables) {
			return fmt.Errorf("the %s rules on %s are not those of %s mode alone", family, n.Name, mode)
		}
	}
	return nil
}

// Sandboxes returns the path of each pod's network namespace by its addresses.
// A pod is there as soon as the primary has given it one, before it starts.
func (n *Node) Sandboxes() (map[netip.Addr]string, error) {
	pattern, err := n.Path("/run/netns/*")
	if err != nil {
		return nil, err
	}
	paths, err := filepath.Glob(pattern)
	sandboxes := map[netip.Addr]string{}
	for _, path := range paths {
		// An error here means that the pod is coming or going.
		_ = inNetns(path, func() error {
			addresses, err := nldump.Addresses(&netlink.Handle{})
			for _, a := range addresses {
				if address, _ := netip.AddrFromSlice(a.IP); address.IsGlobalUnicast() {
					sandboxes[address.Unmap()] = path
				}
			}
			return err
		})
	}
	return sandboxes, err
}

// InPod calls f on a thread in the network namespace of the pod that has the
// address. Sockets that f opens are the pod's; no API server is involved.
func (n *Node) InPod(address netip.Addr, f func() error) error {
	sandboxes, err := n.Sandboxes()
	if err != nil {
		return err
	}
	if sandboxes[address] == "" {
		return fmt.Errorf("no pod on %s has the address %s", n.Name, address)
	}
	return inNetns(sandboxes[address], f)
}

// FlushNeighbours empties the ARP and IPv6 neighbour caches of the node and of
// the pods that have the given addresses.
func (n *Node) FlushNeighbours(pods ...netip.Addr) error {
	pid, err := n.lab.pid(n.Name)
	if err != nil {
		return err
	}
	errs := []error{inNetns(fmt.Sprintf("/proc/%d/ns/net", pid), flushNeighbours)}
	for _, pod := range pods {
		errs = append(errs, n.InPod(pod, flushNeighbours))
	}
	return errors.Join(errs...)
}

func flushNeighbours() error {
	neighbours, err := netlink.NeighList(0, netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return err
	}
	for _, neighbour := range neighbours {
		if neighbour.State&(netlink.NUD_NOARP|netlink.NUD_PERMANENT) != 0 {
			continue
		}
		if err := netlink.NeighDel(&neighbour); err != nil && !errors.Is(err, os.ErrNotExist) {
			return err
		}
	}
	return nil
}

// output runs cmd through run. An error quotes what the command complained of.
func output(cmd *exec.Cmd, run func(*exec.Cmd) error) (string, error) {
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := run(cmd); err != nil {
		return stdout.String(), fmt.Errorf("%s: %w: %s", strings.Join(cmd.Args, " "), err, stderr.String())
	}
	return stdout.String(), nil
}
