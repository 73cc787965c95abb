//go:build !guest

package packets

import "github.com/latch-policy/latch/conformance/internal/proxy"

func affordable(networks ...network) []network { return networks }

// These tests mostly wait, so more can run at once than there are CPUs.
const testsAtOnce = 6

var (
	hookSets   = []hookSet{bestHooks, oldHooks}
	proxyModes = []proxy.Mode{proxy.IPTables, proxy.NFTables}
)
