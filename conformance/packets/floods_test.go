package packets

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
)

// Junk makes flows that are of no use to anyone, each on ports of its own.
type junk struct {
	random *rand.Rand
	made   int
}

func newJunk(seed uint64) *junk { return &junk{random: rand.New(rand.NewPCG(seed, 0))} }

// flood opens n flows over TCP and UDP in both families. If answered is set,
// the far end plays along, so that they look like real ones.
func (j *junk) flood(from, to *puppet, n int, answered bool) error {
	for range n {
		f := families[j.random.IntN(2)]
		// Both ports lie below those of any real flow.
		src, dst := at(from.Host, f, uint16(1024+j.made%5000)), at(to.Host, f, uint16(1024+j.made/5000))
		j.made++
		script := []wire.Packet{wire.UDP(src, dst, "")}
		if tcp := j.random.IntN(2) == 0; tcp {
			script[0] = wire.TCP(src, dst, "S", 0, 0, "")
			if answered {
				script = append(script, wire.TCP(dst, src, "SA", 0, 1, ""), wire.TCP(src, dst, "A", 1, 1, ""))
			}
		} else if answered {
			script = append(script, wire.UDP(dst, src, ""))
		}
		for i, p := range script {
			if err := [2]*puppet{from, to}[i%2].send(p); err != nil {
				return err
			}
		}
	}
	return nil
}

// mutePuppet is a deafPuppet whose tap keeps nothing of a flood.
func mutePuppet(t *testing.T, host *lab.Host) *puppet {
	t.Helper()
	p := deafPuppet(t, host)
	must(t, p.KeepOnlyPort(closedPort))
	return p
}

func TestFloodsEvictNothingAndStarveNobody(t *testing.T) {
	const tableSize, quota = 1024, 512
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.node(lab.NodeConfig{Flags: []string{
			fmt.Sprint("--max-flows=", tableSize), fmt.Sprint("--max-flows-per-pod=", quota), fmt.Sprint("--max-pending-flows=", tableSize),
			"--timeout-datagram=1h",
		}})
		outside := s.outside(1)
		s.enforce(ingress("client"), ingress("server", pods("client"), pods("noisy")), egress("server"), ingress("noisy", hosts(outside).anyPort()))
		client, server := s.pod(node, "client"), s.pod(node, "server")
		noisy := []*lab.Pod{s.pod(node, "noisy-1"), s.pod(node, "noisy-2"), s.pod(node, "noisy-3")}
		var idle conns
		for range 10 {
			idle = append(idle, s.hold(client.Host, server.Host)...)
		}
		idle = append(idle, s.hold(noisy[0].Host, server.Host)...)

		far, junk := mutePuppet(t, outside), newJunk(1)
		first := newPuppet(t, noisy[0].Host) // its kernel must go on serving its real connections
		second, third := mutePuppet(t, noisy[1].Host), mutePuppet(t, noisy[2].Host)
		overQuota := watchCounter(t, node, "over_quota")
		traffic := s.startTraffic(client.Host, server.Host)
		for _, flood := range []struct {
			name     string
			from, to *puppet
			answered bool
		}{
			{"unanswered, from a pod", first, far, false},
			{"unanswered, from outside", far, second, false},
			{"answered, from a pod", first, far, true},
			{"answered, from outside", far, second, true},
			{"answered, from enough pods to fill the table", third, far, true},
		} {
			t.Run(flood.name, func(t *testing.T) {
				must(t, junk.flood(flood.from, flood.to, 2*tableSize, flood.answered))
				idle.expectAlive(t)
				traffic.flow(t)
				// These must find room where the next flood cannot evict them.
				idle = append(idle, s.hold(client.Host, server.Host)...)
			})
		}
		traffic.stop(t)
		if overQuota() == 0 {
			t.Error("no flow was counted as past its pod's quota")
		}

		t.Run("a pod past its quota still connects, and is still isolated", func(t *testing.T) {
			s.hold(noisy[0].Host, server.Host).expectAlive(t)
			lab.Expect(t, lab.Deny(client, noisy[0], open...))
		})
		t.Run("denied packets take no room", func(t *testing.T) {
			fresh := s.hold(noisy[0].Host, server.Host)
			must(t, junk.flood(far, newPuppet(t, client.Host), 2*tableSize, false))
			append(fresh, idle...).expectAlive(t)
		})
	})
}
