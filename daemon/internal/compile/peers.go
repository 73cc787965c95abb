package compile

import (
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/cluster"
	"github.com/latch-policy/latch/daemon/internal/tables"
)

// fillPeers writes a new rule set's rows by identity.
func (c *Compiler) fillPeers(set *ruleSet) {
	if all := set.matching(selectsEveryPod); all != nil && set.peers[tables.AnyPod] == 0 {
		c.setPeer(set, tables.AnyPod, c.acquire(set, all, set.subjectPorts))
	}
	for _, namespace := range c.namespacesInReach(set) {
		for i := range c.byNamespace[namespace] {
			if set.peers[i.id] == 0 && !c.hopeless(set) {
				c.addPeer(set, i)
			}
		}
	}
}

// namespacesInReach returns where a rule set may need rows. Most rules name
// one namespace, and then the rest of the cluster is not looked at.
func (c *Compiler) namespacesInReach(set *ruleSet) []string {
	var names []string
	var wide []*cluster.PodSelector
	everywhere := false
	for _, r := range set.rules {
		named := set.egress && namesPorts(r.Ports)
		everywhere = everywhere || named && r.AnyPeer
		for _, peer := range r.Peers {
			switch {
			case peer.Nodes != nil:
				names = append(names, "")
			case peer.Block != nil:
				everywhere = everywhere || named
			case peer.Pods != nil && peer.Pods.Namespace != "":
				names = append(names, peer.Pods.Namespace)
			case peer.Pods != nil && (named || !isEveryPod(peer)):
				wide = append(wide, peer.Pods)
			}
		}
	}
	if everywhere || wide != nil {
		for name, identities := range c.byNamespace {
			for i := range identities { // any one: they agree on their namespace's labels
				if everywhere || slices.ContainsFunc(wide, func(s *cluster.PodSelector) bool { return s.Covers(&i.namespace) }) {
					names = append(names, name)
				}
				break
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// addPeer writes an identity's row, unless the one for any pod says as much.
func (c *Compiler) addPeer(set *ruleSet, i *identity) {
	ports := set.subjectPorts
	if set.egress {
		ports = i.ports
	}
	special := false
	rules := set.matching(func(r *rule) bool {
		// Rules by address are in nets, but only a pod can resolve their named ports.
		resolves := set.egress && slices.ContainsFunc(r.Ports, func(p cluster.Port) bool { return resolve(p, ports) != nil })
		matches := resolves && r.AnyPeer || slices.ContainsFunc(r.Peers, func(peer cluster.Peer) bool {
			return selects(peer, i) || resolves && peer.Block != nil && covers(peer.Block, i.net)
		})
		special = special || matches && (resolves || !i.isPod() || !selectsEveryPod(r))
		return matches
	})
	if special {
		c.setPeer(set, i.id, c.acquire(set, rules, ports))
	}
}

func (c *Compiler) setPeer(set *ruleSet, id tables.Identity, table tables.PortTable) {
	set.peers[id] = table
	c.spend(set, 1)
	c.change.Peers[tables.PeerKey{RuleSet: set.id, Identity: id}] = table
}

func (c *Compiler) dropPeer(set *ruleSet, id tables.Identity) {
	if table, ok := set.peers[id]; ok {
		delete(set.peers, id)
		c.change.Peers[tables.PeerKey{RuleSet: set.id, Identity: id}] = 0
		c.release(table)
		c.spend(set, -1)
	}
}

func selects(peer cluster.Peer, i *identity) bool {
	if i.isPod() {
		return peer.Pods != nil && peer.Pods.Matches(&i.namespace, i.labels)
	}
	return peer.Nodes != nil && peer.Nodes.Matches(i.labels)
}

func selectsEveryPod(r *rule) bool { return slices.ContainsFunc(r.Peers, isEveryPod) }

func isEveryPod(peer cluster.Peer) bool {
	s := peer.Pods
	return s != nil && s.Namespace == "" && s.Namespaces.Empty() && s.Pods.Empty()
}

// covers reports whether a block has the addresses whose longest known prefix is net.
func covers(block *cluster.Block, net netip.Prefix) bool {
	within := func(outer netip.Prefix) bool { return outer.Bits() <= net.Bits() && outer.Contains(net.Addr()) }
	return within(block.Net) && !slices.ContainsFunc(block.Except, within)
}
