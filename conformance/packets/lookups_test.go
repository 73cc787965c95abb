package packets

import (
	"errors"
	"os"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// A resolver sends its A and AAAA queries back to back from one socket, so both
// can be on their way, to different replicas, before either has a flow.
func TestPairedLookupsLoseNoMoreThanWithoutLatch(t *testing.T) {
	onEach(t, affordable(routed, bridged), func(t *testing.T, s *site, n network) {
		s.enforce(ingress("client"), ingress("dns", pods("client")))
		without := lostLookups(t, s, s.plainNode(n.primary(t)))
		with := lostLookups(t, s, s.node(lab.NodeConfig{Primary: n.primary(t)}))
		if with > without {
			t.Errorf("%d lookups were lost, and %d without Latch", with, without)
		}
	})
}

func lostLookups(t *testing.T, s *site, node *lab.Node) (lost int) {
	const lookups, tooMany = 1000, 3
	client := s.pod(node, "client-"+node.Name)
	replicas := []*lab.Host{s.pod(node, "dns-1"+node.Name).Host, s.pod(node, "dns-2"+node.Name).Host}
	for _, replica := range replicas {
		lab.Serve(t, replica, lab.UDP(openPort))
	}
	dns := serve(t, node, service{backends: replicas, port: 53})

	for i := 0; i < lookups && lost < tooMany; i++ {
		if i%10 < len(lab.Families) {
			forgetNeighbours(t, node.Host, client.Host, replicas[0], replicas[1])
		}
		socket, err := lab.Dial(client.Host, "udp", nil, dns.frontend(lab.Families[i%2]))
		must.NoError(t, err)
		for _, query := range []string{"A", "AAAA"} {
			_, err := socket.Write([]byte(query))
			must.NoError(t, err)
		}
		// A resolver waits five seconds before it asks again.
		must.NoError(t, socket.SetReadDeadline(time.Now().Add(must.Scale(5*time.Second))))
		_, err = socket.Read(make([]byte, 16))
		if err == nil {
			_, err = socket.Read(make([]byte, 16))
		}
		socket.Close()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			lost++
		} else {
			must.NoError(t, err)
		}
	}
	if lost == tooMany && !node.Running() {
		t.Fatalf("the kernel loses lookups without Latch, which leaves nothing to compare")
	}
	return lost
}
