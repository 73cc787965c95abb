// Package cli holds latchctl's commands, one to a file, and how they print.
package cli

import (
	"context"
	"errors"
	"io"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/api"
)

// errNegative ends a command that has worked and printed a negative result, such
// as a denial. It exits 1, where a failure exits 2.
var errNegative = errors.New("the answer is negative")

// app is what all commands share.
type app struct {
	version string
	// plugin is set under the name kubectl-latch, which reaches daemons
	// through the API server and not through this machine's socket.
	plugin bool
	stdin  io.Reader
	out    *printer
	errOut *printer

	format format
	// namespace is the value of -n, for the commands that take only one.
	namespace     string
	allNamespaces bool
	runDir        string
	timeout       time.Duration
	kube          kubeFlags
	opened        []*daemon
}

// Run runs the command line argv and returns its exit code.
func Run(ctx context.Context, version string, argv []string, stdin io.Reader, stdout, stderr io.Writer) int {
	name, args := strings.TrimSuffix(filepath.Base(argv[0]), ".exe"), argv[1:]
	if name == "kubectl_complete-latch" {
		name, args = "kubectl-latch", append([]string{cobra.ShellCompRequestCmd}, args...)
	}
	a := &app{version: version, plugin: name == "kubectl-latch", stdin: stdin, out: &printer{w: stdout}, errOut: &printer{w: stderr}}
	defer a.close()

	root := a.root()
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	err := root.ExecuteContext(ctx)
	if failure := a.out.failure(); failure != nil {
		err = failure
	}
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errNegative):
		return 1
	default:
		a.errOut.lines("error: " + err.Error())
		return 2
	}
}

func (a *app) root() *cobra.Command {
	root := &cobra.Command{
		Use:   "latchctl",
		Short: "Inspect Latch and explain network policy",
		Long: `Inspect Latch and explain network policy.

Commands exit 0 on success, 1 on a negative result such as a denial, and 2 on an error.`,
		Version:       a.version,
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			if a.timeout <= 0 {
				return errors.New("--timeout must be above zero")
			}
			return a.settleNamespace(cmd)
		},
	}
	flags := root.PersistentFlags()
	a.addOutputFlag(root, flags)
	a.namespaceFlags(root)
	flags.StringVar(&a.runDir, "run-dir", api.DefaultRunDir, "the daemon's run directory")
	flags.DurationVar(&a.timeout, "timeout", time.Minute, "how long to wait for each answer")
	_ = root.MarkPersistentFlagDirname("run-dir")

	root.AddCommand(
		a.statusCommand(),
		a.waitCommand(),
		a.endpointsCommand(),
		a.explainCommand(),
		a.testCommand(),
		a.matrixCommand(),
		a.lintCommand(),
		a.diffCommand(),
		a.suggestCommand(),
		a.trafficCommand(),
		a.flowsCommand(),
		a.conntrackCommand(),
		a.mapsCommand(),
		a.verifyCommand(),
		a.bugreportCommand(),
		a.versionCommand(),
		a.preflightCommand(),
		a.relayCommand(),
	)
	if a.plugin {
		a.becomePlugin(root)
	}
	return root
}
