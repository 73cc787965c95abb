//go:build e2e

package clusterpolicy_test

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestAnswersFromDnsmasq(t *testing.T) {
	n, client := withClient(onOnePath(t))
	const count = 1000
	config := "no-resolv\nno-hosts\nlocal-ttl=300\nhost-record=unmatched.example,198.19.255.1\n"
	addr4, addr6 := netip.MustParseAddr("198.18.0.0"), netip.MustParseAddr("2001:db8:1::")
	for i := range count {
		addr4, addr6 = addr4.Next(), addr6.Next()
		config += fmt.Sprintf("host-record=edge%d.cdn.test,%s,%s\ncname=host%[1]d.allowed.example,edge%[1]d.cdn.test\n", i, addr4, addr6)
	}
	file := filepath.Join(n.Dir, "dnsmasq.conf")
	must.NoError(t, os.WriteFile(file, []byte(config), 0o600))
	server := n.Pod("kube-system/dnsmasq", "k8s-app=kube-dns")
	n.Spawn(server, exec.Command("dnsmasq", "--no-daemon", "--conf-file="+file))
	n.serve(n.Node, 53, server)

	unmatched := lookup{client, "tcp", clusterIPs[0], lab.IPv4, "unmatched.example"}
	must.Eventually(t, func() error {
		_, err := unmatched.run(must.Patience())
		return err
	})
	for i := range count {
		l := lookup{client, []string{"udp", "tcp"}[i%2], clusterIPs[i/4%2], lab.Families[i/2%2], fmt.Sprintf("host%d.allowed.example", i)}
		if err := lab.Verify(n.open(client, n.ask(l)...)); err != nil {
			t.Fatalf("attempt %d, after asking %s over %s: %v", i, l.server, l.network, err)
		}
	}
	n.Expect(n.shut(client, n.ask(unmatched)...))
}
