package cli

import (
	"bytes"
	"cmp"
	"os"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
)

func (a *app) matrixCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "matrix [PROPOSED-FILE...]",
		Short: "Show who can reach whom, on which ports",
		Long: `Show who can reach whom, on which ports, by workload.

The other ends are Services, the nodes, and the networks and domain names that
rules mention. Proposed files are applied to a copy of the cluster first. --html
writes one page with a graph and a grid, where a click shows the deciding rule.
For a running cluster, the page lays the TrafficReports over it.`,
		Example: `  latchctl matrix -n shop
  latchctl matrix -f manifests/ --html matrix.html
  latchctl matrix --after-audit new-policy.yaml -o json`,
	}
	n := a.analysisFlags(cmd)
	n.cronJobs = true
	n.afterAuditFlag(cmd)
	page := cmd.Flags().String("html", "", "write a self-contained page to this file, or - for standard output")
	_ = cmd.MarkFlagFilename("html", "html")

	cmd.RunE = func(cmd *cobra.Command, proposed []string) error {
		_, state, err := n.states(cmd.Context(), proposed)
		if err != nil {
			return err
		}
		if *page != "" {
			n.opts.Observed, err = n.input.observed(cmd.Context(), n.opts.Namespaces)
			if err != nil {
				return err
			}
			state = analyze.WithReportedPeers(state, n.opts.Observed)
		}
		matrix, err := analyze.NewMatrix(cmd.Context(), state, n.opts)
		switch {
		case err != nil:
			return err
		case *page != "":
			return a.writePage(matrix, *page)
		case a.format == formatJSON:
			return printLong(cmd.Context(), a.out, struct {
				Ends    []*analyze.End `json:"ends"`
				Reaches string         `json:"reaches"`
				Notes   []string       `json:"notes"`
			}{append([]*analyze.End{}, matrix.Ends...), longList, matrix.Notes}, matrix.Reaches())
		default:
			table, rows := matrix.Table(), [][]string{{"FROM", "TO", "PORTS"}}
			for _, r := range table.Rows {
				rows = append(rows, []string{r.From, r.To, cmp.Or(r.Ports, "none")})
			}
			a.out.table(rows)
			a.out.groups(table.Groups)
			a.errOut.notes(matrix.Notes)
		}
		return nil
	}
	return cmd
}

func (a *app) writePage(matrix *analyze.Matrix, path string) error {
	var page bytes.Buffer
	if err := matrix.WritePage(&page); err != nil {
		return err
	}
	if path == "-" {
		a.out.write(page.Bytes(), nil)
		return nil
	}
	return os.WriteFile(path, page.Bytes(), 0o666)
}
