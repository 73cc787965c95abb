package cli

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
	"github.com/latch-policy/latch/daemon/internal/model"
)

func (a *app) lintCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "lint [PROPOSED-FILE...]",
		Short: "Find likely mistakes in policies",
		Long: `Find likely mistakes in policies. It exits 1 if there are any.

  dns-blocked      a workload cannot reach the resolver
  selects-nothing  a selector matches no pod or node
  undeclared-port  no destination pod has a port of that name
  one-sided        one end allows a connection and the other denies it
  shadowed         a rule has no effect, because other rules cover it
  split-peer       a rule has two peers where one combined peer was probably meant

Proposed files are applied to a copy of the cluster first.
Policies in audit mode count as enforced.`,
		Example: `  latchctl lint -f manifests/
  latchctl lint -n shop new-policy.yaml
  latchctl lint --dns 169.254.20.10 --skip selects-nothing -o json`,
	}
	n := a.analysisFlags(cmd)
	resolver := dnsFlag(cmd)
	skipped := cmd.Flags().StringSlice("skip", nil, "leave out these checks")
	var checks []string
	for _, check := range analyze.Checks {
		checks = append(checks, string(check))
	}
	completeWords(cmd, "skip", checks...)

	cmd.RunE = func(cmd *cobra.Command, proposed []string) error {
		for _, name := range *skipped {
			if !slices.Contains(checks, name) {
				return fmt.Errorf("--skip: unknown check %q: use %s", name, listed(checks))
			}
		}
		dns, err := analyze.ParseDNS(*resolver)
		if err != nil {
			return fmt.Errorf("--dns: %w", err)
		}
		_, state, err := n.states(cmd.Context(), proposed)
		if err != nil {
			return err
		}
		report, err := analyze.Lint(cmd.Context(), state, dns, n.opts)
		if err != nil {
			return err
		}
		report.Findings = slices.DeleteFunc(report.Findings, func(f analyze.Finding) bool { return slices.Contains(*skipped, string(f.Check)) })
		if a.format == formatJSON {
			a.out.document(report)
		} else {
			a.out.findings(report.Findings)
			a.errOut.notes(report.Notes)
		}
		return outcome(len(report.Findings) == 0, nil)
	}
	return cmd
}

func (p *printer) findings(findings []analyze.Finding) {
	for _, f := range findings {
		kind := pick(f.Namespace == "", "ClusterNetworkPolicy", "NetworkPolicy")
		p.linef("%s %s %s: %s: %s", kind, model.Key{Namespace: f.Namespace, Name: f.Policy}, f.Path, f.Check, f.Message)
	}
	if len(findings) == 0 {
		p.linef("no findings")
	}
}
