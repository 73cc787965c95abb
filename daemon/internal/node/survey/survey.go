// Package survey is latchd's part of `latchctl preflight`. It looks at the kernel,
// other programs and the running pods with the daemon's own code, and changes nothing.
package survey

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/internal/preflight"
)

// Config is what the daemon would run with.
type Config struct {
	Datapath datapath.Config
	Endpoint endpoint.Config
	Node     string
	Audit    bool
	// Source is nil if the pods are not to be checked.
	Source model.Source
}

// Run makes every check. It waits for the source as long as ctx allows.
func Run(ctx context.Context, config Config, log *slog.Logger) *preflight.Report {
	r := preflight.NewReport()
	dp := tryKernel(r, config.Datapath, log)
	if dp != nil {
		defer dp.Close()
	}
	r.Fail(preflight.Agents, findAgents(r))
	r.Fail(preflight.Programs, findPrograms(r))
	switch {
	case dp == nil:
		r.Seen[preflight.Pods] = preflight.NotChecked + ", since the programs did not load"
	case config.Source == nil:
		r.Add(preflight.Pods, preflight.Warning, "the pods were not checked", "Give --node-name, and --kubeconfig or --manifests.")
	default:
		node := &endpoint.Node{Config: config.Endpoint, Datapath: dp, Health: health.New(log), Log: log}
		r.Fail(preflight.Pods, checkPods(ctx, r, node, config))
	}
	return r
}

// tryKernel returns nil if the programs cannot be loaded and attached.
func tryKernel(r *preflight.Report, config datapath.Config, log *slog.Logger) *datapath.Datapath {
	var system unix.Utsname
	_ = unix.Uname(&system) // it fails only on a bad pointer
	linux := "Linux " + unix.ByteSliceToString(system.Release[:])
	trial, err := datapath.Try(config, log)
	if errors.Is(err, datapath.ErrNoTrial) {
		r.Fail(preflight.Kernel, err)
		return nil
	}
	if err != nil {
		r.Add(preflight.Kernel, preflight.Blocker, fmt.Sprintf("%s: %v", linux, err),
			"Use Linux 5.10 or later, with the modules in docs/dev/kernels.md, and check latchd's capabilities and table sizes.")
		return nil
	}
	tc, verdict := trial.Hooks()
	r.Seen[preflight.Kernel] = fmt.Sprintf("%s: %s on veths, %s after NAT", linux, tc, verdict)
	if trial.DNSErr != nil {
		r.Add(preflight.Kernel, preflight.Warning, fmt.Sprintf("domain-name rules would allow nothing: %v", trial.DNSErr),
			"Load the module tun. If the runtime bars the device, set security.privileged in the chart.")
	}
	return trial.Datapath
}
