package clusterlab

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
)

// Where the lab puts Latch.
const (
	ImageRepository  = "localhost/latch"
	Release          = "latch"
	ReleaseNamespace = "kube-system"
)

// LoadLatch builds Latch's image from the checkout and loads it on every node
// as ImageRepository, under each tag.
func (l *Lab) LoadLatch(tags ...string) error { return l.loadLatch(productModule, tags) }

// LoadCommit loads the image of an earlier commit, with the commit as its tag, and returns the path of its chart.
func (l *Lab) LoadCommit(commit string) (chart string, _ error) {
	root, err := checkout()
	if err != nil {
		return "", err
	}
	module := filepath.Join(".cache", "commits", commit)
	if err := lab.Unpack(root, commit, filepath.Join(root, module)); err != nil {
		return "", err
	}
	return filepath.Join(module, "install/chart"), l.loadLatch(module, []string{commit})
}

func (l *Lab) loadLatch(module string, tags []string) error {
	packages := []string{"./plugins/latch", "./daemon/cmd/...", "./install/cmd/latch-install", "./install/cmd/latch-image"}
	archive := l.dir.path("latch.tar")
	for _, tag := range tags {
		err := withBuilt(module, packages, func(binDir string) error {
			pack := exec.Command(filepath.Join(binDir, "latch-image"),
				"--name", ImageRepository+":"+tag, "--output", archive, runtime.GOARCH+"="+binDir)
			_, err := output(pack, (*exec.Cmd).Run)
			return err
		})
		if err != nil {
			return err
		}
		if err := l.ImportImage(archive); err != nil {
			return err
		}
	}
	return nil
}

// Install installs the ClusterNetworkPolicy CRD and the checkout's Latch, or
// upgrades to it, and waits until it is ready on every node. The arguments go to helm.
func (l *Lab) Install(args ...string) error {
	tag := strconv.FormatInt(time.Now().UnixMilli(), 36)
	if err := l.LoadLatch(tag); err != nil {
		return err
	}
	if err := l.InstallCRD(); err != nil {
		return err
	}
	return l.InstallChart(tag, args...)
}

// InstallChart installs the chart with an image that LoadLatch has loaded, or
// upgrades to it, and waits until it is ready on every node. It uses the primary's preset.
func (l *Lab) InstallChart(tag string, args ...string) error {
	_, err := l.Helm(slices.Concat([]string{
		"upgrade", "--install", Release, "install/chart", "--namespace", ReleaseNamespace,
		"--set", "image.repository=" + ImageRepository, "--set-string", "image.tag=" + tag, "--set", "minReadySeconds=0",
	}, l.preset(), args)...)
	if err != nil {
		return err
	}
	_, err = l.Kubectl("rollout", "status", "daemonset,deployment", "--selector", "app.kubernetes.io/part-of=latch", "--namespace", ReleaseNamespace, "--timeout", Patience.String())
	if err != nil {
		logs, _ := l.Kubectl("logs", "daemonset/latch", "--namespace", ReleaseNamespace, "--all-pods", "--all-containers", "--tail=20")
		return fmt.Errorf("%w%s", err, logs)
	}
	return nil
}

func (l *Lab) preset() []string {
	if !l.primary.isAWS() {
		return nil
	}
	// The preset asks for CAP_SYS_RESOURCE. Where the machine withholds that, only a
	// privileged container starts, which gets whatever capabilities there are.
	held, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_SYS_RESOURCE, 0, 0, 0)
	return []string{"--set", fmt.Sprintf("preset=eks,security.privileged=%t", held != 1)}
}

// InstallCRD installs the experimental ClusterNetworkPolicy CRD from its Go module.
func (l *Lab) InstallCRD() error {
	root, err := checkout()
	if err != nil {
		return err
	}
	module, err := moduleDir(root, "sigs.k8s.io/network-policy-api")
	if err != nil {
		return err
	}
	crd := filepath.Join(module, "config/crd/experimental/policy.networking.k8s.io_clusternetworkpolicies.yaml")
	_, err = l.Kubectl("apply", "--server-side", "--filename", crd)
	return err
}

// Helm runs helm against the lab, in the checkout's top directory, and returns its output.
func (l *Lab) Helm(args ...string) (string, error) { return l.tool("helm", "", args...) }

// Kubectl runs kubectl against the lab, in the checkout's top directory, and returns its output.
func (l *Lab) Kubectl(args ...string) (string, error) { return l.tool("kubectl", "", args...) }

func (l *Lab) tool(name, stdin string, args ...string) (string, error) {
	cmd, err := toolCommand(name, stdin, args)
	if err != nil {
		return "", err
	}
	return output(cmd, l.Run)
}
