package lab

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/internal/must"
)

// Start runs latchd and returns once it is ready. Its flags are the lab's own,
// then $LATCH_DAEMON_FLAGS, the node's and these; the last of a name wins.
func (n *Node) Start(flags ...string) {
	t := n.lab.t
	t.Helper()
	Build(t, Latchctl)
	n.Launch(flags...)
	daemon, ready := n.Daemon, false
	defer func() {
		if !ready && !daemon.Exited() {
			_ = daemon.End(syscall.SIGQUIT) // its log then shows where it was stuck
		}
	}()
	must.Eventually(t, func() error {
		if n.Daemon.Exited() {
			t.Fatalf("latchd on %s ended as it started: %v", n.Name, n.Daemon.err)
		}
		// Dialling is far cheaper than starting latchctl.
		conn, err := net.Dial("unix", api.AdminSocket(n.RunDir))
		if err != nil {
			return fmt.Errorf("latchd on %s is not listening: %w", n.Name, err)
		}
		conn.Close()
		if out := n.Ctl("status"); out.Code != 0 {
			return fmt.Errorf("latchd on %s is not ready: %s", n.Name, out)
		}
		ready = true
		return nil
	})
}

// Launch is Start without the wait.
func (n *Node) Launch(flags ...string) {
	n.lab.t.Helper()
	own := []string{"--node-name", n.Name, "--run-dir", n.RunDir, "--bpf-dir", n.BPFDir, "--netns-dirs", n.NetNSDir}
	source := []string{"--manifests", n.ManifestDir}
	if n.Kubeconfig != "" {
		source = []string{"--kubeconfig", n.Kubeconfig}
	}
	args := slices.Concat(own, source, strings.Fields(os.Getenv("LATCH_DAEMON_FLAGS")), n.flags, flags)
	n.Daemon = n.lab.Spawn(n, exec.Command(n.latchd(), args...))
}

func (n *Node) latchd() string {
	if program := cmp.Or(n.Latchd, os.Getenv("LATCH_LATCHD")); program != "" {
		return program
	}
	return Build(n.lab.t, Latchd)
}

// Running reports whether latchd was started and has not been stopped or killed.
// One that crashed counts as running, so that the next call to it fails.
func (n *Node) Running() bool { return n.Daemon != nil && !n.Daemon.ended.Load() }

// Stop ends latchd with SIGTERM, and fails unless it exits cleanly.
func (n *Node) Stop() {
	n.lab.t.Helper()
	if err := n.Daemon.End(syscall.SIGTERM); err != nil {
		n.lab.t.Fatalf("stop latchd on %s: %v", n.Name, err)
	}
}

// Kill ends latchd with SIGKILL.
func (n *Node) Kill() { _ = n.Daemon.End(syscall.SIGKILL) }

// Restart is Stop, then Start.
func (n *Node) Restart(flags ...string) {
	n.lab.t.Helper()
	n.Stop()
	n.Start(flags...)
}

// Subcommand runs "latchd disable", "enable" or "teardown" on the node.
func (n *Node) Subcommand(name string, flags ...string) Output {
	n.lab.t.Helper()
	return n.Exec(n.latchd(), append([]string{name, "--run-dir", n.RunDir, "--bpf-dir", n.BPFDir}, flags...)...)
}

// Ctl runs latchctl against the node's daemon.
func (n *Node) Ctl(args ...string) Output {
	latchctl, err := built(Latchctl)
	if err != nil {
		return Output{Stderr: err.Error(), Code: -1}
	}
	return n.Exec(cmp.Or(n.Latchctl, latchctl), append([]string{"--run-dir", n.RunDir}, args...)...)
}

// Status is what "latchctl status -o json" prints.
type Status struct {
	Ready, Disabled     bool
	Node                string
	TCHook, VerdictHook string
	Source              struct {
		Name, Hub, StaleSince string
		Synced                bool
		Problems              []string
	}
	Endpoints, Adopted, Repairs Count
	Problems                    []string
	Counters                    map[string]Count
}

// Count is a number that JSON may hold in quotes, as protojson writes large ones.
type Count uint64

// UnmarshalJSON takes either form.
func (c *Count) UnmarshalJSON(text []byte) error {
	n, err := strconv.ParseUint(strings.Trim(string(text), `"`), 10, 64)
	*c = Count(n)
	return err
}

// Status returns the daemon's status, once it has taken in its manifests.
func (n *Node) Status() Status {
	n.lab.t.Helper()
	return ctlJSON[Status](n, "status")
}

// Endpoint is one entry of "latchctl endpoints -o json".
type Endpoint struct {
	Namespace, Name, UID, ContainerID        string
	Addresses                                []netip.Addr
	Interfaces                               []string
	Adopted, IngressIsolated, EgressIsolated bool
}

// Endpoints returns the sandboxes on which the daemon enforces policy.
func (n *Node) Endpoints() []Endpoint {
	n.lab.t.Helper()
	return ctlJSON[struct{ Endpoints []Endpoint }](n, "endpoints").Endpoints
}

func ctlJSON[V any](n *Node, command string) (v V) {
	n.lab.t.Helper()
	out := n.Ctl(command, "-o", "json")
	if err := json.Unmarshal([]byte(out.Stdout), &v); err != nil {
		n.lab.t.Fatalf("latchctl %s on %s: %v: %s", command, n.Name, err, out)
	}
	return v
}
