package lab

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/latch-policy/latch/internal/must"
)

// Output is what a program left when it ended.
type Output struct {
	Stdout, Stderr string
	// Code is the exit status, or -1 if the program never ran or was killed.
	Code int
}

func (o Output) String() string {
	return fmt.Sprintf("exit %d: %s", o.Code, strings.TrimSpace(o.Stdout+o.Stderr))
}

// Exec runs a program inside the host, to its end.
func (h *Host) Exec(program string, args ...string) Output {
	return h.ExecCmd(exec.Command(program, args...))
}

// ExecCmd is Exec for a command that needs input or an environment.
func (h *Host) ExecCmd(cmd *exec.Cmd) Output {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	dieWithParent(cmd)
	if err := h.Do(cmd.Run); err != nil && !errors.As(err, new(*exec.ExitError)) {
		stderr.WriteString(err.Error())
	}
	return Output{Stdout: stdout.String(), Stderr: stderr.String(), Code: cmd.ProcessState.ExitCode()}
}

func dieWithParent(cmd *exec.Cmd) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
}

// Process is a program that runs in the background.
type Process struct {
	*os.Process
	log   string
	done  chan struct{}
	err   error
	ended atomic.Bool // on purpose, by End
}

// Spawn starts a command inside a host. It is killed when the lab ends, and
// the end of its output is shown if the lab has failed.
func (l *Lab) Spawn(in Peer, cmd *exec.Cmd) *Process {
	l.t.Helper()
	log, err := os.CreateTemp(l.Dir, "log-")
	must.NoError(l.t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	dieWithParent(cmd)

	p := &Process{log: log.Name(), done: make(chan struct{})}
	started := make(chan error)
	go func() {
		defer close(p.done)
		// Pdeathsig follows the thread that forked, so keep that thread until the end.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		started <- in.host().Do(cmd.Start)
		p.err = cmd.Wait()
	}()
	must.NoError(l.t, <-started)
	p.Process = cmd.Process
	l.t.Cleanup(func() {
		_ = p.End(syscall.SIGKILL)
		if l.t.Failed() {
			lines := strings.SplitAfter(p.Log(), "\n")
			l.t.Logf("%s on %s (pid %d) said:\n%s", filepath.Base(cmd.Path), in.host().Name, p.Pid,
				strings.Join(lines[max(0, len(lines)-60):], ""))
		}
	})
	return p
}

// Log returns all that the process has printed.
func (p *Process) Log() string {
	text, _ := os.ReadFile(p.log)
	return string(text)
}

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// End sends a signal, waits for the process to end, and returns how it did.
func (p *Process) End(signal syscall.Signal) error {
	p.ended.Store(true)
	_ = p.Signal(signal)
	select {
	case <-p.done:
		return p.err
	case <-time.After(must.Patience()):
		return fmt.Errorf("process %d outlived the signal %q", p.Pid, signal)
	}
}
