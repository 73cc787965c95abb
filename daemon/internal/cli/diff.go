package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

func (a *app) diffCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "diff [PROPOSED-FILE...]",
		Short: "Show what a change opens and closes, and which connections it cuts",
		Long: `Show what a change opens and closes. It exits 1 if anything changes.

The proposed objects are added to the cluster, or replace those of the same name.
If there are daemons to ask, it also lists the open connections that would be cut.
With --after-audit, the end of audit mode is part of the change. A name in
parentheses stands for pods that a selector could match.`,
		Example: `  latchctl diff new-policy.yaml
  latchctl diff --delete shop/allow-all
  latchctl diff -n shop --after-audit
  latchctl diff -f old/ --prune new/ --fail-on opens -o markdown`,
	}
	n := a.analysisFlags(cmd)
	n.afterAuditFlag(cmd)
	a.outputFlag(cmd, formatMarkdown)
	failOn := failOnFlag(cmd, "what to exit 1 for: any change, or only what opens", "change", string(analyze.Opens))
	flags := cmd.Flags()
	deleted := flags.StringSlice("delete", nil, "remove this policy: NAMESPACE/NAME, or NAME of a cluster policy or else of one in the namespace, with KIND: before it if two kinds share the name")
	flags.BoolVar(&n.proposal.Prune, "prune", false, "remove the policies that the proposed files lack; with -n, only in those namespaces")
	offline := flags.Bool("no-connections", false, "do not ask the daemons for open connections")
	complete(cmd, "delete", n.input.policyKeys)

	cmd.RunE = func(cmd *cobra.Command, proposed []string) error {
		if len(proposed)+len(*deleted) == 0 && !n.opts.AfterAudit {
			return errors.New("name a change: proposed files, --delete or --after-audit (-f names the cluster as it is)")
		}
		for _, name := range *deleted {
			n.proposal.Delete = append(n.proposal.Delete, parsePolicy(name))
		}
		return a.diff(cmd.Context(), n, proposed, n.input.live() && !*offline, analyze.Effect(*failOn) == analyze.Opens)
	}
	return cmd
}

func (a *app) diff(ctx context.Context, n *analysis, proposed []string, live, onlyOpens bool) error {
	before, after, err := n.states(ctx, proposed)
	if err != nil {
		return err
	}
	d, err := analyze.Diff(ctx, before, after, n.opts)
	if err != nil {
		return err
	}
	var connections []*adminv1.Connection
	var unanswered error
	if live {
		connections, err = a.connections(ctx, nil)
		if errors.Is(err, errNoExec) {
			live, d.Notes = false, append(d.Notes, "open connections were not checked, since you may not reach the daemons")
		} else if err != nil {
			unanswered = fmt.Errorf("list open connections (--no-connections skips this): %w", err)
		}
	} else {
		d.Notes = append(d.Notes, "no daemon was asked, so open connections were not checked")
	}
	cuts, err := analyze.Cuts(before, after, connections, n.opts)
	if err != nil {
		return err
	}
	switch checked := live && unanswered == nil; a.format {
	case formatJSON:
		err = a.out.differenceDocument(ctx, d, cuts)
	case formatMarkdown:
		a.out.differenceMarkdown(d, cuts, checked)
	default:
		a.out.difference(d.Table(), cuts, checked)
		a.errOut.notes(d.Notes)
	}
	return outcome(!d.Opens() && (onlyOpens || d.Empty() && len(cuts) == 0), errors.Join(err, unanswered))
}

// changeCells returns a row's sender, receiver, effect and ports.
func changeCells(r analyze.Row) []string {
	return []string{r.From, r.To, cmp.Or(string(r.Effect), "none"), cmp.Or(r.Ports, "-")}
}

func (p *printer) difference(table analyze.Table, cuts []analyze.Cut, checked bool) {
	rows := [][]string{{"FROM", "TO", "CHANGE", "PORTS"}}
	for _, r := range table.Rows {
		rows = append(rows, changeCells(r))
	}
	if len(table.Rows) == 0 {
		p.linef("nothing opens or closes")
	} else {
		p.table(rows)
		p.groups(table.Groups)
	}
	if len(cuts) > 0 || checked {
		p.linef("")
		p.linef("open connections that would be cut: %d", len(cuts))
	}
	for _, cut := range cuts {
		p.linef("  %s", cutText(cut))
	}
}

func cutText(cut analyze.Cut) string {
	c := cut.Connection
	return fmt.Sprintf("%s %s -> %s: %s%s", c.Protocol, socketName(c.Source), socketName(c.Destination), cut.Because,
		pick(cut.Maybe, " (depending on the domain name that led to it)", ""))
}

func (p *printer) differenceDocument(ctx context.Context, d *analyze.Difference, cuts []analyze.Cut) error {
	type cut struct {
		Connection json.RawMessage `json:"connection"`
		Because    string          `json:"because"`
		Maybe      bool            `json:"maybe"`
	}
	document := struct {
		Ends    []*analyze.End `json:"ends"`
		Changes string         `json:"changes"`
		Notes   []string       `json:"notes"`
		Cuts    []cut          `json:"cuts"`
	}{d.Ends, longList, d.Notes, []cut{}}
	for _, c := range cuts {
		connection, err := wire.Line(c.Connection)
		if err != nil {
			return err
		}
		document.Cuts = append(document.Cuts, cut{connection, c.Because, c.Maybe})
	}
	return printLong(ctx, p, document, d.Changes())
}
