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
	"github.com/containernetworking/plugins/plugins/meta/portmap",
}

// checkout returns the top directory of Latch's source, also to a suite in a module of its own.
var checkout = sync.OnceValues(func() (string, error) { return moduleDir(".", "github.com/latch-policy/latch") })

func moduleDir(from, module string) (string, error) {
	cmd := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", module)
	cmd.Dir = from
	dir, err := output(cmd, (*exec.Cmd).Run)
	return strings.TrimSpace(dir), err
}

// The checkout's modules that hold programs.
const (
	productModule    = "."
	neighboursModule = "conformance/neighbours"
)

// withBuilt builds packages of a module and calls use with the directory that holds
// their programs. All labs share that directory, one at a time, so an unchanged
// program is not linked again.
func withBuilt(module string, packages []string, use func(binDir string) error) error {
	root, err := checkout()
	if err != nil {
		return err
	}
	binDir := filepath.Join(root, ".cache", "clusterlab")
	if strings.HasPrefix(module, ".cache") { // an earlier commit's programs have the same names
		binDir = filepath.Join(root, module, "bin")
	}
	if err := os.MkdirAll(binDir, 0o755); err != nil {
		return err
	}
	lock, err := lockDir(binDir, 0)
	if err != nil {
		return err
	}
	defer lock.Close()
	build := exec.Command("go", append([]string{"build", "-tags=grpcnotrace", "-ldflags=-s -w", "-o", binDir + "/"}, packages...)...)
	build.Dir, build.Env = filepath.Join(root, module), append(os.Environ(), "CGO_ENABLED=0")
	if _, err := output(build, (*exec.Cmd).Run); err != nil {
		return err
	}
	return use(binDir)
}

// gatherPrograms puts what the keeper and the nodes run into the lab's bin directory.
func gatherPrograms(dir labDir, primary Primary) error {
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
	return errors.Join(copyBuilt(dir.path("bin"), productModule, cniPlugins), CopyNeighbours(dir.path("bin"), primary.packages()...))
}

// CopyNeighbours builds main packages of conformance/neighbours, such as
// "./flannel", and copies their programs to dir.
func CopyNeighbours(dir string, packages ...string) error {
	return copyBuilt(dir, neighboursModule, packages)
}

func copyBuilt(dir, module string, packages []string) error {
	if len(packages) == 0 {
		return nil
	}
	return withBuilt(module, packages, func(binDir string) error {
		var errs []error
		for _, pkg := range packages {
			content, err := os.ReadFile(filepath.Join(binDir, filepath.Base(pkg)))
			errs = append(errs, err, os.WriteFile(filepath.Join(dir, filepath.Base(pkg)), content, 0o755))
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
