package ctl

import (
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

// filterFlags gives cmd the flags that select flows.
func (a *app) filterFlags(cmd *cobra.Command, verdicts ...string) *adminv1.FlowFilter {
	f := &adminv1.FlowFilter{}
	flags := cmd.Flags()
	flags.StringVar(&f.Either, "pod", "", "only from or to this NAMESPACE/POD, NAMESPACE/WORKLOAD, node:NAME, address or network")
	flags.StringVar(&f.From, "from", "", "only from this end, in any of those forms")
	flags.StringVar(&f.To, "to", "", "only to this end, or to this Service address")
	flags.StringVarP(&f.Namespace, "namespace", "n", "", "only from or to this namespace")
	flags.Var(portFilter{f}, "port", "only to this port, as 53 or 53/udp")
	flags.StringVar(&f.Protocol, "protocol", "", "only this protocol, by name or number")
	flags.StringVar(&f.Direction, "direction", "", "only the sender's side (egress) or the receiver's (ingress)")
	flags.StringSliceVar(&f.Verdicts, "verdict", nil, "only these verdicts: "+strings.Join(verdicts, ", "))
	for _, flag := range []string{"pod", "from", "to"} {
		complete(cmd, flag, a.liveModel().podNames)
	}
	complete(cmd, "namespace", a.liveModel().namespaceNames)
	completeWords(cmd, "protocol", "tcp", "udp", "sctp", "icmp", "icmpv6")
	completeWords(cmd, "direction", adminv1.DirectionIngress, adminv1.DirectionEgress)
	completeWords(cmd, "verdict", verdicts...)
	return f
}

// portFilter is the value of --port, which may set the protocol too.
type portFilter struct{ filter *adminv1.FlowFilter }

func (portFilter) String() string { return "" }

func (portFilter) Type() string { return "port" }

func (p portFilter) Set(text string) error {
	number, protocol, hasProtocol := strings.Cut(text, "/")
	port, err := strconv.ParseUint(number, 10, 16)
	if err != nil || port == 0 {
		return fmt.Errorf("want a port from 1 to 65535, as 53 or 53/udp")
	}
	if p.filter.Port = uint32(port); hasProtocol {
		p.filter.Protocol = protocol
	}
	return nil
}

// socketName names an end with its address and port.
func socketName(p *adminv1.Party) string {
	socket := p.GetAddress()
	if p.GetPort() != 0 {
		socket = net.JoinHostPort(socket, fmt.Sprint(p.Port))
	}
	if p.GetKind() == adminv1.KindExternal {
		return socket
	}
	return strings.TrimSpace(partyName(p) + " " + socket)
}
