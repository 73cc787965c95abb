package policy

import (
	"fmt"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// PortText writes a rule's port as 80/TCP, 80-90/TCP, http/TCP or any/TCP.
func PortText(p cluster.Port) string {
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
