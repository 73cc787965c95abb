package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/explain"
)

func (a *app) explainCommand() *cobra.Command {
	req := &adminv1.ExplainRequest{}
	cmd := &cobra.Command{
		Use:   "explain --from END --to END --port PORT",
		Short: "Say whether a connection is allowed, and why",
		Long: `Say whether a new connection is allowed, and why.

The first word is allow (exit 0) or deny (exit 1). Each side names the rule that
decides it, or the policies that isolate the pod and the closest rules.
A daemon also looks the connection up in the kernel, and says if the two differ.
A denial ends with the smallest policy that would allow it. If the answer depends
on objects that you may not read, the first word is unknown (exit 2).

An end is NAMESPACE/POD, NAMESPACE/WORKLOAD, service:NAMESPACE/NAME, node:NAME or
an IP address. The destination may also be a DNS name. A Service is followed to
each backend, also from its cluster IP or NodePort. If only some connections
would pass, the first word is deny, and the line says what that depends on.`,
		Example: `  latchctl explain --from shop/web --to shop/db --port 5432
  latchctl explain -f manifests/ --from shop/web --to service:kube-system/kube-dns --port 53/udp
  latchctl explain --from shop/web --to api.example.com --port 443`,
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
	complete(cmd, "to", input.destinations)
	completeWords(cmd, "port", "53/udp", "80/tcp", "443/tcp", "icmp")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		for _, end := range []*string{&req.From, &req.To} {
			qualified, err := input.qualify(*end)
			if err != nil {
				return err
			}
			*end = qualified
		}
		input.wanted = explain.Namespaces(req)
		resp, err := a.explain(cmd.Context(), input, req)
		if err != nil {
			return err
		}
		if a.format == formatJSON {
			a.out.message(resp)
		} else {
			a.out.explanation(resp)
		}
		if resp.Verdict == adminv1.VerdictUnknown {
			return errors.New("the answer depends on what you may not read; `kubectl latch traffic` shows what has happened to such connections")
		}
		return outcome(resp.Verdict == adminv1.VerdictAllow, nil)
	}
	return cmd
}

func (a *app) explain(ctx context.Context, input *modelSource, req *adminv1.ExplainRequest) (*adminv1.ExplainResponse, error) {
	if !input.live() {
		return explainFromModel(ctx, input, req)
	}
	if a.plugin {
		if _, err := a.daemons(ctx); errors.Is(err, errNoExec) {
			return explainFromModel(ctx, input, req)
		}
		services, err := input.servicesFor(ctx, req)
		if err != nil {
			return nil, err
		}
		req.Services = services
	}
	resp, err := a.explainLive(ctx, req)
	// A Service with thousands of backends does not fit in a request, and a daemon knows a CronJob only by its pods.
	tooLarge := status.Code(err) == codes.ResourceExhausted && req.Services != nil
	idleCronJob := status.Code(err) == codes.NotFound && a.plugin && strings.Contains(strings.ToLower(req.From+" "+req.To), "/cronjob/")
	if tooLarge || idleCronJob {
		a.errOut.linef("warning: answering without a daemon: %v", err)
		return explainFromModel(ctx, input, req)
	}
	return resp, err
}

func explainFromModel(ctx context.Context, input *modelSource, req *adminv1.ExplainRequest) (*adminv1.ExplainResponse, error) {
	state, err := input.load(ctx)
	if err != nil {
		return nil, err
	}
	query, err := explain.Parse(state, req)
	if errors.Is(err, explain.ErrNotFound) && input.fromAPIServer() {
		if err := input.app.addCronJobs(ctx, state); err != nil {
			return nil, err
		}
		query, err = explain.Parse(state, req)
	}
	if err != nil {
		return nil, err
	}
	return query.Answer(), nil
}

// mostDaemons bounds the nodes that confirm one answer, since each costs an exec.
const mostDaemons = 8

// explainLive takes each side from the daemon that enforces it, if there is a choice.
func (a *app) explainLive(ctx context.Context, req *adminv1.ExplainRequest) (*adminv1.ExplainResponse, error) {
	daemons, err := a.daemons(ctx)
	if err != nil {
		return nil, err
	}
	resp, first, err := askAny(daemons, func(d *daemon) (*adminv1.ExplainResponse, error) { return askExplain(ctx, d, req) })
	if err != nil || !a.plugin {
		return resp, err
	}
	var notes []string
	answers := map[string]*adminv1.ExplainResponse{first.node: resp}
	answerFor := func(end *adminv1.Party) *adminv1.ExplainResponse {
		if _, asked := answers[end.Node]; asked || end.Kind != adminv1.KindPod || len(answers) >= mostDaemons {
			return answers[end.Node]
		}
		d := onNode(daemons, end.Node)
		if d == nil {
			answers[end.Node] = nil
			notes = append(notes, fmt.Sprintf("no daemon on node %s was asked; if none runs there, nothing enforces its pod's side", end.Node))
			return nil
		}
		answer, err := askExplain(ctx, d, req)
		if err != nil {
			notes = append(notes, fmt.Sprintf("node %s answered in place of %v", first.node, err))
		}
		answers[end.Node] = answer
		notes = append(notes, answer.GetNotes()...)
		return answer
	}
	// Only the sender's daemon knows which addresses it has had for a name.
	resp = cmp.Or(answerFor(resp.From), resp)
	for _, p := range resp.Paths {
		p.Egress = cmp.Or(samePath(answerFor(p.From), p).GetEgress(), p.Egress)
		p.Ingress = cmp.Or(samePath(answerFor(p.To), p).GetIngress(), p.Ingress)
	}
	notes = append(notes, resp.Notes...)
	if slices.ContainsFunc(resp.Paths, func(p *adminv1.Path) bool { return p.To.Node == first.node }) {
		notes = append(notes, answers[first.node].Notes...)
	}
	resp.Notes = slices.Compact(slices.Sorted(slices.Values(notes)))
	explain.Conclude(resp)
	return resp, nil
}

// askExplain refuses an answer that has neither paths nor an obstacle, which explain.Conclude would turn into allow.
func askExplain(ctx context.Context, d *daemon, req *adminv1.ExplainRequest) (*adminv1.ExplainResponse, error) {
	resp, err := d.Explain(ctx, req)
	if err == nil && len(resp.Paths) == 0 && resp.Obstacle == "" {
		return nil, d.failure(errors.New("latchd is too old for this command: upgrade it, or use its own latchctl"))
	}
	return resp, err
}

// samePath returns another daemon's version of p, or nil.
func samePath(other *adminv1.ExplainResponse, p *adminv1.Path) *adminv1.Path {
	for _, o := range other.GetPaths() {
		if proto.Equal(o.From, p.From) && proto.Equal(o.To, p.To) && proto.Equal(o.Egress.GetPeer(), p.Egress.GetPeer()) && proto.Equal(o.Ingress.GetPeer(), p.Ingress.GetPeer()) {
			return o
		}
	}
	return nil
}
