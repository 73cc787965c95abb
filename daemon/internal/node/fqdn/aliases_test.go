package fqdn

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

// The fake clock starts on a whole second, so whatever has a TTL of n seconds ends after n+1.
func TestAliases(t *testing.T) {
	dp := openDatapath(t)
	for name, test := range map[string]func(*fixture){
		"an address outlives its alias by the minimum TTL at most": func(f *fixture) {
			const minTTL = 10 * time.Second
			must.NoError(f.t, f.hear(web, minTTL, "api.shop.test. 5 CNAME lb.test."))
			must.NoError(f.t, f.pass(5))
			must.NoError(f.t, f.hear(web, minTTL, "lb.test. 3600 A 192.0.2.1"))
			time.Sleep(time.Second) // with no expiry in between
			must.NoError(f.t, f.hear(web, minTTL, "lb.test. 3600 A 192.0.2.1", "lb.test. 3600 A 192.0.2.2"))
			must.NoError(f.t, f.pass(9))
			f.expectOpen("web 192.0.2.1")
			must.NoError(f.t, f.pass(1))
			f.expectOpen()
		},
		"a chain lasts as long as its shortest link, however it is renewed": func(f *fixture) {
			must.NoError(f.t, f.hear(web, 0, "api.shop.test. 20 CNAME edge.test.", "edge.test. 5 CNAME lb.test."))
			must.NoError(f.t, f.pass(6))
			must.NoError(f.t, f.hear(web, 0, "lb.test. 3600 A 192.0.2.1"))
			must.NoError(f.t, f.hear(web, 0, "edge.test. 3600 CNAME lb2.test."))
			must.NoError(f.t, f.hear(web, 0, "lb2.test. 3600 CNAME edge.test."))
			must.NoError(f.t, f.hear(web, 0, "lb2.test. 3600 A 192.0.2.2"))
			must.NoError(f.t, f.hear(db, 0, "lb2.test. 3600 A 192.0.2.2"))
			must.NoError(f.t, f.pass(14))
			f.expectOpen("web 192.0.2.2")
			must.NoError(f.t, f.pass(1))
			must.NoError(f.t, f.hear(web, 0, "edge.test. 3600 A 192.0.2.3"))
			f.expectOpen()
		},
		"many names under a wildcard add one entry for their target": func(f *fixture) {
			for n := range 100 {
				must.NoError(f.t, f.hear(web, 0, fmt.Sprintf("n%d.shop.test. %d CNAME lb.test.", n, 100-n)))
			}
			must.NoError(f.t, f.hear(web, 0, "lb.test. 3600 A 192.0.2.1"))
			if names := f.entries.names(web, netip.MustParseAddr("192.0.2.1")); names == nil || fmt.Sprint(names.Fresh) != "[n0.shop.test]" {
				f.t.Errorf("the address has the names %+v, want only the alias that lasts longest", names)
			}
		},
		"a pod past its limit keeps those that it uses": func(f *fixture) {
			must.NoError(f.t, f.hear(db, 0, "api.shop.test. 60 CNAME lb.test."))
			must.NoError(f.t, f.hear(web, 0, "api.shop.test. 60 CNAME lb.test."))
			for n := range 2 * podAliasLimit {
				must.NoError(f.t, f.hear(web, 0, fmt.Sprintf("n%d.shop.test. 60 CNAME lb%[1]d.test.", n)))
				must.NoError(f.t, f.learn(web, records{question: "lb.test"}, 0))
				if len(f.aliases[web]) > podAliasLimit {
					f.t.Fatalf("the pod has %d aliases", len(f.aliases[web]))
				}
			}
			if len(f.nearLimit) == 0 {
				f.t.Error("nothing asked for the trim that shortens the journal")
			}
			must.NoError(f.t, f.hear(db, 0, "lb.test. 60 A 192.0.2.1"))
			must.NoError(f.t, f.hear(web, 0, "lb.test. 60 A 192.0.2.1"))
			must.NoError(f.t, f.hear(web, 0, "lb0.test. 60 A 192.0.2.2"))
			f.expectOpen("db 192.0.2.1", "web 192.0.2.1")
		},
		// Release ed84536 wrote this text, and skips a line that has no address.
		"the journal stays readable in both directions": func(f *fixture) {
			const released = `{"namespace":"shop","pod":"web","uid":"uid-web","name":"api.shop.test","address":"192.0.2.1","expiry":"2030-01-01T00:00:00Z"}`
			must.NoError(f.t, os.WriteFile(f.path, []byte("\n"+released+"\n"), 0o600))
			f.restart()
			f.enforce(rule("*.shop.test", 443))
			f.expectOpen("web 192.0.2.1")
			must.NoError(f.t, f.hear(web, 0, "api.shop.test. 60 CNAME lb.test."))
			must.NoError(f.t, f.trim([]model.PodID{web}, nil))
			lines := strings.Fields(string(must.Get(os.ReadFile(f.path))))
			if len(lines) != 2 || lines[0] != released || strings.Contains(lines[1], `"address"`) {
				f.t.Errorf("the journal has the lines %q", lines)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			withCache(t, dp, func(f *fixture) {
				f.enforce(rule("*.shop.test", 443))
				test(f)
			})
		})
	}
}

func TestPodsShareTheNodesLimitOfAliases(t *testing.T) {
	all, total := aliases{}, 0
	for n := range 2 * nodeAliasLimit / podAliasLimit {
		for range podAliasLimit {
			all[podID(fmt.Sprint(n))] = append(all[podID(fmt.Sprint(n))], alias{expiry: at(1)})
		}
	}
	all.expire(start)
	for _, list := range all {
		total += len(list)
	}
	if total != nodeAliasLimit/2 {
		t.Errorf("the node has %d aliases", total)
	}
}
