package clusterlab

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/latch-policy/latch/conformance/internal/controlplane"
)

var cniPlugins = []string{
	"github.com/containernetworking/plugins/plugins/main/ptp",
	"github.com/containernetworking/plugins/plugins/main/bridge",
	"github.com/containernetworking/plugins/plugins/main/loopback",
	"github.com/containernetworking/plugins/plugins/ipam/host-local",
}

// checkout returns the top directory of Latch's source, also to a suite in a module of its own.
var checkout = sync.OnceValues(func() (string, error) { return moduleDir(".", "github.com/latch-policy/latch") })

func moduleDir(from, module string) (string, error) {
	cmd := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", module)
	cmd.Dir = from
	dir, err := output(cmd, (*exec.Cmd).Run)
	return strings.TrimSpace(dir), err
}

// withBuilt builds the packages and calls use with the directory that holds their
// programs. All labs share that directory, one at a time, so an unchanged program
// is not linked again.
func withBuilt(packages []string, use func(binDir string) error) error {
	root, err := checkout()
	if err != nil {
		return err
	}
	binDir := filepath.Join(root, ".cache", "clusterlab")
	if err := os.MkdirAll(binDir, 0o755); err != nil {
		return err
	}
	lock, err := lockDir(binDir, 0)
	if err != nil {
		return err
	}
	defer lock.Close()
	build := exec.Command("go", append([]string{"build", "-tags=grpcnotrace", "-ldflags=-s -w", "-o", binDir + "/"}, packages...)...)
	build.Dir, build.Env = root, append(os.Environ(), "CGO_ENABLED=0")
	if _, err := output(build, (*exec.Cmd).Run); err != nil {
		return err
	}
	return use(binDir)
}

// gatherPrograms puts what the keeper and the nodes run into the lab's bin directory.
func gatherPrograms(dir labDir) error {
	for _, name := range []string{"containerd", "ctr", "runc", "nsenter", "iptables", "nft"} {
		if _, err := exec.LookPath(name); err != nil {
			return err
		}
	}
	for _, name := range []string{"kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy"} {
		path, err := controlplane.Tool(name)
		if err != nil {
			return err
		}
		if err := os.Symlink(path, dir.program(name)); err != nil {
			return err
		}
	}
	return withBuilt(cniPlugins, func(binDir string) error {
		var errs []error
		for _, plugin := range cniPlugins {
			content, err := os.ReadFile(filepath.Join(binDir, filepath.Base(plugin)))
			errs = append(errs, err, os.WriteFile(dir.program(filepath.Base(plugin)), content, 0o755))
		}
		return errors.Join(errs...)
	})
}

func toolCommand(name, stdin string, args []string) (*exec.Cmd, error) {
	path, err := controlplane.Tool(name)
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(path, args...)
	cmd.Stdin = strings.NewReader(stdin)
	cmd.Dir, err = checkout()
	return cmd, err
}
