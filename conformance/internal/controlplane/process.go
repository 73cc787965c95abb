package controlplane

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
)

// process is a program of the control plane.
type process struct {
	*os.Process
	name, log string
	done      chan struct{}
}

// spawn starts a program that logs to a file in the directory, and dies with this process.
func (c *ControlPlane) spawn(name string, args ...string) (*process, error) {
	program, err := Tool(name)
	if err != nil {
		return nil, err
	}
	p := &process{name: name, log: filepath.Join(c.opts.Dir, name+".log"), done: make(chan struct{})}
	log, err := os.OpenFile(p.log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command(program, args...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	go func() {
		defer close(p.done)
		// The signal comes when the thread that forked ends, so hold on to it.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		started <- c.opts.Enter(cmd.Start)
		_ = cmd.Wait()
	}()
	if err := <-started; err != nil {
		return nil, fmt.Errorf("start %s: %w", name, err)
	}
	p.Process = cmd.Process
	return p, nil
}

func (p *process) kill() {
	if p != nil {
		_ = p.Kill()
		<-p.done
	}
}

func (p *process) failure(what string) error {
	text, _ := os.ReadFile(p.log)
	lines := strings.SplitAfter(string(text), "\n")
	return fmt.Errorf("%s %s; its log ends:\n%s", p.name, what, strings.Join(lines[max(0, len(lines)-20):], ""))
}
