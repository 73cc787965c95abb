package cli

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
)

func (a *app) lintCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "lint [PROPOSED-FILE...]",
		Short: "Find likely mistakes in policies",
		Long: "Find likely mistakes in policies. It exits 1 for an error or a warning.\n\n" + checksHelp() + `
Proposed files are applied to a copy of the cluster first. Policies in audit mode
count as enforced. A policy's annotation ` + analyze.SkipAnnotation + ` lists the checks to
leave out for it.`,
		Example: `  latchctl lint -f manifests/
  latchctl lint -f manifests/ --fail-on error -o sarif
  latchctl lint -n shop new-policy.yaml
  latchctl lint --dns 169.254.20.10 --skip selects-nothing -o json`,
	}
	n := a.analysisFlags(cmd)
	a.outputFlag(cmd, formatSARIF)
	least := failOnFlag(cmd, "the least severity for which to exit 1: warning, error or info", string(analyze.Warning), string(analyze.Error), string(analyze.Info))
	resolver := dnsFlag(cmd)
	skipped := cmd.Flags().StringSlice("skip", nil, "leave out these checks")
	var checks []string
	for _, check := range analyze.Checks {
		checks = append(checks, string(check.Check))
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
		n.opts.Running = n.input.fromAPIServer()
		n.opts.Observed, err = n.input.observed(cmd.Context(), n.opts.Namespaces)
		if err != nil {
			return err
		}
		report, err := analyze.Lint(cmd.Context(), state, dns, n.opts)
		if err != nil {
			return err
		}
		report.Findings = slices.DeleteFunc(report.Findings, func(f analyze.Finding) bool { return slices.Contains(*skipped, string(f.Check)) })
		switch a.format {
		case formatJSON:
			a.out.document(report)
		case formatSARIF:
			a.out.document(sarifOf(report.Findings, a.version))
			a.errOut.notes(report.Notes)
		default:
			a.out.findings(report.Findings)
			a.errOut.notes(report.Notes)
		}
		fails := func(f analyze.Finding) bool {
			return analyze.Severities[f.Severity] >= analyze.Severities[analyze.Severity(*least)]
		}
		return outcome(!slices.ContainsFunc(report.Findings, fails), nil)
	}
	return cmd
}

func checksHelp() (text string) {
	for _, c := range analyze.Checks {
		text += fmt.Sprintf("  %-16s %-8s %s\n", c.Check, c.Severity, c.Summary)
	}
	return text
}

func (p *printer) findings(findings []analyze.Finding) {
	for _, f := range findings {
		place := pick(f.File == "", "", fmt.Sprintf("%s:%d: ", f.File, f.Line))
		p.linef("%s%s: %s: %s: %s", place, f.Severity, f.Where(), f.Check, f.Message)
	}
	if len(findings) == 0 {
		p.linef("no findings")
	}
}
