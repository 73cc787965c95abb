package main

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

// parse takes a command line as far as the daemon's start.
func parse(args ...string) (*cobra.Command, error) {
	cmd := command()
	cmd.RunE = func(*cobra.Command, []string) error { return nil }
	cmd.SetArgs(append([]string{"--node-name=node1"}, args...))
	return cmd, cmd.Execute()
}

func TestABadValueIsRefusedWithItsFlag(t *testing.T) {
	for _, arg := range []string{
		"--node-name=", "--node-name=node1\r", "--routing-namespaces=vpn edge", "--routing-namespaces=vpn;edge", "--routing-namespaces=*",
		"--networks-outside-policy=storage", "--networks-outside-policy=infra/", "--networks-outside-policy=infra/storage@net1",
		"--netns-dirs=run/netns", "--metrics-address=9090", "--dns-min-ttl=-1m", "--dns-min-ttl=60", "--flow-history=0",
		"--flow-log-max-bytes=-1", "--flow-log-max-bytes=100Mi", "--max-flows=256k", "--max-flows=-1", "--log-level=loud",
		"--hub=latch-hub", "--hub=:9848", "--hub=https://latch-hub:9848", "--hub=latch-hub:grpc", "--hub=latch-hub.svc:9848",
		"--deny-action=refuse", "--packet-mark=0", "--packet-mark=0x41", "--packet-mark=0x40/0x40", "--packet-mark=0x100000000",
		"--trusted-resolvers=10.96.0.10:53", "--trusted-resolvers=::ffff:10.96.0.0/112", "--trusted-resolver=10.96.0.10",
	} {
		flag, _, _ := strings.Cut(arg, "=")
		if _, err := parse(arg); err == nil || !strings.Contains(err.Error(), flag) {
			t.Errorf("%q: got %v", arg, err)
		}
	}
}

func TestAListMayHaveSpacesAfterItsCommas(t *testing.T) {
	cmd, err := parse("--routing-namespaces=vpn, edge")
	if got, _ := cmd.Flags().GetStringSlice("routing-namespaces"); err != nil || !slices.Equal(got, []string{"vpn", "edge"}) {
		t.Errorf("got %q, %v", got, err)
	}
}

// FuzzTrustedResolvers checks that every item of an accepted list trusts the address that it starts with.
func FuzzTrustedResolvers(f *testing.F) {
	f.Add("10.96.0.10, fd00::/64,::ffff:169.254.20.10,10.1.2.3/8,fe80::1%eth0")
	f.Fuzz(func(t *testing.T, list string) {
		var o options
		if o.trust(list) != nil {
			return
		}
		for i, item := range strings.Split(list, ",") {
			text, _, _ := strings.Cut(strings.TrimSpace(item), "/")
			addr, _ := netip.ParseAddr(strings.Split(text, "%")[0])
			if !o.names.Trusted[i].Contains(addr.Unmap()) {
				t.Fatalf("%q is read as %s", item, o.names.Trusted[i])
			}
		}
	})
}
