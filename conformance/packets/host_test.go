//go:build !guest

package packets

import "github.com/latch-policy/latch/conformance/internal/proxy"

var (
	hookSets   = []hookSet{bestHooks, oldHooks}
	proxyModes = []proxy.Mode{proxy.IPTables, proxy.NFTables}
)
