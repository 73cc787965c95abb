package model

import (
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/latch-policy/latch/api"
)

// tunnelAnnotations are where Calico records a node's tunnel addresses.
var tunnelAnnotations = []string{
	"projectcalico.org/IPv4IPIPTunnelAddr",
	"projectcalico.org/IPv4VXLANTunnelAddr", "projectcalico.org/IPv6VXLANTunnelAddr",
	"projectcalico.org/IPv4WireguardInterfaceAddr", "projectcalico.org/IPv6WireguardInterfaceAddr",
}

// flannelBackend names flannel's backend. These have a tunnel, at the first address of each pod range.
const flannelBackend = "flannel.alpha.coreos.com/backend-type"

var flannelTunnels = []string{"vxlan", "wireguard", "ipip"}

// NodeAnnotations are all that FromNode reads.
var NodeAnnotations = append([]string{api.NodeAddresses, flannelBackend}, tunnelAnnotations...)

// FromNode keeps what policy needs of a node.
func FromNode(in *corev1.Node) *Node {
	node := &Node{Name: in.Name, Labels: LabelsOf(in.Labels)}
	for _, kind := range []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, a := range in.Status.Addresses {
			if a.Type == kind {
				node.Addrs = appendAddr(node.Addrs, a.Address)
			}
		}
	}
	for _, key := range tunnelAnnotations {
		node.Tunnels = appendAddr(node.Tunnels, in.Annotations[key])
	}
	for _, text := range append([]string{in.Spec.PodCIDR}, in.Spec.PodCIDRs...) {
		if cidr, ok := parsePrefix(text); ok && !slices.Contains(node.PodCIDRs, cidr) {
			node.PodCIDRs = append(node.PodCIDRs, cidr)
		}
	}
	if slices.Contains(flannelTunnels, in.Annotations[flannelBackend]) {
		for _, cidr := range node.PodCIDRs {
			node.Tunnels = append(node.Tunnels, cidr.Addr())
		}
	}
	reported := reportedBy(in)
	for _, text := range reported[:min(len(reported), MaxReported)] {
		node.Reported = appendAddr(node.Reported, text)
	}
	return node
}

func reportedBy(node *corev1.Node) []string {
	return strings.Fields(strings.ReplaceAll(node.Annotations[api.NodeAddresses], ",", " "))
}

// appendAddr leaves out what is no address, or is there already.
func appendAddr(addrs []netip.Addr, text string) []netip.Addr {
	if addr, ok := parseAddr(text); ok && !slices.Contains(addrs, addr) {
		return append(addrs, addr)
	}
	return addrs
}
