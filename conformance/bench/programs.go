package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

// What a program returns to let a packet go on.
const (
	tcxNext  = -1
	nfAccept = 1
)

func emptyProgram(t lab.T, kind ebpf.ProgramType, attach ebpf.AttachType, result int32) *ebpf.Program {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: kind, AttachType: attach, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, result), asm.Return()},
	})
	must.NoError(t, err)
	t.Cleanup(func() { program.Close() })
	return program
}

var vethHooks = []ebpf.AttachType{ebpf.AttachTCXIngress, ebpf.AttachTCXEgress}

// idleSite has programs that do nothing on Latch's hooks, which is the least that those can cost.
func idleSite(t lab.T, l layout) *site {
	s := openSite(t, l)
	attach := func(f func() (link.Link, error)) {
		must.NoError(t, s.node.Do(func() error {
			l, err := f()
			if err == nil {
				t.Cleanup(func() { l.Close() })
			}
			return err
		}))
	}
	for _, pod := range s.enforcedPods() {
		for _, hook := range vethHooks {
			options := link.TCXOptions{Interface: pod.HostVeth().Attrs().Index, Attach: hook, Program: emptyProgram(t, ebpf.SchedCLS, 0, tcxNext)}
			attach(func() (link.Link, error) { return link.AttachTCX(options) })
		}
	}
	verdict := link.NetfilterOptions{
		Program:        emptyProgram(t, ebpf.Netfilter, ebpf.AttachNetfilter, nfAccept),
		ProtocolFamily: link.NetfilterProtoIPv4, Hook: link.NetfilterInetPostRouting, Priority: 99,
	}
	attach(func() (link.Link, error) { return link.AttachNetfilter(verdict) })
	return s
}

// programTime runs the client's two attached programs on packets of a real connection.
func programTime(t lab.T) []row {
	s := latchSite(t, layout{size(1000, 3), bothEnds})
	ifindex := s.client.HostVeth().Attrs().Index
	empty := emptyProgram(t, ebpf.SchedCLS, 0, tcxNext)
	listeners := map[lab.Family]listener{lab.IPv4: listen(t, s.server, s.direct(lab.IPv4)), lab.IPv6: listen(t, s.server, s.direct(lab.IPv6))}
	var rows []row
	for _, m := range []struct {
		family      lab.Family
		inFlowTable bool
	}{{lab.IPv4, true}, {lab.IPv6, true}, {lab.IPv4, false}} {
		f, name := m.family, m.family.String()
		if !m.inFlowTable {
			s.node.Restart("--seats=0")
			name += ", a flow outside the direct table"
		}
		c := listeners[f].hold(t, s.client, s.direct(f))
		client := netip.AddrPortFrom(s.client.Addr(f), localPort(t, c.client))
		packets := []wire.Packet{wire.TCP(client, s.direct(f), "A", 1, 1, "x"), wire.TCP(s.direct(f), client, "A", 1, 1, "x")}
		both := func(programs ...*ebpf.Program) contender {
			return contender{in: s.node.Host, work: times(2, func(i int) error { return testRun(programs[i], ifindex, packets[i]) })}
		}
		costs := race(t, 61, both(empty, empty), both(s.attached(t, ifindex, vethHooks[0]), s.attached(t, ifindex, vethHooks[1])))
		extra := costs[1].over(costs[0])
		for i := range extra {
			extra[i]--
		}
		rows = append(rows, row{
			"Established packet, in empty programs beyond the first: " + name,
			extra.spread(2), fmt.Sprintf("empty program: %.0f ns, against %.0f", costs[0].median()/float64(2*repeats()), costs[1].median()/float64(2*repeats())),
			atMost(extra.median(), 0.8, ""),
		})
	}
	return rows
}

func repeats() uint32 { return size[uint32](100_000, 100) }

func testRun(program *ebpf.Program, ifindex int, p wire.Packet) error {
	// The start of struct __sk_buff. A packet that has come in somewhere is not the node's own.
	const contextSize, incomingAt, ifindexAt = 44, 36, 40
	context := make([]byte, contextSize)
	binary.NativeEndian.PutUint32(context[incomingAt:], 1)
	binary.NativeEndian.PutUint32(context[ifindexAt:], uint32(ifindex))
	frame := slices.Concat(make([]byte, 12), binary.BigEndian.AppendUint16(nil, p.EtherType()), p.Bytes())
	result, err := program.Run(&ebpf.RunOptions{Data: frame, Context: context, Repeat: repeats()})
	if err == nil && int32(result) != tcxNext {
		return fmt.Errorf("%s dropped an established packet", program)
	}
	return err
}

func (s *site) attached(t lab.T, ifindex int, hook ebpf.AttachType) (program *ebpf.Program) {
	must.NoError(t, s.node.Do(func() error {
		found, err := link.QueryPrograms(link.QueryOptions{Target: ifindex, Attach: hook})
		if err != nil || len(found.Programs) != 1 {
			return errors.Join(err, fmt.Errorf("the veth should have one program on %s", hook))
		}
		program, err = ebpf.NewProgramFromID(found.Programs[0].ID)
		return err
	}))
	t.Cleanup(func() { program.Close() })
	return program
}

func localPort(t lab.T, fd int) uint16 {
	addr, err := unix.Getsockname(fd)
	must.NoError(t, err)
	if v4, ok := addr.(*unix.SockaddrInet4); ok {
		return uint16(v4.Port)
	}
	return uint16(addr.(*unix.SockaddrInet6).Port)
}
