package clusterlab

import (
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// bootMark exists once a node has its mounts and its network.
const bootMark = "/run/latch-lab-booted"

// runNode is process 1 of a node. The keeper sends the node's description on
// standard input once its veth and cgroups exist. When that input ends, so does
// this process, and the kernel ends every other in the node.
func runNode(lab labDir) error {
	if os.Getpid() != 1 {
		return errors.New("a node must start in namespaces of its own")
	}
	var node nodeSpec
	if err := json.NewDecoder(os.Stdin).Decode(&node); err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	cgroups, err := hierarchies()
	if err != nil {
		return err
	}
	if err := errors.Join(unix.Unshare(unix.CLONE_NEWCGROUP), unix.Sethostname([]byte(node.Name))); err != nil {
		return err
	}
	disk := lab.disk(node.Name)
	if err := mountNode(lab, disk, cgroups); err != nil {
		return err
	}
	primary, err := lab.primary()
	if err != nil {
		return err
	}
	if err := setUpNodeNetwork(primary, node); err != nil {
		return err
	}
	daemons, err := primary.boot(lab, node)
	if err != nil {
		return err
	}
	if err := os.WriteFile(bootMark, nil, 0o644); err != nil {
		return err
	}
	return supervise(lab, node.Name, append(daemons, [][]string{
		{"containerd", "--config", filepath.Join(disk, "containerd.toml")},
		{
			filepath.Join(disk, "kubelet"), "--config", filepath.Join(disk, "kubelet.yaml"),
			"--kubeconfig", lab.kubeconfig(node.Name), "--housekeeping-interval=1m", "--node-ip", primary.nodeIPs(node),
		},
		{filepath.Join(disk, "kube-proxy"), "--config", filepath.Join(disk, "kube-proxy.yaml")},
	}...))
}

// supervise keeps the daemons running and reaps every orphan.
func supervise(lab labDir, node string, daemons [][]string) error {
	running := map[int][]string{}
	start := func(argv []string) error {
		cmd := exec.Command(argv[0], argv[1:]...)
		cmd.Env = append(os.Environ(), daemonEnv(node)...)
		if err := lab.startLogged(cmd, node+"-"+filepath.Base(argv[0])); err != nil {
			return err
		}
		running[cmd.Process.Pid] = argv
		return cmd.Process.Release()
	}
	for _, argv := range daemons {
		if err := start(argv); err != nil {
			return err
		}
	}
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
		if argv, ok := running[pid]; ok {
			delete(running, pid)
			slog.Info("starting again", "program", argv[0], "status", status.ExitStatus())
			time.Sleep(500 * time.Millisecond)
			if err := start(argv); err != nil {
				return err
			}
		}
	}
}
