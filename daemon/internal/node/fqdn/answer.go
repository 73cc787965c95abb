package fqdn

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

// binding says that a name leads to an address.
type binding struct {
	name string
	addr netip.Addr
	ttl  time.Duration
}

const maxAliases = 16

var addrSizes = map[dnsmessage.Type]uint16{dnsmessage.TypeA: 4, dnsmessage.TypeAAAA: 16}

// readAnswer returns what a message says about its question and that name's
// aliases. Other records are not the pod's to rely on. Of a message that is cut
// short, as a first fragment is, the whole records count.
func readAnswer(message []byte) []binding {
	var p dnsmessage.Parser
	header, err := p.Start(message)
	if err != nil || !header.Response || header.OpCode != 0 || header.RCode != dnsmessage.RCodeSuccess {
		return nil
	}
	questions, err := p.AllQuestions()
	if err != nil || len(questions) != 1 {
		return nil
	}
	type alias struct {
		target string
		ttl    time.Duration
	}
	aliases, addrs := map[string]alias{}, map[string][]binding{}
	for {
		record, err := p.Answer()
		if err != nil {
			break
		}
		// The parser would take an address from whatever follows a record that is too short.
		if size, isAddr := addrSizes[record.Header.Type]; record.Header.Class != dnsmessage.ClassINET || isAddr && record.Header.Length != size {
			continue
		}
		name, ttl := canonical(record.Header.Name), time.Duration(max(int32(record.Header.TTL), 0))*time.Second
		switch body := record.Body.(type) {
		case *dnsmessage.CNAMEResource:
			aliases[name] = alias{canonical(body.CNAME), ttl}
		case *dnsmessage.AResource:
			addrs[name] = append(addrs[name], binding{name, netip.AddrFrom4(body.A), ttl})
		case *dnsmessage.AAAAResource:
			addrs[name] = append(addrs[name], binding{name, netip.AddrFrom16(body.AAAA).Unmap(), ttl})
		}
	}

	chain := []string{canonical(questions[0].Name)}
	for {
		next, aliased := aliases[chain[len(chain)-1]]
		if !aliased {
			break
		}
		if len(chain) > maxAliases {
			return nil
		}
		chain = append(chain, next.target)
	}
	var found []binding
	for _, b := range addrs[chain[len(chain)-1]] {
		// A name lasts as long as the shortest link between it and the address.
		for _, name := range slices.Backward(chain) {
			if a, aliased := aliases[name]; aliased {
				b.ttl = min(b.ttl, a.ttl)
			}
			found = append(found, binding{name, b.addr, b.ttl})
		}
	}
	return found
}

// canonical gives a name the form of Peer.Domain. Bytes that are not printable
// ASCII are escaped as in a zone file, since the name ends up on terminals.
func canonical(name dnsmessage.Name) string {
	var text []byte
	for _, c := range name.Data[:name.Length] {
		switch {
		case 'A' <= c && c <= 'Z':
			text = append(text, c+'a'-'A')
		case c <= ' ' || c > '~' || c == '\\':
			text = fmt.Appendf(text, `\%03d`, c)
		default:
			text = append(text, c)
		}
	}
	return strings.TrimSuffix(string(text), ".")
}
