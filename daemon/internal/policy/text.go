package policy

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

var protocolNames = map[cluster.Protocol]string{
	cluster.ICMP: "ICMP", cluster.ICMPv6: "ICMPv6", cluster.TCP: "TCP", cluster.UDP: "UDP", cluster.SCTP: "SCTP",
}

// ProtocolName returns a protocol's name, or its number if it has none here.
func ProtocolName(p cluster.Protocol) string {
	if name, ok := protocolNames[p]; ok {
		return name
	}
	return strconv.Itoa(int(p))
}

// ParseProtocol reads a protocol's name, in either case, or its number.
func ParseProtocol(text string) (cluster.Protocol, error) {
	for p, name := range protocolNames {
		if strings.EqualFold(name, text) {
			return p, nil
		}
	}
	n, err := strconv.ParseUint(text, 10, 8)
	if err != nil {
		return 0, fmt.Errorf("unknown protocol %q: want tcp, udp, sctp, icmp, icmpv6 or a number up to 255", text)
	}
	return cluster.Protocol(n), nil
}

// PortText writes a rule's port as 80/TCP, 80-90/TCP, http/TCP or any/TCP.
func PortText(p cluster.Port) string {
	protocol := "/" + ProtocolName(p.Protocol)
	switch {
	case p.Name != "" && p.Protocol == 0:
		return p.Name
	case p.Name != "":
		return p.Name + protocol
	case p.First == p.Last:
		return fmt.Sprint(p.First) + protocol
	case p.First == 0 && p.Last == 65535:
		return "any" + protocol
	default:
		return fmt.Sprintf("%d-%d%s", p.First, p.Last, protocol)
	}
}
