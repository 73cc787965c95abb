package cli

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"strings"

	"github.com/spf13/cobra"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// filterFlags gives cmd the flags that select flows, and has it check them before it runs.
func (a *app) filterFlags(cmd *cobra.Command, verdicts ...string) *adminv1.FlowFilter {
	f := &adminv1.FlowFilter{}
	flags := cmd.Flags()
	flags.StringVar(&f.Either, "pod", "", "only from or to this [NAMESPACE/]POD, [NAMESPACE/]WORKLOAD, node:NAME, address or network")
	flags.StringVar(&f.From, "from", "", "only from this end, in any of those forms")
	flags.StringVar(&f.To, "to", "", "only to this end, or to this Service address")
	flags.StringVarP(&a.namespace, "namespace", "n", "", "only from or to this namespace")
	port := flags.String("port", "", "only to this port, as 53 or 53/udp")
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
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if flags.Changed("port") {
			if err := setPort(f, *port); err != nil {
				return fmt.Errorf("--port: %w", err)
			}
		}
		f.Namespace = a.namespace
		for _, end := range []*string{&f.From, &f.To, &f.Either} {
			qualified, err := a.liveModel().qualify(*end)
			if err != nil {
				return err
			}
			*end = qualified
		}
		return checkFilter(f)
	}
	return f
}

func setPort(f *adminv1.FlowFilter, text string) error {
	port, err := policy.ParsePort(text)
	if err != nil {
		return err
	}
	if port.Name != "" {
		return fmt.Errorf("%q: records have only numbers, as in 80 or 53/udp", text)
	}
	f.Port = uint32(port.First)
	if port.Protocol == 0 {
		return nil
	}
	if given, _ := model.ParseProtocol(f.Protocol); f.Protocol != "" && given != port.Protocol {
		return fmt.Errorf("%q contradicts --protocol %q", text, f.Protocol)
	}
	f.Protocol = port.Protocol.String()
	return nil
}

// checkFilter normalizes f. It refuses a filter that can match nothing, whose result would look like no traffic.
func checkFilter(f *adminv1.FlowFilter) error {
	for _, text := range []*string{&f.From, &f.To, &f.Either, &f.Namespace, &f.Protocol} {
		*text = strings.TrimSpace(*text)
	}
	f.Direction = strings.ToLower(strings.TrimSpace(f.Direction))
	for i, verdict := range f.Verdicts {
		f.Verdicts[i] = strings.ToLower(strings.TrimSpace(verdict))
	}
	for _, end := range []string{f.From, f.To, f.Either} {
		if strings.ContainsAny(end, ",* ") {
			return fmt.Errorf("%q: name one end, without wildcards; -n selects a whole namespace", end)
		}
	}
	_, err := wire.NewFilter(f)
	return err
}

// warnOfNames keeps a misspelled name from looking like no traffic. It is only
// a warning, since a pod's records outlast it and a follower may wait for one.
func (a *app) warnOfNames(ctx context.Context, f *adminv1.FlowFilter) {
	if cmp.Or(f.Namespace, f.From, f.To, f.Either) == "" {
		return
	}
	// The command's own call reports a daemon that cannot be reached.
	daemons, _ := a.daemons(ctx)
	resp, _, _ := askAny(daemons, func(d *daemon) (*adminv1.CheckFilterResponse, error) {
		return d.CheckFilter(ctx, &adminv1.CheckFilterRequest{Filter: f})
	})
	for _, warning := range resp.GetWarnings() {
		a.errOut.linef("warning: %s", warning)
	}
}

// placement names a pod's workload and node for wide output, as in Deployment/web@node1.
func placement(p *adminv1.Party) string {
	if p.GetKind() != adminv1.KindPod {
		return "-"
	}
	return cmp.Or(p.Workload, "Pod/"+cmp.Or(p.Pod, "?")) + "@" + cmp.Or(p.Node, "?")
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
