package standin

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A Probe is one attempt to reach a server.
type Probe struct {
	Protocol   string // tcp, udp or sctp
	To         netip.AddrPort
	Timeout    time.Duration
	SourcePort int // for UDP; zero lets the kernel choose
}

// An Outcome says how a probe ended.
type Outcome string

// The outcomes. The last three are spelled as agnhost prints them.
const (
	Answered Outcome = "ANSWERED"
	TimedOut Outcome = "TIMEOUT"
	Refused  Outcome = "REFUSED"
	Failed   Outcome = "OTHER"
)

// A Result is what a probe found.
type Result struct {
	Outcome     Outcome
	Error       string `json:",omitempty"`
	Server      string `json:",omitempty"` // the host name in a UDP answer
	Retransmits uint32 `json:",omitempty"` // of a TCP connection's SYN
}

func (r Result) String() string {
	if r.Error == "" {
		return string(r.Outcome)
	}
	return fmt.Sprintf("%s: %s", r.Outcome, r.Error)
}

// Run makes one connection, or sends one datagram and waits for its answer.
func (p Probe) Run() Result {
	var result Result
	var err error
	switch p.Protocol {
	case "tcp":
		result.Retransmits, err = p.dialTCP()
	case "udp":
		result.Server, err = p.askUDP()
	case "sctp":
		err = dialSCTP(p.To, p.Timeout)
	default:
		err = fmt.Errorf("unknown protocol %q", p.Protocol)
	}
	var netErr net.Error
	switch {
	case err == nil:
		result.Outcome = Answered
	case errors.As(err, &netErr) && netErr.Timeout():
		result.Outcome = TimedOut
	case errors.Is(err, syscall.ECONNREFUSED):
		result.Outcome = Refused
	default:
		result.Outcome, result.Error = Failed, err.Error()
	}
	return result
}

func runAll(probes []Probe) []Result {
	results := make([]Result, len(probes))
	var running sync.WaitGroup
	for i, probe := range probes {
		running.Go(func() { results[i] = probe.Run() })
	}
	running.Wait()
	return results
}

func (p Probe) dialTCP() (retransmits uint32, err error) {
	fd, err := dialStream(unix.IPPROTO_TCP, p.To, p.Timeout)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return 0, err
	}
	return info.Total_retrans, nil
}

func (p Probe) askUDP() (server string, err error) {
	conn, err := net.DialUDP("udp", &net.UDPAddr{Port: p.SourcePort}, net.UDPAddrFromAddrPort(p.To))
	if err != nil {
		return "", err
	}
	defer conn.Close()
	if _, err := conn.Write([]byte("hostname")); err != nil {
		return "", err
	}
	if err := awaitPacket(conn, time.Now().Add(p.Timeout)); err != nil {
		return "", err
	}
	answer := make([]byte, 512)
	n, err := conn.Read(answer)
	server, _, _ = strings.Cut(string(answer[:n]), " ")
	return server, err
}
