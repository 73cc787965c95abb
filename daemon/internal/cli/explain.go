package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

func (a *app) explainCommand() *cobra.Command {
	req := &adminv1.ExplainRequest{}
	cmd := &cobra.Command{
		Use:   "explain --from NS/POD|IP --to NS/POD|IP --port PORT",
		Short: "Say whether a connection is allowed, and why",
		Long: `Say whether a new connection is allowed, and why.

The first word is allow (exit 0) or deny (exit 1). Each side names the rule that
decides it, or the policies that isolate the pod and the closest rules.
A daemon also looks the connection up in the kernel, and says if the two differ.

An end is NAMESPACE/POD, NAMESPACE/WORKLOAD, node:NAME or an IP address. For a
Service, name a backend and its target port.`,
		Example: `  latchctl explain --from shop/web --to shop/db --port 5432
  latchctl explain -f manifests/ --from shop/web --to kube-system/coredns --port 53/udp
  latchctl explain --from shop/web --to 203.0.113.7 --port 443 --domain api.example.com`,
		Args: cobra.NoArgs,
	}
	input := a.modelFlags(cmd)
	flags := cmd.Flags()
	flags.StringVar(&req.From, "from", "", "the end that opens the connection")
	flags.StringVar(&req.To, "to", "", "the end that accepts it")
	flags.StringVar(&req.Port, "port", "", "80, 53/udp, a port that the destination names, icmp, or proto:NUMBER")
	flags.StringSliceVar(&req.Domains, "domain", nil, "a name that the sender has resolved to the destination")
	flags.BoolVarP(&req.Ipv6, "ipv6", "6", false, "use IPv6 between ends that have both families")
	for _, name := range []string{"from", "to", "port"} {
		_ = cmd.MarkFlagRequired(name)
	}
	complete(cmd, "from", input.podNames)
	complete(cmd, "to", input.podNames)
	completeWords(cmd, "port", "53/udp", "80/tcp", "443/tcp", "icmp")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		resp, err := a.explain(cmd.Context(), input, req)
		if err != nil {
			return err
		}
		if a.format == formatJSON {
			a.out.message(resp)
		} else {
			a.out.explanation(resp)
		}
		return outcome(resp.Verdict == adminv1.VerdictAllow, nil)
	}
	return cmd
}

func (a *app) explain(ctx context.Context, input *modelSource, req *adminv1.ExplainRequest) (*adminv1.ExplainResponse, error) {
	if input.live() {
		return a.explainLive(ctx, req)
	}
	state, err := input.load(ctx)
	if err != nil {
		return nil, err
	}
	query, err := explain.Parse(state, req)
	if err != nil {
		return nil, err
	}
	return query.Answer(state), nil
}

// explainLive takes each side from the daemon that enforces it, if there is a choice.
func (a *app) explainLive(ctx context.Context, req *adminv1.ExplainRequest) (*adminv1.ExplainResponse, error) {
	daemons, err := a.daemons(ctx)
	if err != nil {
		return nil, err
	}
	resp, first, err := askAny(daemons, func(d *daemon) (*adminv1.ExplainResponse, error) { return d.Explain(ctx, req) })
	if err != nil || !a.plugin {
		return resp, err
	}
	answers := map[*daemon]*adminv1.ExplainResponse{first: resp}
	answerFor := func(end *adminv1.Party) *adminv1.ExplainResponse {
		d := onNode(daemons, end.GetNode())
		if end.Kind != adminv1.KindPod {
			return resp
		}
		if d == nil {
			return &adminv1.ExplainResponse{Egress: resp.Egress, Ingress: resp.Ingress, Notes: append(slices.Clone(resp.Notes),
				fmt.Sprintf("no daemon on node %s was asked; if none runs there, nothing enforces its pod's side", end.GetNode()))}
		}
		if answers[d] == nil {
			answer, err := d.Explain(ctx, req)
			if err != nil {
				answer = &adminv1.ExplainResponse{Egress: resp.Egress, Ingress: resp.Ingress, Notes: []string{
					fmt.Sprintf("node %s answered in place of %v", first.node, err),
				}}
			}
			answers[d] = answer
		}
		return answers[d]
	}
	sender, receiver := answerFor(resp.From), answerFor(resp.To)
	resp.Egress, resp.Ingress = sender.Egress, receiver.Ingress
	notes := slices.Concat(sender.Notes, receiver.Notes)
	slices.Sort(notes)
	resp.Notes = slices.Compact(notes)

	allows := func(d *adminv1.Decision) bool { return d.GetVerdict() == adminv1.VerdictAllow }
	resp.Verdict = wire.Verdict(allows(resp.Egress.Enforced) && allows(resp.Ingress.Enforced))
	resp.AuditVerdict = wire.Verdict(allows(cmp.Or(resp.Egress.Audit, resp.Egress.Enforced)) && allows(cmp.Or(resp.Ingress.Audit, resp.Ingress.Enforced)))
	if resp.AuditVerdict == resp.Verdict {
		resp.AuditVerdict = ""
	}
	return resp, nil
}

func (p *printer) explanation(resp *adminv1.ExplainResponse) {
	end := func(party *adminv1.Party) string {
		if party.GetKind() == adminv1.KindExternal || party.GetAddress() == "" {
			return partyName(party)
		}
		return fmt.Sprintf("%s (%s)", partyName(party), party.Address)
	}
	port := "protocol " + resp.Protocol
	if resp.To.GetPort() != 0 {
		port = fmt.Sprintf("%d/%s", resp.To.Port, resp.Protocol)
	}
	p.linef("%s %s -> %s %s", resp.Verdict, end(resp.From), end(resp.To), port)
	p.side(adminv1.DirectionEgress, "from "+partyName(resp.From), resp.Egress)
	p.side(adminv1.DirectionIngress, "to "+partyName(resp.To), resp.Ingress)
	if resp.AuditVerdict != "" {
		p.linef("  audit: the verdict becomes %s once the policies in audit mode are enforced", resp.AuditVerdict)
	}
	for _, note := range resp.Notes {
		p.linef("  note: %s", note)
	}
}

func (p *printer) side(direction, whose string, side *adminv1.Side) {
	p.decision("  ", direction+" "+whose, direction, side.GetEnforced())
	if side.GetAudit() != nil {
		p.decision("    ", "after audit", direction, side.Audit)
	}
	switch k := side.GetKernel(); {
	case k == nil:
	case k.Agrees:
		p.linef("    the kernel of node %s agrees", k.Node)
	default:
		p.linef("    MISMATCH: the kernel of node %s says %s; run verify", k.Node, k.Verdict)
	}
}

func (p *printer) decision(indent, title, direction string, d *adminv1.Decision) {
	p.linef("%s%s: %s, %s", indent, title, d.GetVerdict(), because(direction, d))
	for _, passed := range d.GetPassed() {
		p.linef("%s  passed on by %s", indent, ruleName(direction, passed))
	}
	for _, near := range d.GetNearest() {
		var details []string
		for _, miss := range near.Misses {
			details = append(details, fmt.Sprintf("%s: %s", miss.Kind, miss.Detail))
		}
		p.linef("%s  %s misses on %s", indent, ruleName(direction, near.Rule), strings.Join(details, "; and on "))
	}
}
