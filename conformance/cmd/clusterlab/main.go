// Clusterlab keeps a two-node cluster up, to look around in or to run suites against.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
)

func main() {
	clusterlab.RunRole()
	root := &cobra.Command{
		Use:          "clusterlab",
		Short:        "Run a two-node cluster in namespaces; all commands but up and image need " + clusterlab.EnvLab,
		SilenceUsage: true,
	}
	root.AddCommand(upCommand(),
		labCommand("install [HELM-FLAG...]", "Install or upgrade to the checkout's Latch", 0,
			func(lab *clusterlab.Lab, args []string) error { return lab.Install(args...) }),
		labCommand("run COMMAND...", "Run a command, such as kubectl, on the control plane's network", 1,
			func(lab *clusterlab.Lab, args []string) error {
				return lab.Run(attached(exec.Command(args[0], args[1:]...)))
			}),
		labCommand("on NODE COMMAND...", "Run a command on node-1 or node-2", 2,
			func(lab *clusterlab.Lab, args []string) error {
				node, err := lab.Node(args[0])
				if err != nil {
					return err
				}
				return attached(node.Command(args[1:]...)).Run()
			}),
		&cobra.Command{
			Use:   "image FILE",
			Short: "Write the stand-in image, for use on another cluster",
			Args:  cobra.ExactArgs(1),
			RunE:  func(_ *cobra.Command, args []string) error { return clusterlab.WriteStandinImage(args[0]) },
		})
	if root.Execute() != nil {
		os.Exit(1)
	}
}

func upCommand() *cobra.Command {
	var bare bool
	cmd := &cobra.Command{
		Use:   "up [-- COMMAND...]",
		Short: "Bring a lab up behind " + clusterlab.EnvPrimary + ", and keep it until interrupted or until the command ends",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			lab, err := clusterlab.Start()
			if err != nil {
				return err
			}
			defer func() { err = errors.Join(err, lab.Close()) }()
			if !bare {
				if err := lab.Install(); err != nil {
					return errors.Join(err, lab.SaveLogs())
				}
			}
			if len(args) > 0 {
				command := attached(exec.Command(args[0], args[1:]...))
				command.Env = append(os.Environ(), clusterlab.EnvLab+"="+lab.Dir())
				return command.Run()
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
			defer stop()
			fmt.Printf("export %s=%s\n", clusterlab.EnvLab, lab.Dir())
			<-ctx.Done()
			return nil
		},
	}
	cmd.Flags().BoolVar(&bare, "without-latch", false, "do not install Latch")
	return cmd
}

func labCommand(use, short string, minArgs int, run func(*clusterlab.Lab, []string) error) *cobra.Command {
	return &cobra.Command{
		Use:                use,
		Short:              short,
		Args:               cobra.MinimumNArgs(minArgs),
		DisableFlagParsing: true,
		RunE: func(_ *cobra.Command, args []string) error {
			dir := os.Getenv(clusterlab.EnvLab)
			if dir == "" {
				return fmt.Errorf("set %s as `clusterlab up` printed it", clusterlab.EnvLab)
			}
			lab, err := clusterlab.Open(dir)
			if err != nil {
				return err
			}
			defer lab.Close()
			return run(lab, args)
		},
	}
}

func attached(cmd *exec.Cmd) *exec.Cmd {
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd
}
