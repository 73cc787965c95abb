package packets

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

// Junk makes flows that are of no use to anyone, each on ports of its own.
type junk struct {
	random *rand.Rand
	made   int
}

// Junk's ports lie below those of any real flow.
const firstJunkPort, junkPorts = 1024, 5000

// hideJunkFromConntrack keeps junk out of the kernel's own table, which drops
// new connections when it is full, and whose size only the machine can change.
func hideJunkFromConntrack(t *testing.T, node *lab.Node) {
	t.Helper()
	editRuleset(t, node, func(nft *nftables.Conn) {
		table := nft.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "junk"})
		chain := nft.AddChain(&nftables.Chain{
			Table: table, Name: "prerouting", Type: nftables.ChainTypeFilter,
			Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityRaw,
		})
		nft.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2},
			&expr.Cmp{Op: expr.CmpOpLt, Register: 1, Data: binary.BigEndian.AppendUint16(nil, firstJunkPort+junkPorts)},
			&expr.Notrack{},
		}})
	})
}

func newJunk(seed uint64) *junk { return &junk{random: rand.New(rand.NewPCG(seed, 0))} }

// flood opens n flows over TCP and UDP in both families. If answered is set,
// the far end plays along, so that they look like real ones.
func (j *junk) flood(from, to *puppet, n int, answered bool) error {
	for range n {
		f := lab.Families[j.random.IntN(2)]
		src, dst := at(from.Host, f, uint16(firstJunkPort+j.made%junkPorts)), at(to.Host, f, uint16(firstJunkPort+j.made/junkPorts))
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
	must.NoError(t, p.KeepOnlyPort(closedPort))
	return p
}

func TestFloodsEvictNothingAndStarveNobody(t *testing.T) {
	// Three full quotas leave only the part of the table that is kept in reserve.
	const quota = 1024
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.patientNode(lab.NodeConfig{Flags: []string{
			noFlowTable, fmt.Sprint("--max-flows=", 4*quota), fmt.Sprint("--max-flows-per-pod=", quota), fmt.Sprint("--max-pending-flows=", quota),
		}})
		outside, friend := s.outside(1), s.outside(2)
		s.enforce(mayCall("client", "server"), ingress("noisy", hosts(outside).anyPort()), ingress("newcomer"))
		client, server, newcomer := s.pod(node, "client"), s.pod(node, "server"), s.pod(node, "newcomer")
		var noisy []*puppet
		for i := range 4 {
			noisy = append(noisy, mutePuppet(t, s.pod(node, fmt.Sprint("noisy-", i)).Host))
		}
		loud := s.pod(node, "noisy-loud") // its kernel must go on serving real connections
		idle := s.hold(loud.Host, friend)
		for range 10 {
			idle = append(idle, s.hold(client.Host, server.Host)...)
		}

		far, junk := mutePuppet(t, outside), newJunk(1)
		flood := func(t *testing.T, from, to *puppet, answered bool) {
			t.Helper()
			done := make(chan error, 1)
			go func() { done <- junk.flood(from, to, 3*quota, answered) }()
			for range 5 {
				lab.Expect(t, lab.Allow(client, server, open...))
			}
			must.NoError(t, <-done)
			idle.ExpectAlive(t)
		}
		overQuota := watchCounter(t, node, "over_quota")
		for _, f := range []struct {
			name     string
			from, to *puppet
			answered bool
		}{
			{"denied", far, newPuppet(t, client.Host), false},
			{"unanswered, from a pod", newPuppet(t, loud.Host), far, false},
			{"unanswered, from outside", far, noisy[0], false},
			{"answered, from a pod", newPuppet(t, loud.Host), far, true},
			{"answered, from outside", far, noisy[0], true},
		} {
			t.Run(f.name, func(t *testing.T) {
				flood(t, f.from, f.to, f.answered)
				if counted := overQuota() > 0; counted != f.answered {
					t.Errorf("flows were counted as past a quota = %v, want %v", counted, f.answered)
				}
				// These must find room where the next flood cannot evict them.
				idle = append(idle, s.hold(client.Host, server.Host)...)
			})
		}

		t.Run("a pod past its quota still connects, and is still isolated", func(t *testing.T) {
			s.hold(loud.Host, friend).ExpectAlive(t)
			lab.Expect(t, lab.Deny(friend, loud, open...))
		})
		t.Run("pods that fill the table leave a newcomer its reserve", func(t *testing.T) {
			for _, pod := range noisy[1:3] {
				must.NoError(t, junk.flood(pod, far, quota, true))
			}
			idle = append(idle, s.hold(newcomer.Host, friend)...)
			must.NoError(t, junk.flood(noisy[3], far, 2*quota, true))
			idle.ExpectAlive(t)
		})
	})
}
