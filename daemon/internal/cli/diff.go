package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

func (a *app) diffCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "diff [PROPOSED-FILE...]",
		Short: "Show what a change opens and closes, and which connections it cuts",
		Long: `Show what a change opens and closes. It exits 1 if anything changes.

The proposed objects are added to the cluster, or replace those of the same name.
If there are daemons to ask, it also lists the open connections that would be cut.
With --after-audit, the end of audit mode is part of the change.`,
		Example: `  latchctl diff new-policy.yaml
  latchctl diff --delete shop/allow-all
  latchctl diff -n shop --after-audit
  latchctl diff -f old/ --prune new/ -o json`,
	}
	n := a.analysisFlags(cmd)
	n.afterAuditFlag(cmd)
	flags := cmd.Flags()
	deleted := flags.StringSlice("delete", nil, "remove this NAMESPACE/NAME of a NetworkPolicy, or NAME of a ClusterNetworkPolicy")
	flags.BoolVar(&n.proposal.Prune, "prune", false, "remove the policies that the proposed files lack; with -n, only in those namespaces")
	offline := flags.Bool("no-connections", false, "do not ask the daemons for open connections")
	complete(cmd, "delete", n.input.policyKeys)

	cmd.RunE = func(cmd *cobra.Command, proposed []string) error {
		if len(proposed)+len(*deleted) == 0 && !n.opts.AfterAudit {
			return errors.New("name a change: proposed files, --delete or --after-audit (-f names the cluster as it is)")
		}
		for _, name := range *deleted {
			key := model.Key{Name: name}
			if namespace, rest, ok := strings.Cut(name, "/"); ok {
				key = model.Key{Namespace: namespace, Name: rest}
			}
			n.proposal.Delete = append(n.proposal.Delete, key)
		}
		return a.diff(cmd.Context(), n, proposed, n.input.live() && !*offline)
	}
	return cmd
}

func (a *app) diff(ctx context.Context, n *analysis, proposed []string, live bool) error {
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
		if err != nil {
			unanswered = fmt.Errorf("list open connections (--no-connections skips this): %w", err)
		}
	} else {
		d.Notes = append(d.Notes, "no daemon was asked, so open connections were not checked")
	}
	cuts, err := analyze.Cuts(before, after, connections, n.opts)
	if err != nil {
		return err
	}
	if a.format == formatJSON {
		err = a.out.differenceDocument(d, cuts)
	} else {
		a.out.difference(d, cuts, live && unanswered == nil)
		a.errOut.notes(d.Notes)
	}
	return outcome(len(d.Changes)+len(cuts) == 0, errors.Join(err, unanswered))
}

func (p *printer) difference(d *analyze.Difference, cuts []analyze.Cut, checked bool) {
	var rows [][]string
	for _, c := range d.Changes {
		rows = append(rows, []string{c.From, c.To, string(c.Effect), portsCell(c.Ports, c.Partial)})
	}
	if len(rows) == 0 {
		p.linef("nothing opens or closes")
	} else {
		p.table(append([][]string{{"FROM", "TO", "CHANGE", "PORTS"}}, fold(d.Ends, rows)...))
	}
	if len(cuts) > 0 || checked {
		p.linef("")
		p.linef("open connections that would be cut: %d", len(cuts))
	}
	for _, cut := range cuts {
		c := cut.Connection
		p.linef("  %s %s -> %s: %s%s", c.Protocol, socketName(c.Source), socketName(c.Destination), cut.Because,
			pick(cut.Maybe, " (depending on the domain name that led to it)", ""))
	}
}

func (p *printer) differenceDocument(d *analyze.Difference, cuts []analyze.Cut) error {
	type cut struct {
		Connection json.RawMessage `json:"connection"`
		Because    string          `json:"because"`
		Maybe      bool            `json:"maybe"`
	}
	document := struct {
		*analyze.Difference
		Cuts []cut `json:"cuts"`
	}{d, []cut{}}
	for _, c := range cuts {
		connection, err := wire.Line(c.Connection)
		if err != nil {
			return err
		}
		document.Cuts = append(document.Cuts, cut{connection, c.Because, c.Maybe})
	}
	p.document(document)
	return nil
}
