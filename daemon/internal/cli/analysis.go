package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// analysis is what matrix, lint and diff share: a cluster, and files to apply to it.
type analysis struct {
	input    *modelSource
	opts     analyze.Options
	proposal analyze.Proposal
}

func (a *app) analysisFlags(cmd *cobra.Command) *analysis {
	n := &analysis{input: a.modelFlags(cmd)}
	cmd.Flags().StringSliceVarP(&n.opts.Namespaces, "namespace", "n", nil, "show only results that involve these namespaces")
	complete(cmd, "namespace", n.input.namespaceNames)
	cmd.ValidArgsFunction = cobra.FixedCompletions([]string{"yaml", "yml", "json"}, cobra.ShellCompDirectiveFilterFileExt)

	var shown time.Time
	n.opts.Progress = func(done, total int) {
		if done == total {
			a.errOut.progressf("")
		} else if time.Since(shown) > 100*time.Millisecond {
			shown = time.Now()
			a.errOut.progressf("evaluated %d of %d senders", done, total)
		}
	}
	return n
}

func (n *analysis) afterAuditFlag(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&n.opts.AfterAudit, "after-audit", false, "count the policies in audit mode as enforced")
}

// states returns the cluster as it is, and as it would be with the proposed files.
func (n *analysis) states(ctx context.Context, proposed []string) (before, after *model.State, err error) {
	if slices.Contains(proposed, "-") && slices.Contains(n.input.files, "-") {
		return nil, nil, errors.New("standard input can hold the cluster or the proposal, not both")
	}
	if len(proposed) > 0 {
		n.proposal.Objects, err = n.input.read(proposed)
		if err != nil {
			return nil, nil, err
		}
	}
	before, err = n.input.load(ctx)
	if err != nil {
		return nil, nil, err
	}
	n.proposal.Namespaces = n.opts.Namespaces
	after, err = n.proposal.After(before)
	if err != nil {
		return nil, nil, err
	}
	return before, after, checkNamespaces(n.opts.Namespaces, before, after)
}

// checkNamespaces keeps a misspelled name from passing as a clean result.
func checkNamespaces(names []string, states ...*model.State) error {
	known := map[string]bool{}
	for _, s := range states {
		for ns := range s.Namespaces() {
			known[ns.Name] = true
		}
		for pod := range s.Pods() {
			known[pod.Namespace] = true
		}
		for p := range s.Policies() {
			known[p.Namespace] = true
		}
	}
	for _, name := range names {
		if !known[name] || name == "" {
			return fmt.Errorf("namespace %q not found", name)
		}
	}
	return nil
}

func dnsFlag(cmd *cobra.Command) *string {
	text := cmd.Flags().String("dns", analyze.DefaultDNS, "the pods' resolver, as NAMESPACE/KEY=VALUE, an IP address, or none")
	completeWords(cmd, "dns", "none")
	return text
}

func (p *printer) notes(notes []string) {
	for _, note := range notes {
		p.linef("note: %s", note)
	}
}

func portsCell(ports, partial analyze.Ports) string {
	switch {
	case len(partial) == 0:
		return ports.String()
	case slices.Equal(ports, partial):
		return fmt.Sprintf("%s (partly)", ports)
	default:
		return fmt.Sprintf("%s (partly: %s)", ports, partial)
	}
}

// fold shortens rows that begin with a sender and a receiver. Rows that differ
// only in naming every workload of a namespace become one with NAMESPACE/*.
func fold(ends []*analyze.End, rows [][]string) [][]string {
	const fewest = 3
	byName, size := map[string]*analyze.End{}, map[string]int{}
	for _, end := range ends {
		byName[end.Name] = end
		size[end.Namespace]++
	}
	for _, column := range []int{1, 0} {
		folded := func(row []string) (key string, complete int) {
			end, other := byName[row[column]], byName[row[1-column]]
			if end == nil || end.Namespace == "" || size[end.Namespace] < fewest {
				return "", -1
			}
			complete = size[end.Namespace]
			if other != nil && other.Namespace == end.Namespace && other.Workload == "" {
				complete-- // a standalone pod has no row for itself
			}
			return strings.Join(append([]string{end.Namespace, row[1-column]}, row[2:]...), "\x00"), complete
		}
		count := map[string]int{}
		for _, row := range rows {
			key, _ := folded(row)
			count[key]++
		}
		var kept [][]string
		done := map[string]bool{}
		for _, row := range rows {
			if key, complete := folded(row); count[key] != complete {
				kept = append(kept, row)
			} else if !done[key] {
				done[key], row[column] = true, byName[row[column]].Namespace+"/*"
				kept = append(kept, row)
			}
		}
		rows = kept
	}
	for _, row := range rows {
		for column, name := range row[:2] {
			if end := byName[name]; end != nil && len(end.Except) > 0 {
				row[column] = "rest of " + name
			}
		}
	}
	return rows
}
