package model

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// NodeSocket is a port of a node. Without Addr, it is that port at every address of the node.
type NodeSocket struct {
	Addr     netip.Addr
	Protocol Protocol
	Port     uint16
}

// HostPort forwards a port of a pod's node to the pod.
type HostPort struct {
	NodeSocket
	ContainerPort uint16
}

// Forward is where a node sends what arrives at a hostPort.
type Forward struct {
	Pod  *Pod
	Port uint16
}

func hostPortsOf(spec *corev1.PodSpec) (ports []HostPort) {
	if spec.HostNetwork {
		return nil
	}
	for _, containers := range [][]corev1.Container{spec.Containers, spec.InitContainers} {
		for i := range containers {
			for _, p := range containers[i].Ports {
				protocol, known := portProtocol(p.Protocol)
				if !known || !validPort(p.HostPort) || !validPort(p.ContainerPort) {
					continue
				}
				socket := NodeSocket{Protocol: protocol, Port: uint16(p.HostPort)}
				if addr, ok := parseAddr(p.HostIP); ok && !addr.IsUnspecified() {
					socket.Addr = addr
				}
				ports = append(ports, HostPort{socket, uint16(p.ContainerPort)})
			}
		}
	}
	return ports
}

func (p *Pod) hasHostPorts() bool {
	return p != nil && len(p.Extras().HostPorts) > 0 && p.Node != "" && !p.Finished
}

// indexHostPorts replaces a version of a pod. It never changes a list in place, since clones share it.
func (s *State) indexHostPorts(old, pod *Pod) {
	if old.hasHostPorts() {
		s.changes.HostPorts[old.Node] = true
		if others := slices.DeleteFunc(slices.Clone(s.hostPorts.Get(old.Node)), old.Same); len(others) > 0 {
			s.hostPorts.Set(old.Node, others)
		} else {
			s.hostPorts.Delete(old.Node)
		}
	}
	if pod.hasHostPorts() {
		s.changes.HostPorts[pod.Node] = true
		pods := s.hostPorts.Get(pod.Node)
		i, _ := slices.BinarySearchFunc(pods, pod, hostPortPrecedence)
		s.hostPorts.Set(pod.Node, slices.Insert(slices.Clone(pods), i, pod))
	}
}

// A kubelet starts only one of the pods that ask for a hostPort, so the one that has an address goes first.
func hostPortPrecedence(a, b *Pod) int {
	rank := func(p *Pod) int {
		switch {
		case len(p.Claims) == 0:
			return 2
		case p.Terminating:
			return 1
		}
		return 0
	}
	return cmp.Or(rank(a)-rank(b), a.Compare(b.Key))
}

// HostPortPods yields the pods that have hostPorts, by the name of their node.
func (s *State) HostPortPods() iter.Seq2[string, []*Pod] { return s.hostPorts.All() }

// HostPorts returns where each of a node's hostPorts leads.
func (s *State) HostPorts(node string) map[NodeSocket]Forward {
	pods := s.hostPorts.Get(node)
	if pods == nil {
		return nil
	}
	forwards := map[NodeSocket]Forward{}
	for _, pod := range slices.Backward(pods) {
		for _, port := range pod.Extras().HostPorts {
			forwards[port.NodeSocket] = Forward{pod, port.ContainerPort}
		}
	}
	return forwards
}

// AdminPoliciesFor is the start of PoliciesFor, and does not look at the pod's NetworkPolicies.
func (s *State) AdminPoliciesFor(pod *Pod) (found []*Policy) {
	for _, p := range s.policiesIn("") {
		if p.Tier == TierAdmin && p.Subject.Matches(s.Namespace(pod.Namespace), pod) {
			found = append(found, p)
		}
	}
	return found
}
