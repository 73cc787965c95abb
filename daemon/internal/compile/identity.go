package compile

import (
	"net/netip"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/cluster"
	"github.com/latch-policy/latch/daemon/internal/tables"
)

// identity is all that the policies in force can ask about a pod or a node.
type identity struct {
	id        tables.Identity
	namespace cluster.Namespace // without a name for a node
	labels    labels.Set
	ports     []cluster.NamedPort
	net       netip.Prefix
	addresses int // how many are bound to it
}

func (i *identity) isPod() bool { return i.id&tables.AnyPod != 0 }

// identify returns who has an address, and nil for a stranger.
func (c *Compiler) identify(state *cluster.State, party cluster.Party) (*identity, tables.Owner) {
	var i identity
	var owner tables.Owner
	switch pod := party.Pod; {
	case pod != nil:
		i.id, owner = tables.AnyPod, c.salt.Owner(pod.ID())
		i.namespace.Name = pod.Namespace
		i.namespace.Labels = c.vocabulary.labels(namespaceLabel, state.Namespace(pod.Namespace).Labels)
		i.labels = c.vocabulary.labels(podLabel, pod.Labels)
		if i.ports = c.vocabulary.ports(pod.Ports); i.ports != nil {
			i.net = c.vocabulary.net(party.Addr)
		}
	case party.Node != nil:
		owner = c.salt.Owner(cluster.PodID{Key: cluster.Key{Name: party.Node.Name}})
		i.labels = c.vocabulary.labels(nodeLabel, party.Node.Labels)
	default:
		return nil, 0
	}
	h := c.salt.hasher("identity")
	h.text(i.namespace.Name, i.net.String())
	h.labels(i.namespace.Labels)
	h.labels(i.labels)
	h.namedPorts(i.ports)
	i.id |= tables.Identity(h.sum())
	return &i, owner
}

// rebind points addresses at their owners' identities, collects the
// identities that no address has any more, and returns the new ones.
func (c *Compiler) rebind(state *cluster.State, addrs map[netip.Addr]bool) (born []*identity) {
	var left []*identity
	for addr := range addrs {
		var now tables.Binding
		i, owner := c.identify(state, state.Owner(addr))
		if i != nil {
			now = tables.Binding{Identity: i.id, Owner: owner}
		}
		before := c.bindings[addr]
		if now == before {
			continue
		}
		c.change.Addresses[addr] = now
		if old := c.identities[before.Identity]; old != nil {
			old.addresses--
			left = append(left, old)
		}
		if i == nil {
			delete(c.bindings, addr)
			continue
		}
		c.bindings[addr] = now
		if c.identities[i.id] == nil {
			c.addIdentity(i)
			born = append(born, i)
		}
		c.identities[i.id].addresses++
	}
	for _, i := range left {
		if i.addresses == 0 && c.identities[i.id] != nil {
			c.dropIdentity(i)
		}
	}
	return born
}

func (c *Compiler) addIdentity(i *identity) {
	c.identities[i.id] = i
	if c.byNamespace[i.namespace.Name] == nil {
		c.byNamespace[i.namespace.Name] = map[*identity]bool{}
	}
	c.byNamespace[i.namespace.Name][i] = true
}

func (c *Compiler) dropIdentity(i *identity) {
	delete(c.identities, i.id)
	delete(c.byNamespace[i.namespace.Name], i)
	if len(c.byNamespace[i.namespace.Name]) == 0 {
		delete(c.byNamespace, i.namespace.Name)
	}
	for _, set := range c.ruleSets {
		c.dropPeer(set, i.id)
	}
}
