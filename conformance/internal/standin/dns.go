package standin

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

// ResolvedIPv4 is the address of every name.
var ResolvedIPv4 = netip.MustParseAddr("203.0.113.7")

// serveDNS answers every A and AAAA query on UDP port 53 with an address
// reserved for documentation.
func serveDNS([]string) error {
	return serveUDP(":53", func(_ net.Addr, request []byte) []byte {
		var message dnsmessage.Message
		if message.Unpack(request) != nil || len(message.Questions) != 1 {
			return nil
		}
		question := message.Questions[0]
		answer := dnsmessage.Resource{
			Header: dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class, TTL: 30},
			Body:   &dnsmessage.AResource{A: ResolvedIPv4.As4()},
		}
		if question.Type == dnsmessage.TypeAAAA {
			answer.Body = &dnsmessage.AAAAResource{AAAA: netip.MustParseAddr("2001:db8::7").As16()}
		}
		message.Response, message.Answers = true, []dnsmessage.Resource{answer}
		packet, err := message.Pack()
		if err != nil {
			return nil
		}
		return packet
	})
}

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
