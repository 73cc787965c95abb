package endpoint

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// ErrUnenforceable means that ADD refuses a sandbox.
var ErrUnenforceable = errors.New("policy cannot be enforced on this pod")

// bypass says how a namespace's traffic can avoid Latch, or is empty. It is the
// one test that ADD, adoption and the periodic check all apply.
func (n *Node) bypass(network *podnet.Network) string {
	var ways []string
	for _, i := range network.Others {
		if i.Type == "veth" {
			ways = append(ways, fmt.Sprintf("interface %s is a veth whose other end is not in the node's network namespace", i.Name))
		} else {
			ways = append(ways, fmt.Sprintf("interface %s is a %s, and Latch attaches only to veths", i.Name, i.Type))
		}
	}
	for _, i := range network.Veths {
		if i.Veth.Master != "" {
			ways = append(ways, fmt.Sprintf("interface %s leads to a port of a %s device, which takes packets past netfilter", i.Name, i.Veth.Master))
		} else if err := n.Datapath.CheckPath(i.Veth.Index); err != nil {
			ways = append(ways, fmt.Sprintf("interface %s: %v", i.Name, err))
		}
	}
	return strings.Join(ways, "; ")
}

// bypassOf is bypass for a known sandbox, whose namespace is nil if it has not been found.
func (n *Node) bypassOf(s *reconcile.Sandbox, network *podnet.Network) string {
	// The pod's state names the networks that it asks for, which says more than their interfaces do.
	if slices.ContainsFunc(s.Pod.Extras().Networks, model.Network.IsDefault) {
		return ""
	}
	var way string
	if network != nil {
		network = without(network, s.Pod.Extras().Networks)
		way = n.bypass(network)
		if i := slices.IndexFunc(network.Veths, func(i podnet.Interface) bool { return !s.Has(i.Veth.Index) }); i >= 0 {
			way = strings.TrimPrefix(fmt.Sprintf("%s; interface %s was added after ADD, and has yet to be adopted", way, network.Veths[i].Name), "; ")
		}
	}
	for _, i := range s.Interfaces {
		if i.Virtual() {
			where := fmt.Sprintf("no veth leads to %v, so policy holds only where that traffic crosses the node", i.Addrs)
			return strings.TrimPrefix(way+"; "+where, "; ")
		}
	}
	return way
}

// reserveMACs keeps other pods on a bridge from taking a namespace's frames.
func reserveMACs(network *podnet.Network) error {
	for _, i := range network.Veths {
		if i.Veth.Bridge == [6]byte{} || i.Veth.Master != "" || bytes.Equal(i.MAC, i.Veth.Bridge[:]) {
			continue
		}
		if err := datapath.ReserveMAC(i.Veth.Index, i.MAC); err != nil {
			return err
		}
	}
	return nil
}

func interfacesOf(network *podnet.Network) (interfaces []reconcile.Interface) {
	for _, i := range network.Veths {
		interfaces = append(interfaces, reconcile.Interface{Veth: i.Veth, Addrs: i.Addrs})
	}
	return interfaces
}
