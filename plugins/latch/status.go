package main

import (
	"context"
	"log/slog"
	"os"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"

	cniv1 "github.com/latch-policy/latch/api/cni/v1"
	"github.com/latch-policy/latch/internal/settings"
)

// statusGrace is how long STATUS keeps succeeding after it last found the daemon
// ready. containerd turns a failure into a NotReady node, which an upgrade or a
// short crash must not cause. ADD holds new pods back either way.
const statusGrace = 5 * time.Minute

// ready answers STATUS. It never gives the code for running pods with limited
// connectivity, since the kernel keeps enforcing without the daemon.
func ready(args *skel.CmdArgs) error {
	conf, err := parseConfig(args.StdinData)
	if err != nil {
		return err
	}
	err = conf.callOnce(func(ctx context.Context, c cniv1.CNIServiceClient) error {
		_, err := c.Status(ctx, &cniv1.StatusRequest{})
		return err
	})
	marker := settings.LastReadyFile(conf.runDir)
	if err == nil {
		if err := os.WriteFile(marker, nil, 0o600); err != nil {
			slog.Warn("STATUS will fail as soon as latchd stops", "cause", err)
		}
		return nil
	}
	if info, statErr := os.Stat(marker); statErr == nil && time.Since(info.ModTime()).Abs() < statusGrace {
		return nil
	}
	if err := conf.unlessDisabled(err); err != nil {
		return types.NewError(codeNotAvailable, err.Error(), "")
	}
	return nil
}
