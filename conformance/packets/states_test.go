package packets

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

// puppets adds a pod and an outside host that may reach each other's open ports and no others.
func (s *site) puppets(node *lab.Node) (pod, far *puppet) {
	s.t.Helper()
	outside := s.outside(1)
	s.enforce(isolated("puppet", hosts(outside)))
	return deafPuppet(s.t, s.pod(node, "puppet").Host), deafPuppet(s.t, outside)
}

func TestTCPState(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		pod, far := s.puppets(s.node(lab.NodeConfig{}))
		eachLane(t, pod, far, func(t *testing.T, l lane) {
			t.Run("ports can be used again at once", func(t *testing.T) {
				for _, ending := range []string{">FA <FA >A", "<FA >FA <A", ">R", "<R", "" /* one end vanished */} {
					l.dialogue(openPort).play(t, handshake+"<A "+ending+" "+handshake+"<A >A")
				}
			})
			t.Run("a half-closed connection carries data", func(t *testing.T) {
				l.dialogue(openPort).play(t, handshake+">FA <A <A >A <A <FA >A")
			})
			t.Run("a SYN is evaluated whatever flow it meets", func(t *testing.T) {
				for _, ending := range []string{"", ">FA <FA >A", "<R"} {
					d := l.dialogue(openPort)
					d.play(t, handshake+ending)
					d.try(t, false, "<S")
				}
			})
			t.Run("a denied SYN leaves the connection alone", func(t *testing.T) {
				d := l.dialogue(openPort)
				d.play(t, handshake)
				d.try(t, false, "<S")
				d.play(t, "<A >A")
			})
			t.Run("no segment passes to a closed port, or opens a way back", func(t *testing.T) {
				for _, flags := range []string{"S", "SA", "A", "FA", "R", "SF", ""} {
					l.dialogue(closedPort).try(t, false, ">"+flags)
				}
				d := l.dialogue(openPort)
				d.play(t, ">A")
				d.try(t, false, "<A")
			})
		})
	})
}

// A stage is a state of a flow that has a timeout of its own.
type stage struct {
	flag string
	// reach brings a new flow to the stage, and returns a packet that passes only as part of it.
	reach func(*testing.T, lane) func(mark string) wire.Packet
}

func tcpStage(flag, script string) stage {
	return stage{flag, func(t *testing.T, l lane) func(string) wire.Packet {
		d := l.dialogue(openPort)
		d.play(t, script)
		return func(mark string) wire.Packet { return wire.TCP(d.server, d.client, "A", sequence, sequence, mark) }
	}}
}

func oneWayStage(flag string, packets func(src, dst netip.AddrPort, mark string) (request, reply wire.Packet)) stage {
	return stage{flag, func(t *testing.T, l lane) func(string) wire.Packet {
		src, dst := l.ends(openPort)
		l.expect(t, true, func(mark string) wire.Packet { request, _ := packets(src, dst, mark); return request })
		return func(mark string) wire.Packet { _, reply := packets(src, dst, mark); return reply }
	}}
}

var stages = []stage{
	// First, because it takes long: as in conntrack, an exchange becomes a stream after two seconds.
	{"stream", func(t *testing.T, l lane) func(string) wire.Packet {
		reply := l.converse(t, openPort)
		for start := time.Now(); time.Since(start) < 2200*time.Millisecond; {
			time.Sleep(100 * time.Millisecond)
			l.back().expect(t, true, reply)
		}
		return reply
	}},
	tcpStage("handshake", ">S"),
	tcpStage("established", handshake),
	tcpStage("half-closed", handshake+">FA <A"),
	tcpStage("closed", handshake+">FA <FA >A"),
	tcpStage("reset", handshake+">R"),
	{"datagram", func(t *testing.T, l lane) func(string) wire.Packet { return l.converse(t, openPort) }},
	oneWayStage("datagram", func(src, dst netip.AddrPort, mark string) (request, reply wire.Packet) {
		id := uint32(src.Port()) << 16
		return wire.ICMP(src.Addr(), dst.Addr(), wire.EchoRequest, id, []byte(mark)),
			wire.ICMP(dst.Addr(), src.Addr(), wire.EchoReply, id, []byte(mark))
	}),
	oneWayStage("handshake", func(src, dst netip.AddrPort, mark string) (request, reply wire.Packet) {
		return wire.SCTP(src, dst, 0, layers.SCTPChunkTypeInit, mark), wire.SCTP(dst, src, 1, layers.SCTPChunkTypeInitAck, mark)
	}),
	{"established", func(t *testing.T, l lane) func(string) wire.Packet {
		src, dst := l.ends(openPort)
		for _, step := range [][2]layers.SCTPChunkType{
			{layers.SCTPChunkTypeInit, layers.SCTPChunkTypeInitAck},
			{layers.SCTPChunkTypeCookieEcho, layers.SCTPChunkTypeCookieAck},
		} {
			l.expect(t, true, func(mark string) wire.Packet { return wire.SCTP(src, dst, 1, step[0], mark) })
			l.back().expect(t, true, func(mark string) wire.Packet { return wire.SCTP(dst, src, 1, step[1], mark) })
		}
		return func(mark string) wire.Packet { return wire.SCTP(dst, src, 1, layers.SCTPChunkTypeData, mark) }
	}},
	oneWayStage("other", func(src, dst netip.AddrPort, mark string) (request, reply wire.Packet) {
		return experimental(src.Addr(), dst.Addr(), mark), experimental(dst.Addr(), src.Addr(), mark)
	}),
}

// experimental returns a packet of a protocol that has no ports.
func experimental(src, dst netip.Addr, data string) wire.Packet {
	return wire.Packet{Src: src, Dst: dst, Protocol: 253, Body: []byte(data)}
}

// In each round some timeouts are short and the rest long, so no check races a
// clock. No two have the same pattern, so a flow that obeys the wrong flag shows.
func TestEachStageHasItsOwnTimeout(t *testing.T) {
	t.Parallel()
	shortInRound := map[string]string{
		"handshake": "x...", "established": ".x..", "half-closed": "..x.", "closed": "xx..",
		"reset": "x.x.", "datagram": "...x", "stream": ".xx.", "other": "x..x",
	}
	short := max(3*time.Second, must.Scale(time.Second))

	s := newSite(t, bestHooks)
	node := s.node(lab.NodeConfig{Flags: []string{"--sweep-interval=500ms"}})
	pod, far := s.puppets(node)
	s.enforce(ingress("puppet", hosts(far.Host)))
	for round := range 4 {
		var flags []string
		for name, pattern := range shortInRound {
			timeout := time.Hour
			if pattern[round] == 'x' {
				timeout = short
			}
			flags = append(flags, fmt.Sprintf("--timeout-%s=%s", name, timeout))
		}
		node.Restart(flags...)

		l := lane{pod, far, lab.Families[round%2]}
		var replies []func(string) wire.Packet
		for _, stage := range stages {
			replies = append(replies, stage.reach(t, l))
		}
		time.Sleep(short + 200*time.Millisecond)
		for i, stage := range stages {
			t.Run(fmt.Sprintf("round %d, %s", round, stage.flag), func(t *testing.T) {
				l.back().expect(t, shortInRound[stage.flag][round] != 'x', replies[i])
			})
		}
	}
}

func TestAThirdPartysResetDoesNotEndAConnection(t *testing.T) {
	t.Parallel()
	s := newSite(t, bestHooks)
	pod, far := s.puppets(s.node(lab.NodeConfig{Flags: []string{"--timeout-reset=1s", "--timeout-half-closed=1s"}}))
	var all []dialogue
	for _, flags := range []string{"R", "FA"} {
		d := lane{pod, far, lab.IPv4}.dialogue(openPort)
		d.play(t, handshake+"<A >A")
		// It knows the ports, and can only guess the sequence number.
		must.NoError(t, far.send(wire.TCP(d.server, d.client, flags, sequence+1<<30, 0, "")))
		all = append(all, d)
	}
	time.Sleep(1500 * time.Millisecond)
	for _, d := range all {
		d.play(t, "<A >A")
	}
}
