package datapath

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/nldump"
)

const (
	// defaultMark is a bit that kube-proxy, portmap, Calico and AWS's CNI leave alone.
	defaultMark = 0x40
	// ruleProtocol tells our routing rules from others'. No routing daemon has that number.
	ruleProtocol = 0x7c
)

var ruleFamilies = []int{netlink.FAMILY_V4, netlink.FAMILY_V6}

// markRules drop what the node forwards with the mark. Its own packets, to which other software may
// give the same bit, jump over that rule. They are in the order in which they must be added.
func markRules(family int, mark uint32) []*netlink.Rule {
	rule := func(priority int, action uint8) *netlink.Rule {
		r := netlink.NewRule()
		r.Family, r.Priority, r.Type, r.Protocol, r.Mark, r.Mask = family, priority, action, ruleProtocol, mark, &mark
		return r
	}
	skip, drop, target := rule(1, unix.FR_ACT_GOTO), rule(2, unix.FR_ACT_BLACKHOLE), rule(3, unix.FR_ACT_NOP)
	skip.IifName, skip.Goto = "lo", target.Priority
	return []*netlink.Rule{target, skip, drop}
}

// addMarkRules reports whether any was missing.
func addMarkRules(mark uint32) (missing bool, _ error) {
	for _, family := range ruleFamilies {
		for _, rule := range markRules(family, mark) {
			switch err := netlink.RuleAdd(rule); {
			case err == nil:
				missing = true
			case !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.EAFNOSUPPORT):
				return missing, fmt.Errorf("add a routing rule: %w", err)
			}
		}
	}
	return missing, nil
}

// removeMarkRules removes the rules of every latchd, except those for one mark.
func removeMarkRules(keep uint32) error {
	// Asking for both families at once works on a kernel that has rules for neither.
	rules, err := nldump.Whole(func() ([]netlink.Rule, error) { return netlink.RuleList(netlink.FAMILY_ALL) })
	if err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("list the routing rules: %w", err)
	}
	for _, rule := range rules {
		// Release 0.1.0 had only the rule that drops, with no protocol.
		first := rule.Protocol == 0 && rule.Priority == 1 && rule.Mark == defaultMark
		if first {
			rule.Type = unix.FR_ACT_BLACKHOLE
		} else if rule.Protocol != ruleProtocol || rule.Mark == keep {
			continue
		}
		if err := netlink.RuleDel(&rule); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("remove a routing rule: %w", err)
		}
	}
	return nil
}
