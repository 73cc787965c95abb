package policy

import (
	"fmt"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// PortText writes a rule's port as 80/TCP, 80-90/TCP, http/TCP or any/TCP.
func PortText(p model.Port) string {
	protocol := "/" + p.Protocol.String()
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

// ParsePort reads one port as people type it: 80, 80/TCP, http or http/tcp.
// The protocol is zero if the text has none.
func ParsePort(text string) (p model.Port, err error) {
	port, protocol, hasProtocol := strings.Cut(strings.TrimSpace(text), "/")
	if hasProtocol {
		p.Protocol, err = model.ParseProtocol(protocol)
		if err != nil || !HasPorts(p.Protocol) {
			return model.Port{}, fmt.Errorf("%q: the protocol of a port is tcp, udp or sctp, as in 53/udp", text)
		}
	}
	if number, err := strconv.ParseUint(port, 10, 16); err == nil && number > 0 {
		p.First, p.Last = uint16(number), uint16(number)
	} else if len(validation.IsValidPortName(port)) == 0 {
		p.Name = port
	} else {
		return model.Port{}, fmt.Errorf("%q is not one port from 1 to 65535, as in 80 or 53/udp", text)
	}
	return p, nil
}

// PeersField returns the name that a rule's list of peers has in YAML.
func PeersField(dir model.Direction) string {
	return [...]string{model.Ingress: "from", model.Egress: "to"}[dir]
}
