// Package dnszone is a DNS server for the lab, whose answers a test sets.
package dnszone

import (
	"net"
	"net/netip"
	"sync"

	"github.com/miekg/dns"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// Zone holds answers. The zero value has none.
type Zone struct {
	mu      sync.Mutex
	answers map[dns.Question][]dns.RR
}

var addressType = map[lab.Family]uint16{lab.IPv4: dns.TypeA, lab.IPv6: dns.TypeAAAA}

// Query asks for a name's addresses of one family.
func Query(name string, f lab.Family) *dns.Msg {
	return new(dns.Msg).SetQuestion(dns.Fqdn(name), addressType[f]).SetEdns0(dns.MaxMsgSize, false)
}

func key(name string, kind uint16) dns.Question {
	return dns.Question{Name: dns.CanonicalName(name), Qtype: kind, Qclass: dns.ClassINET}
}

// Publish leads a chain of aliases to addresses.
func (z *Zone) Publish(ttl uint32, addrs []netip.Addr, chain ...string) {
	z.mu.Lock()
	defer z.mu.Unlock()
	if z.answers == nil {
		z.answers = map[dns.Question][]dns.RR{}
	}
	header := func(name string, kind uint16) dns.RR_Header {
		return dns.RR_Header{Name: dns.Fqdn(name), Rrtype: kind, Class: dns.ClassINET, Ttl: ttl}
	}
	for _, kind := range addressType {
		var records []dns.RR
		for i, target := range chain[1:] {
			records = append(records, &dns.CNAME{Hdr: header(chain[i], dns.TypeCNAME), Target: dns.Fqdn(target)})
		}
		last := header(chain[len(chain)-1], kind)
		for _, addr := range addrs {
			switch {
			case addr.Is4() && kind == dns.TypeA:
				records = append(records, &dns.A{Hdr: last, A: addr.AsSlice()})
			case addr.Is6() && kind == dns.TypeAAAA:
				records = append(records, &dns.AAAA{Hdr: last, AAAA: addr.AsSlice()})
			}
		}
		z.answers[key(chain[0], kind)] = records
	}
}

// Serve answers on port 53 of a host, over UDP and TCP, until t ends.
func (z *Zone) Serve(t lab.T, host *lab.Host) {
	t.Helper()
	for _, at := range lab.At(53, host.Addrs...) {
		overUDP, overTCP := &dns.Server{Handler: z}, &dns.Server{Handler: z}
		must.NoError(t, host.Do(func() (err error) {
			overUDP.PacketConn, err = net.ListenPacket("udp", at.String())
			if err == nil {
				overTCP.Listener, err = net.Listen("tcp", at.String())
			}
			return err
		}))
		for _, server := range []*dns.Server{overUDP, overTCP} {
			started := make(chan struct{})
			server.NotifyStartedFunc, server.ReadTimeout, server.IdleTimeout = func() { close(started) }, must.Patience(), must.Patience
			go func() { _ = server.ActivateAndServe() }()
			<-started
			t.Cleanup(func() { _ = server.Shutdown() })
		}
	}
}

// ServeDNS implements dns.Handler.
func (z *Zone) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	reply := new(dns.Msg).SetReply(query)
	q := query.Question[0]
	z.mu.Lock()
	reply.Answer, reply.Compress = z.answers[key(q.Name, q.Qtype)], true
	z.mu.Unlock()
	_ = w.WriteMsg(reply)
}
