package endpoint

import (
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
)

// checksBeforeBelieving is how long a pod's status must say that it runs, if nothing
// on the node shows it. After a reboot, every status says so until the kubelet corrects it.
const checksBeforeBelieving = 3

// findMissing looks for the pods whose addresses are in no namespace that a veth leads to.
func (s *search) findMissing() {
	missing := map[model.PodID]bool{}
	var due []*model.Pod
	var addrs []netip.Addr
	for pod := range s.Model.LocalPods() {
		if s.found[pod.ID()] || s.addrsOf(pod) == nil {
			continue
		}
		missing[pod.ID()] = true
		tryNow := s.missing.due(pod.ID())
		if tryNow {
			due, addrs = append(due, pod), append(addrs, s.addrsOf(pod)...)
		}
	}
	if len(s.unmanaged) > 0 {
		s.errs = append(s.errs, podnet.Resolve(addrs))
	}
	for _, pod := range due {
		if network := s.findNetwork(pod, s.addrsOf(pod)); network != nil {
			s.adopt(pod, network)
		}
	}
	s.missing.keep(func(id model.PodID) bool { return missing[id] })
	s.departed.keep(func(id model.PodID) bool {
		pod := s.Model.Pod(id.Key)
		return pod != nil && pod.ID() == id
	})
}

// findNetwork returns the namespace that the node routes a pod's addresses to, or that
// has them without a veth. If there is none but the pod is running, it returns one with podnet.NoNetns.
func (s *search) findNetwork(pod *model.Pod, addrs []netip.Addr) *podnet.Network {
	for _, addr := range addrs {
		veth, err := s.veths.RouteTo(addr)
		s.errs = append(s.errs, err)
		if _, unmanaged := s.unmanaged[veth]; unmanaged {
			return s.networks[veth.NetnsID] // nil while the veth is too young
		}
	}
	if s.Model.HasSandbox(pod) {
		return nil // it is enforced by address, and only a veth would be better
	}
	for _, network := range s.others() {
		if slices.ContainsFunc(network.Addrs(), func(addr netip.Addr) bool { return slices.Contains(addrs, addr) }) {
			return network
		}
	}
	runs := pod.Running && !pod.Terminating && !s.departed.has(pod.ID()) && pod.Same(s.Model.Owner(addrs[0]).Pod)
	if runs && s.missing.age(pod.ID()) >= checksBeforeBelieving*s.CheckInterval {
		return &podnet.Network{NetnsID: podnet.NoNetns}
	}
	return nil
}

// inspectOthers returns the namespaces whose ways out are no veths at all.
func (s *search) inspectOthers() (networks []*podnet.Network) {
	reached := map[int]bool{}
	for _, veth := range s.veths {
		reached[veth.NetnsID] = true
	}
	for id := range podnet.Locate(s.NetnsDirs) {
		if reached[id] {
			continue
		}
		network, err := podnet.Inspect(id, podnet.VethAt)
		if err != nil || len(network.Veths) > 0 {
			continue // it has gone, or is being set up
		}
		// With a veth to elsewhere, it is some other node's or router's.
		if !network.HasOtherVeths() {
			networks = append(networks, network)
		}
	}
	return networks
}
