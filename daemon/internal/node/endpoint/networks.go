package endpoint

import (
	"fmt"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// Multus adds a pod's further networks after the primary's chain has returned, so ADD
// cannot see their interfaces, and a device that is passed through never has one.
// What the pod asks for therefore decides.

// CheckNetworks fails if a policy restricts the pod, and it asks for a network that is not listed as outside policy.
func (n *Node) CheckNetworks(state *model.State, pod *model.Pod) error {
	unlisted := n.OutsidePolicy.Unlisted(pod)
	if len(unlisted) == 0 {
		return nil
	}
	enforced, _ := policy.Applying(state, model.Party{Pod: pod})
	if policy.Exposed(enforced, model.Ingress) == policy.Open && policy.Exposed(enforced, model.Egress) == policy.Open {
		return nil
	}
	return fmt.Errorf("%w: a policy restricts %s, and it asks Multus for %s; an administrator can allow a network with latchd's --networks-outside-policy",
		ErrUnenforceable, pod.Key, unlisted[0])
}

// withoutListed leaves out the interfaces that are on networks outside policy, which Latch must not touch.
func (n *Node) withoutListed(pod *model.Pod, network *podnet.Network) *podnet.Network {
	return without(network, slices.DeleteFunc(slices.Clone(pod.Extras().Networks), func(asked model.Network) bool { return !n.OutsidePolicy.Has(asked) }))
}

func without(network *podnet.Network, networks []model.Network) *podnet.Network {
	isOnOne := func(i podnet.Interface) bool {
		return slices.ContainsFunc(networks, func(n model.Network) bool { return n.Interface == i.Name })
	}
	rest := *network
	rest.Veths, rest.Others = slices.DeleteFunc(slices.Clone(rest.Veths), isOnOne), slices.DeleteFunc(slices.Clone(rest.Others), isOnOne)
	return &rest
}
