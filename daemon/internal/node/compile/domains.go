package compile

import (
	"cmp"
	"maps"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Domains are the rules of one egress rule set that name domains. They never
// change, so that DNS answers can be compiled without the Compiler.
type Domains struct {
	RuleSet tables.RuleSet
	// Tenant is the namespace whose own policies have some of the rules, if one does.
	Tenant string

	salt  Salt
	rules []rule
	// byDomain keeps the cost of an answer from growing with the number of names.
	byDomain map[string]*domainRules
}

// domainRules are the rules that have one domain name.
type domainRules struct {
	indexes []int
	sum     uint64
}

func (c *Compiler) domainsOf(set *ruleSet) *Domains {
	d := &Domains{RuleSet: set.id, salt: c.salt, byDomain: map[string]*domainRules{}}
	for _, r := range set.rules {
		named := false
		for _, peer := range r.Peers {
			if peer.Domain != "" {
				with := cmp.Or(d.byDomain[peer.Domain], &domainRules{})
				with.indexes, d.byDomain[peer.Domain], named = append(with.indexes, len(d.rules)), with, true
			}
		}
		if named {
			d.rules, d.Tenant = append(d.rules, r), cmp.Or(d.Tenant, r.origin.Policy.Namespace)
		}
	}
	for _, with := range d.byDomain {
		h := c.hasher("domain")
		for _, i := range with.indexes {
			h.number(uint64(i))
		}
		with.sum = h.sum()
	}
	return d
}

// Matching returns the rules' domain names that cover a name.
func (d *Domains) Matching(name string) []string {
	return slices.DeleteFunc(model.DomainsCovering(name), func(domain string) bool { return d.byDomain[domain] == nil })
}

// Table returns the port table for an address that these names led to, or zero
// if no rule has any of them. rows makes its rows.
func (d *Domains) Table(names []string) (id tables.PortTable, rows func() map[tables.PortKey]tables.Row) {
	matched := map[uint64][]int{}
	for _, name := range names {
		for _, domain := range d.Matching(name) {
			matched[d.byDomain[domain].sum] = d.byDomain[domain].indexes
		}
	}
	if len(matched) == 0 {
		return 0, nil
	}
	h := d.salt.hasher("domains")
	h.number(uint64(d.RuleSet))
	h.number(slices.Sorted(maps.Keys(matched))...)
	id = tables.PortTable(h.sum()) | tables.Learned
	return id, func() map[tables.PortKey]tables.Row {
		indexes := slices.Concat(slices.Collect(maps.Values(matched))...)
		slices.Sort(indexes)
		all := map[tables.PortKey]tables.Row{}
		for _, r := range portRows(id, &ruleSet{rules: d.rules}, slices.Compact(indexes), nil) {
			all[r.key] = r.row
		}
		return all
	}
}
