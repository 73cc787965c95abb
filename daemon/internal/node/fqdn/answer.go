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

// link says that a name leads to another, through one CNAME or a chain of them.
type link struct {
	name, target string
	ttl          time.Duration
}

// records are what an answer says about its question and each name that it leads to.
type records struct {
	question string
	bindings []binding
	links    []link
}

const maxLinks = 16

var addrSizes = map[dnsmessage.Type]uint16{dnsmessage.TypeA: 4, dnsmessage.TypeAAAA: 16}

// readAnswer returns what a message says about its question and the chain of
// CNAMEs from it. Other records are not the pod's to rely on. Of a message
// that is cut short, as a first fragment is, the whole records count.
func readAnswer(message []byte) records {
	var p dnsmessage.Parser
	header, err := p.Start(message)
	if err != nil || !header.Response || header.OpCode != 0 || header.RCode != dnsmessage.RCodeSuccess {
		return records{}
	}
	questions, err := p.AllQuestions()
	if err != nil || len(questions) != 1 {
		return records{}
	}
	cnames, addrs := map[string]link{}, map[string][]binding{}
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
			cnames[name] = link{name, canonical(body.CNAME), ttl}
		case *dnsmessage.AResource:
			addrs[name] = append(addrs[name], binding{name, netip.AddrFrom4(body.A), ttl})
		case *dnsmessage.AAAAResource:
			addrs[name] = append(addrs[name], binding{name, netip.AddrFrom16(body.AAAA).Unmap(), ttl})
		}
	}

	return follow(canonical(questions[0].Name), cnames, addrs)
}

// follow walks the chain from a question. A name leads to a later one, or
// to an address, for as long as the shortest record between them lasts.
func follow(question string, cnames map[string]link, addrs map[string][]binding) records {
	found, last := records{question: question}, question
	var toLast []link // from each earlier name
	for {
		next, aliased := cnames[last]
		if !aliased {
			break
		}
		if len(toLast) == maxLinks {
			return records{}
		}
		for i, l := range toLast {
			toLast[i] = link{l.name, next.target, min(l.ttl, next.ttl)}
		}
		toLast, last = append(toLast, next), next.target
		found.links = append(found.links, toLast...)
	}
	for _, b := range addrs[last] {
		found.bindings = append(found.bindings, b)
		for _, l := range slices.Backward(toLast) {
			found.bindings = append(found.bindings, binding{l.name, b.addr, min(l.ttl, b.ttl)})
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
