package model

import (
	"fmt"
	"strconv"
	"strings"
)

var protocolNames = map[Protocol]string{ICMP: "ICMP", TCP: "TCP", UDP: "UDP", ICMPv6: "ICMPv6", SCTP: "SCTP"}

// String returns the protocol's name as Kubernetes spells it, or its number.
func (p Protocol) String() string {
	if name, ok := protocolNames[p]; ok {
		return name
	}
	return strconv.Itoa(int(p))
}

// ParseProtocol reads a protocol's name, in any case, or its number.
func ParseProtocol(text string) (Protocol, error) {
	for p, name := range protocolNames {
		if strings.EqualFold(text, name) {
			return p, nil
		}
	}
	if n, err := strconv.ParseUint(text, 10, 8); err == nil && n > 0 {
		return Protocol(n), nil
	}
	return 0, fmt.Errorf("unknown protocol %q: use tcp, udp, sctp, icmp, icmpv6 or a number from 1 to 255", text)
}

// String returns the name of the policy field that holds the direction's rules.
func (d Direction) String() string { return nameOf(d, "ingress", "egress") }

func (t Tier) String() string { return nameOf(t, "Admin", "NetworkPolicy", "Baseline") }

func (a Action) String() string { return nameOf(a, "Deny", "Accept", "Pass") }

func nameOf[T ~uint8](v T, names ...string) string {
	if int(v) < len(names) {
		return names[v]
	}
	return strconv.Itoa(int(v))
}

// Resembles reports whether two names are equal apart from letter case and one
// letter that is added, dropped, changed or swapped with the next.
func Resembles(a, b string) bool {
	a, b = strings.ToLower(a), strings.ToLower(b)
	for a != "" && b != "" && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	for a != "" && b != "" && a[len(a)-1] == b[len(b)-1] {
		a, b = a[:len(a)-1], b[:len(b)-1]
	}
	swapped := len(a) == 2 && len(b) == 2 && a[0] == b[1] && a[1] == b[0]
	return swapped || len(a) <= 1 && len(b) <= 1
}
