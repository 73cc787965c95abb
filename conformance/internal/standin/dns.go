package standin

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

// A Lookup sends an A and an AAAA query back to back from one socket, as
// glibc and musl do, and never repeats them.
type Lookup struct {
	Resolver netip.AddrPort
	Name     string // with its final dot
	Timeout  time.Duration
}

// A LookupResult says whether both answers came, and how long that took.
type LookupResult struct {
	Lost bool
	Took time.Duration
}

// Run makes the lookup.
func (l Lookup) Run() (LookupResult, error) {
	name, err := dnsmessage.NewName(l.Name)
	if err != nil {
		return LookupResult{}, err
	}
	unanswered := map[uint16][]byte{}
	for _, kind := range []dnsmessage.Type{dnsmessage.TypeA, dnsmessage.TypeAAAA} {
		query := dnsmessage.Message{
			Header:    dnsmessage.Header{ID: uint16(kind), RecursionDesired: true},
			Questions: []dnsmessage.Question{{Name: name, Type: kind, Class: dnsmessage.ClassINET}},
		}
		unanswered[query.ID], err = query.Pack()
		if err != nil {
			return LookupResult{}, err
		}
	}
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(l.Resolver))
	if err != nil {
		return LookupResult{}, err
	}
	defer conn.Close()
	start := time.Now()
	for _, query := range unanswered {
		if _, err := conn.Write(query); err != nil {
			return LookupResult{}, err
		}
	}
	if err := conn.SetReadDeadline(time.Now().Add(l.Timeout)); err != nil {
		return LookupResult{}, err
	}
	packet := make([]byte, 512)
	for len(unanswered) > 0 {
		n, err := conn.Read(packet)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return LookupResult{Lost: true}, nil
		} else if err != nil {
			return LookupResult{}, err
		}
		var answer dnsmessage.Message
		if answer.Unpack(packet[:n]) == nil && len(answer.Answers) > 0 {
			delete(unanswered, answer.ID)
		}
	}
	return LookupResult{Took: time.Since(start)}, nil
}
