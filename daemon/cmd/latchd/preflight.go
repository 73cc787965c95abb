package main

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"os"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/klog/v2"

	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
	"github.com/latch-policy/latch/daemon/internal/node/survey"
)

// preflightCommand is the daemon's part of `latchctl preflight`. It takes the daemon's flags.
func preflightCommand(o *options, daemonFlags *pflag.FlagSet) *cobra.Command {
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:    "preflight",
		Short:  "Print what is wrong with the kernel, other programs and the pods, as JSON",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: o.logLevel}))
			klog.SetSlogLogger(log)
			config := survey.Config{Datapath: o.datapath, Node: o.loop.Node, Audit: o.loop.Audit}
			if o.loop.Node != "" || o.kubeconfig != "" || o.manifests != "" {
				if err := o.check(); err != nil {
					return err
				}
				config.Endpoint = endpoint.Config{NetnsDirs: o.netnsDirs, OutsidePolicy: o.outsidePolicy}
				config.Source, err = openSource(o, nil, log, func(next http.RoundTripper) http.RoundTripper { return readOnly{next} })
				if err != nil {
					return err
				}
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), timeout)
			defer cancel()
			return survey.Run(ctx, config, log).Print(cmd.OutOrStdout())
		},
	}
	cmd.Flags().AddFlagSet(daemonFlags)
	cmd.Flags().DurationVar(&timeout, "timeout", time.Minute, "how long to wait for the cluster's objects")
	return cmd
}

// readOnly keeps a source from recording Events.
type readOnly struct{ next http.RoundTripper }

func (r readOnly) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Method != http.MethodGet {
		return nil, errors.New("preflight writes nothing")
	}
	return r.next.RoundTrip(request)
}
