package cli

import (
	"github.com/spf13/cobra"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

func (a *app) verifyCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "verify",
		Short: "Compare the kernel with what should be in it",
		Long:  "Compare the kernel's maps and hooks with what should be there. Exits 1 if they differ.",
		Example: `  latchctl verify
  latchctl verify -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx := cmd.Context()
			all, err := askAll(ctx, a, func(d *daemon) (*adminv1.VerifyResponse, error) { return d.Verify(ctx, &adminv1.VerifyRequest{}) })
			same := true
			for _, resp := range all {
				same = same && len(resp.Differences) == 0
				switch {
				case a.format == formatJSON:
					a.out.message(resp)
				case len(resp.Differences) == 0:
					a.out.linef("%s: the kernel holds what it should", resp.Node)
				default:
					for _, difference := range resp.Differences {
						a.out.linef("%s: %s", resp.Node, difference)
					}
				}
			}
			return outcome(same, err)
		},
	}
}
