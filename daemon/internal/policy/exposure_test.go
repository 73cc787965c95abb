package policy

import (
	"net/netip"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
)

func TestExposureSumsUpTheEnforcedPolicies(t *testing.T) {
	everyPod, some := pods("", ""), pods("team=ops", "")
	network := func(cidr string) model.Peer { return model.Peer{Block: &model.Block{Net: netip.MustParsePrefix(cidr)}} }
	admin := func(rules ...model.Rule) *model.Policy { return cnp("admin", model.TierAdmin, 1, out, rules...) }
	baseline := func(rules ...model.Rule) *model.Policy { return cnp("baseline", model.TierBaseline, 1, out, rules...) }
	for name, c := range map[string]struct {
		policies []*model.Policy
		want     Exposure
	}{
		"no policy":                    {nil, Open},
		"the other direction":          {[]*model.Policy{np("shop/p", in)}, Open},
		"audited":                      {[]*model.Policy{audit(np("shop/p", out))}, Open},
		"isolated":                     {[]*model.Policy{np("shop/p", out, accept(some))}, DefaultDeny},
		"allow all":                    {[]*model.Policy{np("shop/p", out), np("shop/q", out, accept())}, Open},
		"allow one family":             {[]*model.Policy{np("shop/p", out, accept(network("0.0.0.0/0")))}, DefaultDeny},
		"allow both families":          {[]*model.Policy{np("shop/p", out, accept(network("0.0.0.0/0"), network("::/0")))}, Open},
		"baseline default deny":        {[]*model.Policy{baseline(accept(some), rule(model.Deny, everyPod))}, DefaultDeny},
		"allow all over a baseline":    {[]*model.Policy{np("shop/p", out, accept()), baseline(rule(model.Deny, everyPod))}, Open},
		"deny some":                    {[]*model.Policy{admin(rule(model.Deny, some))}, Filtered},
		"deny some over allow all":     {[]*model.Policy{admin(rule(model.Deny, some)), np("shop/p", out, accept())}, Filtered},
		"accept all over isolation":    {[]*model.Policy{admin(accept()), np("shop/p", out)}, Open},
		"pass some, accept the others": {[]*model.Policy{admin(rule(model.Pass, some), accept()), np("shop/p", out)}, DefaultDeny},
		"pass all before a deny":       {[]*model.Policy{admin(rule(model.Pass), rule(model.Deny))}, Open},
	} {
		s := world(c.policies...)
		enforced, _ := Applying(s, s.Owner(addr("10.0.0.1")))
		if got := Exposed(enforced, out); got != c.want {
			t.Errorf("%s: exposure %d, want %d", name, got, c.want)
		}
	}
}
