// Package clusterlab runs a two-node Kubernetes cluster in Linux
// namespaces, with real containerd, kubelet and kube-proxy and no route out.
//
// The process that calls Start owns the lab. It starts a keeper, which holds
// the control plane's network namespace and starts each node's first process.
// Keeper and nodes are copies of the owner's program (see RunRole), and each
// ends when the pipe from its parent closes, so a killed test leaves nothing.
//
// Tests begin with Main and Connect.
package clusterlab

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"

	"github.com/containernetworking/plugins/pkg/ns"

	"github.com/latch-policy/latch/internal/must"
)

// The environment variables that choose a cluster for the suites.
const (
	// EnvLab names the directory of a lab that is already up.
	EnvLab = "LATCH_LAB"
	// EnvPrimary names the Primary of a new lab. The default is Reference.
	EnvPrimary = "LATCH_PRIMARY"
	// EnvKubeconfig names the kubeconfig of another cluster, which must have Latch installed.
	EnvKubeconfig = "LATCH_KUBECONFIG"
	// EnvImage names the stand-in image as that cluster's nodes know it.
	EnvImage = "LATCH_STANDIN_IMAGE"
	// EnvLogs names a directory to which a lab's logs are copied when its suite fails.
	EnvLogs = "LATCH_LAB_LOGS"
)

// The names under which a program is started again, as argv[0].
const (
	roleKeeper = "latch-lab-keeper"
	roleNode   = "latch-lab-node"
)

func init() {
	// A node enters its cgroup namespace by itself, which moves one thread
	// only. Its children and nsenter must both find that on the main thread.
	if os.Args[0] == roleNode {
		runtime.LockOSThread()
	}
}

// RunRole must be the first act of any program that calls Start. It does not
// return if this process was started as a keeper or a node.
func RunRole() {
	run, ok := map[string]func(labDir) error{roleKeeper: runKeeper, roleNode: runNode}[os.Args[0]]
	if !ok {
		return
	}
	if err := run(labDir(os.Args[1])); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", os.Args[0], err)
		os.Exit(1)
	}
	os.Exit(0)
}

func roleCommand(role string, dir labDir, namespaces uintptr) *exec.Cmd {
	return &exec.Cmd{
		Path: "/proc/self/exe",
		Args: []string{role, string(dir)},
		// A session of its own keeps a signal to the test's group from cutting the clean-up short.
		SysProcAttr: &syscall.SysProcAttr{Cloneflags: namespaces, Setsid: true},
	}
}

// A Lab is a handle on a running lab.
type Lab struct {
	dir     labDir
	primary Primary
	keeper  *rpc.Client
	stop    func() error // nil unless this process owns the lab
}

// Start brings a lab up, with the stand-in image on each node but without Latch.
func Start() (*Lab, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("the cluster lab needs root")
	}
	if err := removeAbandoned(); err != nil {
		return nil, err
	}
	primary, err := primaryFromEnv()
	if err != nil {
		return nil, err
	}
	dir, lock, err := newLabDir(primary)
	if err != nil {
		return nil, err
	}
	keeper := roleCommand(roleKeeper, dir, syscall.CLONE_NEWNET)
	keeper.Stderr, keeper.ExtraFiles = os.Stderr, []*os.File{lock}
	lifeline, lifelineErr := keeper.StdinPipe()
	ready, readyErr := keeper.StdoutPipe()
	if err := errors.Join(lifelineErr, readyErr); err != nil {
		return nil, errors.Join(err, dir.remove(), lock.Close())
	}
	// The keeper starts first, so that it clears up if this process dies while building.
	if err := keeper.Start(); err != nil {
		return nil, errors.Join(err, dir.remove(), lock.Close())
	}
	lab := &Lab{dir: dir, primary: primary, stop: func() error {
		return errors.Join(lifeline.Close(), keeper.Wait(), dir.remove(), lock.Close())
	}}
	if err := lab.bringUp(ready); err != nil {
		return nil, errors.Join(err, lab.SaveLogs(), lab.Close())
	}
	return lab, nil
}

func (l *Lab) bringUp(ready io.Reader) (err error) {
	if _, err := bufio.NewReader(ready).ReadString('\n'); err != nil {
		return fmt.Errorf("wait for the keeper: %w", err)
	}
	l.keeper, err = rpc.Dial("unix", l.dir.socket())
	if err != nil {
		return err
	}
	if err := gatherPrograms(l.dir, l.primary); err != nil {
		return err
	}
	if err := l.call("Up", ""); err != nil {
		return err
	}
	archive := l.dir.path("standin.tar")
	if err := WriteStandinImage(archive); err != nil {
		return err
	}
	if err := l.ImportImage(archive); err != nil {
		return err
	}
	return must.Poll(Patience, func() error {
		_, err := l.Kubectl("wait", "--for=condition=Ready", "--timeout="+Patience.String(), "node/"+nodeSpecs[0].Name, "node/"+nodeSpecs[1].Name)
		return err
	})
}

// Open returns a handle on the lab whose directory is dir.
func Open(dir string) (*Lab, error) {
	keeper, err := rpc.Dial("unix", labDir(dir).socket())
	if err != nil {
		return nil, fmt.Errorf("no lab is up in %s: %w", dir, err)
	}
	primary, err := labDir(dir).primary()
	if err != nil {
		return nil, errors.Join(err, keeper.Close())
	}
	return &Lab{dir: labDir(dir), primary: primary, keeper: keeper}, nil
}

// Primary returns what gives the lab's pods their network.
func (l *Lab) Primary() Primary { return l.primary }

// Close takes the lab down if this handle came from Start.
func (l *Lab) Close() error {
	if l.keeper != nil {
		_ = l.keeper.Close()
	}
	if l.stop == nil {
		return nil
	}
	return l.stop()
}

// Dir returns the lab's directory. It holds the logs of its daemons.
func (l *Lab) Dir() string { return string(l.dir) }

// Kubeconfig returns the path of an administrator's kubeconfig, which works
// only inside the lab's network: see Run.
func (l *Lab) Kubeconfig() string { return l.dir.kubeconfig("admin") }

// StopAPIServer kills the API server. etcd and the nodes keep running.
func (l *Lab) StopAPIServer() error { return l.call("StopAPIServer", "") }

// StartAPIServer starts the API server again and waits until it is ready.
func (l *Lab) StartAPIServer() error { return l.call("StartAPIServer", "") }

func (l *Lab) call(method, node string) error {
	return l.keeper.Call("Keeper."+method, node, new(int))
}

// pid returns the first process of a node, or the keeper if node is empty.
func (l *Lab) pid(node string) (pid int, err error) {
	err = l.keeper.Call("Keeper.PID", node, &pid)
	return pid, err
}

// Run runs cmd on the control plane's network, from where the API server, the
// nodes and the pods are in reach, with KUBECONFIG and LATCH_LAB set.
func (l *Lab) Run(cmd *exec.Cmd) error {
	pid, err := l.pid("")
	if err != nil {
		return err
	}
	cmd.Env = append(cmd.Environ(), "KUBECONFIG="+l.Kubeconfig(), EnvLab+"="+l.Dir(), "KUBECACHEDIR="+l.dir.path("cache"))
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return inNetns(fmt.Sprintf("/proc/%d/ns/net", pid), cmd.Run)
}

// inNetns calls f on a thread in the network namespace at path. Sockets that f
// opens and processes that it starts stay there.
func inNetns(path string, f func() error) error {
	return ns.WithNetNSPath(path, func(ns.NetNS) error { return f() })
}

// SaveLogs copies the logs of the lab's daemons and pods to a new directory below
// LATCH_LAB_LOGS, if that is set.
func (l *Lab) SaveLogs() error {
	parent := os.Getenv(EnvLogs)
	if parent == "" {
		return nil
	}
	target := filepath.Join(parent, filepath.Base(l.Dir()))
	fmt.Fprintln(os.Stderr, "the lab's logs are in", target)
	logs, err := filepath.Glob(l.dir.log("*"))
	errs := []error{err, os.MkdirAll(target, 0o755)}
	for _, log := range logs {
		text, err := os.ReadFile(log)
		errs = append(errs, err, os.WriteFile(filepath.Join(target, filepath.Base(log)), text, 0o644))
	}
	for _, node := range nodeSpecs {
		pods := filepath.Join(l.dir.disk(node.Name), "var/log/pods")
		if _, err := os.Stat(pods); err == nil {
			errs = append(errs, os.CopyFS(filepath.Join(target, node.Name), os.DirFS(pods)))
		}
	}
	return errors.Join(errs...)
}
