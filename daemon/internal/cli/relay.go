package cli

import (
	"io"

	"github.com/spf13/cobra"
)

// relayCommand is the far end of kubectl latch, which runs it by pods/exec.
func (a *app) relayCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "relay",
		Short:  "Connect standard input and output to the admin socket",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			conn, err := a.dialSocket(cmd.Context())
			if err != nil {
				return err
			}
			defer conn.Close()
			ended := make(chan error, 2)
			forward := func(to io.Writer, from io.Reader) {
				_, err := io.Copy(to, from)
				ended <- err
			}
			go forward(conn, a.stdin)
			go forward(a.out.w, conn)
			select {
			case err := <-ended:
				return err
			case <-cmd.Context().Done():
				return nil
			}
		},
	}
}
