package clusterlab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/internal/must"
)

// runKeeper serves the lab until its standard input ends, then removes it.
func runKeeper(dir labDir) error {
	syscall.CloseOnExec(3) // the lock on the lab's directory
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM, os.Interrupt)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop <- syscall.SIGTERM
	}()

	primary, err := dir.primary()
	if err != nil {
		return err
	}
	k := &keeper{dir: dir, primary: primary, nodes: map[string]*exec.Cmd{}}
	if err := rpc.RegisterName("Keeper", k); err != nil {
		return err
	}
	listener, err := net.Listen("unix", dir.socket())
	if err != nil {
		return err
	}
	go rpc.Accept(listener)
	fmt.Println("listening")
	<-stop

	k.mu.Lock() // for good: nothing may start any more
	var errs []error
	for name := range k.nodes {
		errs = append(errs, k.stopNode(name))
	}
	for _, cmd := range k.controllers {
		kill(cmd)
	}
	if k.plane != nil {
		k.plane.Stop()
	}
	return errors.Join(append(errs, dir.remove())...)
}

// A keeper's exported methods are its net/rpc service. Each takes a node's name, if it needs one.
type keeper struct {
	dir     labDir
	primary Primary

	mu          sync.Mutex
	plane       *controlplane.ControlPlane
	controllers []*exec.Cmd
	nodes       map[string]*exec.Cmd
}

// Up starts the control plane and the nodes.
func (k *keeper) Up(string, *int) (err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := setUpHub(k.primary); err != nil {
		return err
	}
	k.plane, err = controlplane.Start(controlplane.Options{
		Dir:          string(k.dir),
		Address:      k.primary.only(hubAddresses)[0].Addr(),
		ServiceCIDRs: k.primary.only(serviceRanges),
		Flags: []string{
			"--allow-privileged", "--enable-admission-plugins=NodeRestriction",
			"--feature-gates=MutatingAdmissionPolicy=true", "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
		},
	})
	if err != nil {
		return err
	}
	err = errors.Join(
		k.writeKubeconfig("admin", "admin", controlplane.Masters),
		k.writeKubeconfig("kube-proxy", "system:kube-proxy"),
		k.startController("kube-scheduler"),
		k.startController("kube-controller-manager",
			"--root-ca-file="+k.plane.CAFile,
			"--service-account-private-key-file="+k.plane.ServiceAccountKeyFile,
			"--flex-volume-plugin-dir="+k.dir.path("volume-plugins")))
	if err != nil {
		return err
	}
	for _, node := range nodeSpecs {
		err := errors.Join(k.writeKubeconfig(node.Name, "system:node:"+node.Name, "system:nodes"), formatDisk(k.dir, k.primary, node, k.plane.CAFile))
		if err != nil {
			return err
		}
		if k.primary.isFlannel() {
			if err := k.assignPodRanges(node); err != nil {
				return err
			}
		}
		if err := k.startNode(node); err != nil {
			return err
		}
	}
	return nil
}

// assignPodRanges registers a node with its spec.podCIDRs. The controller manager
// would assign them in the order that nodes join, which the hub's routes cannot know.
func (k *keeper) assignPodRanges(node nodeSpec) error {
	config, err := k.plane.Config("admin", controlplane.Masters)
	if err != nil {
		return err
	}
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	_, err = client.CoreV1().Nodes().Create(context.Background(), &corev1.Node{
		// flannel takes the kubelet's annotation for granted.
		ObjectMeta: metav1.ObjectMeta{Name: node.Name, Annotations: map[string]string{"volumes.kubernetes.io/controller-managed-attach-detach": "true"}},
		Spec:       corev1.NodeSpec{PodCIDR: node.PodRanges[0].String(), PodCIDRs: strings.Split(commaList(node.PodRanges), ",")},
	}, metav1.CreateOptions{})
	return err
}

func (k *keeper) writeKubeconfig(name, user string, groups ...string) error {
	path, err := k.plane.Kubeconfig(user, groups...)
	if err != nil {
		return err
	}
	return os.Rename(path, k.dir.kubeconfig(name))
}

func (k *keeper) startController(name string, args ...string) error {
	cmd := exec.Command(k.dir.program(name),
		append(args, "--kubeconfig="+k.dir.kubeconfig("admin"), "--leader-elect=false", "--secure-port=0")...)
	// The signal is tied to a thread, but the keeper never ends one.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := k.dir.startLogged(cmd, name); err != nil {
		return err
	}
	k.controllers = append(k.controllers, cmd)
	return nil
}

func (k *keeper) StartNode(name string, _ *int) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	i := slices.IndexFunc(nodeSpecs, func(node nodeSpec) bool { return node.Name == name })
	if i < 0 || k.nodes[name] != nil {
		return fmt.Errorf("the lab has no stopped node %q", name)
	}
	return k.startNode(nodeSpecs[i])
}

func (k *keeper) startNode(node nodeSpec) error {
	cgroups, err := k.dir.cgroups(node.Name)
	if err != nil {
		return err
	}
	cmd := roleCommand(roleNode, k.dir,
		syscall.CLONE_NEWPID|syscall.CLONE_NEWNS|syscall.CLONE_NEWNET|syscall.CLONE_NEWUTS|syscall.CLONE_NEWIPC)
	cmd.Dir = "/"
	lifeline, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	if err := k.dir.startLogged(cmd, node.Name); err != nil {
		return err
	}
	k.nodes[node.Name] = cmd
	pid := cmd.Process.Pid
	if err := errors.Join(confine(cgroups, pid), plugIn(k.primary, node, pid)); err != nil {
		return err
	}
	if err := json.NewEncoder(lifeline).Encode(node); err != nil {
		return err
	}
	return k.awaitBoot(node.Name, pid)
}

// awaitBoot waits until the node has its own mounts, so that no command meant
// for it can act on the machine's files.
func (k *keeper) awaitBoot(name string, pid int) error {
	root := fmt.Sprintf("/proc/%d/root", pid)
	exists := func(path string) bool {
		_, err := os.Stat(path)
		return err == nil
	}
	err := must.Poll(Patience, func() error {
		if exists(root) && !exists(root+bootMark) {
			return fmt.Errorf("%s has not booted", name)
		}
		return nil
	})
	if !exists(root) {
		log, _ := os.ReadFile(k.dir.log(name))
		return fmt.Errorf("%s ended: %s", name, log)
	}
	return err
}

func (k *keeper) StopNode(name string, _ *int) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.stopNode(name)
}

func (k *keeper) stopNode(name string) error {
	if cmd := k.nodes[name]; cmd != nil {
		kill(cmd)
		delete(k.nodes, name)
	}
	cgroups, err := k.dir.cgroups(name)
	if err != nil {
		return err
	}
	return removeCgroups(cgroups)
}

func (k *keeper) PID(name string, pid *int) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch cmd := k.nodes[name]; {
	case name == "":
		*pid = os.Getpid()
	case cmd == nil:
		return fmt.Errorf("node %q is not running", name)
	default:
		*pid = cmd.Process.Pid
	}
	return nil
}

func (k *keeper) StopAPIServer(string, *int) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.plane.StopAPIServer()
	return nil
}

func (k *keeper) StartAPIServer(string, *int) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.plane.StopAPIServer() // in case it still runs
	return k.plane.StartAPIServer()
}

func kill(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}
