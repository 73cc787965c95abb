package compile

import (
	"cmp"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Domains are the rules of one egress rule set that name domains. They never
// change, so that DNS answers can be compiled without the Compiler.
type Domains struct {
	RuleSet tables.RuleSet
	// Peers are the domain names that the rules have.
	Peers []model.Peer
	// Tenant is the namespace whose own policies have some of the rules, if one does.
	Tenant string

	salt  Salt
	rules []rule
}

func (c *Compiler) domainsOf(set *ruleSet) *Domains {
	d := &Domains{RuleSet: set.id, salt: c.salt}
	for _, r := range set.rules {
		before := len(d.Peers)
		for _, peer := range r.Peers {
			if peer.Domain != "" {
				d.Peers = append(d.Peers, peer)
			}
		}
		if len(d.Peers) > before {
			d.rules, d.Tenant = append(d.rules, r), cmp.Or(d.Tenant, r.origin.Policy.Namespace)
		}
	}
	return d
}

// Table returns the port table for an address that these names led to, or zero
// if no rule has any of them. rows makes its rows.
func (d *Domains) Table(names []string) (id tables.PortTable, rows func() map[tables.PortKey]tables.Row) {
	set := &ruleSet{rules: d.rules}
	matching := set.matching(func(r *rule) bool {
		return slices.ContainsFunc(r.Peers, func(peer model.Peer) bool { return slices.ContainsFunc(names, peer.MatchesDomain) })
	})
	if matching == nil {
		return 0, nil
	}
	h := d.salt.hasher("domains")
	h.number(uint64(d.RuleSet))
	for _, i := range matching {
		h.number(uint64(i))
	}
	id = tables.PortTable(h.sum()) | tables.Learned
	return id, func() map[tables.PortKey]tables.Row {
		all := map[tables.PortKey]tables.Row{}
		for _, r := range portRows(id, set, matching, nil) {
			all[r.key] = r.row
		}
		return all
	}
}
