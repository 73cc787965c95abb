package cli

import (
	"github.com/spf13/cobra"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

type daemonVersion struct {
	Node    string `json:"node"`
	Version string `json:"version"`
}

func (a *app) versionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Show the version of this program and of the daemons",
		Long:  "Show the version of this program and of the daemons. A daemon that does not answer gets a warning.",
		Example: `  latchctl version
  latchctl version --client -o json`,
		Args: cobra.NoArgs,
	}
	clientOnly := cmd.Flags().Bool("client", false, "ask no daemon")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		var daemons []daemonVersion
		var err error
		if !*clientOnly {
			daemons, err = askAll(cmd.Context(), a, func(d *daemon) (daemonVersion, error) {
				s, err := d.Status(cmd.Context(), &adminv1.StatusRequest{})
				return daemonVersion{s.GetNode(), s.GetVersion()}, err
			})
		}
		if a.format == formatJSON {
			a.out.document(struct {
				Client  string          `json:"client"`
				Daemons []daemonVersion `json:"daemons"`
			}{a.version, append([]daemonVersion{}, daemons...)})
		} else {
			a.out.linef("Client: %s", a.version)
			for _, d := range daemons {
				a.out.linef("Node %s: %s", d.Node, d.Version)
			}
		}
		if err != nil {
			a.errOut.lines("warning: " + err.Error())
		}
		return nil
	}
	return cmd
}
