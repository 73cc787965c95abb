package lab

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/must"
)

// Outcome is what became of a probe.
type Outcome string

// The outcomes.
const (
	Allowed Outcome = "allowed" // the server answered
	Refused Outcome = "refused" // a reset or an ICMP error came back
	Dropped Outcome = "dropped" // nothing came back
	Broken  Outcome = "broken"  // anything else; see Result.Err
)

// Probe is one attempt to reach a server. Only TCP ever sends a packet twice.
type Probe struct {
	From Peer
	To   netip.Addr
	Port Port
	// Source and SourcePort are optional. The port defaults to one that no recent probe had.
	Source     netip.Addr
	SourcePort uint16
	// Wait is how long silence must last to count as Dropped. It defaults to Patience.
	Wait time.Duration

	// handshakeOnly ends a TCP probe early, where getting that far is already the failure.
	handshakeOnly bool
}

// Result is a probe's outcome and the evidence for it.
type Result struct {
	Outcome Outcome
	Err     error
	// SourcePort is the port, or the ping's identifier, that the probe used.
	SourcePort uint16
	// Retransmits counts the SYNs that an allowed probe sent again.
	Retransmits int
}

func (p Probe) String() string {
	return fmt.Sprintf("%s -> %s %s", p.From.host().Name, p.To, p.Port)
}

var portsTaken atomic.Uint32

// freshPort counts through a range below the kernel's ephemeral ports and
// NodePorts, so that no probe rides on the flow of an earlier one.
func freshPort() uint16 { return uint16(12000 + portsTaken.Add(1)%18000) }

// Run sends the probe.
func (p Probe) Run() Result {
	p.Wait = cmp.Or(p.Wait, must.Patience())
	p.SourcePort = cmp.Or(p.SourcePort, freshPort())
	r := Result{SourcePort: p.SourcePort}
	if p.Port.Protocol == "tcp" || p.Port.Protocol == "udp" {
		r.Retransmits, r.Err = p.echo()
	} else {
		r.Err = p.exchangeRaw()
	}
	r.Outcome = outcomeOf(r.Err)
	return r
}

// RunAll sends probes all at once, and returns their results in the same order.
func RunAll(probes ...Probe) []Result {
	results := make([]Result, len(probes))
	var wg sync.WaitGroup
	for i, p := range probes {
		wg.Go(func() { results[i] = p.Run() })
	}
	wg.Wait()
	return results
}

func outcomeOf(err error) Outcome {
	if err == nil {
		return Allowed
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return Dropped
	}
	for _, refusal := range []error{unix.ECONNREFUSED, unix.ECONNRESET, unix.EHOSTUNREACH, unix.EACCES, unix.ENOPROTOOPT, unix.EPROTO} {
		if errors.Is(err, refusal) {
			return Refused
		}
	}
	return Broken
}

func (p Probe) echo() (retransmits int, err error) {
	conn, err := p.dial()
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	if p.Port.Protocol == "udp" {
		return 0, conn.Echo(p.Wait)
	}
	// Counted before any data: on a busy machine TCP repeats data that was only slow.
	retransmits, err = conn.Retransmits()
	if err != nil || p.handshakeOnly {
		return retransmits, err
	}
	if err := conn.Echo(must.Patience()); err != nil {
		// Not wrapped: after a handshake, silence is no denial.
		return 0, errors.New("connected, but got no echo: " + err.Error())
	}
	return retransmits, nil
}

func (p Probe) exchangeRaw() error {
	f := FamilyOf(p.To)
	var conn *net.IPConn
	err := p.From.host().Do(func() (err error) {
		conn, err = net.DialIP(p.Port.rawNetwork(f), &net.IPAddr{IP: p.Source.AsSlice()}, &net.IPAddr{IP: p.To.AsSlice()})
		return err
	})
	if err != nil {
		return err
	}
	defer conn.Close()
	request := sctpPacket(sctpInit, p.SourcePort, p.Port.Number, 0)
	isAnswer := func(b []byte) bool { return isSCTP(b, sctpInitAck, p.SourcePort) }
	if p.Port == Ping {
		_, reply := echoTypes(f)
		request = echoRequest(f, p.SourcePort)
		isAnswer = func(b []byte) bool { return isEcho(b, reply, p.SourcePort) }
	}
	if _, err := conn.Write(request); err != nil {
		return err
	}
	if err := conn.SetReadDeadline(time.Now().Add(p.Wait)); err != nil {
		return err
	}
	for b := make([]byte, 1500); ; {
		n, _, err := conn.ReadFromIP(b)
		if err != nil || isAnswer(b[:n]) {
			return err
		}
	}
}
