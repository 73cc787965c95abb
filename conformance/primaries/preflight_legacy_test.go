//go:build e2e

package primaries_test

import "testing"

func TestPreflightFindsAnAgentInLegacyIptables(t *testing.T) {
	r, _, _ := newBareNode(t)
	succeed(t, r.Exec("iptables-legacy", "--wait", "--new-chain", "KUBE-SERVICES"))
	succeed(t, r.Exec("iptables-legacy", "--wait", "--new-chain", "cali-FORWARD"))
	r.expectFindings(t, r.preflight(t), 0, inMemory, "agents warning: Calico")
}
