package primaries_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/containernetworking/cni/libcni"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// runtime starts pods from a node's directories as CRI-O does: with the first
// configuration and its drop-ins. It stops them with the list that it cached.
type runtime struct {
	*lab.Node
	cni *libcni.CNIConfig
}

// newRuntime makes a node whose primary is ptp, configured in the named file.
func newRuntime(t *testing.T, l *lab.Lab, name string) (r runtime, file string, text []byte) {
	t.Helper()
	n := l.AddNode(lab.NodeConfig{NoLatch: true, NoDaemon: true})
	must.NoError(t, errors.Join(os.Mkdir(n.Dir+"/net.d", 0o755), os.Mkdir(n.Dir+"/bin", 0o755)))
	for _, plugin := range []string{"ptp", "host-local"} {
		must.NoError(t, os.Symlink(filepath.Join(lab.BinDir(), plugin), filepath.Join(n.Dir, "bin", plugin)))
	}
	text, err := n.Conflist()
	if filepath.Ext(name) == ".conf" {
		conf := lab.Plugin{"cniVersion": "1.0.0", "name": lab.NetworkName}
		maps.Copy(conf, n.Chain[0])
		text, err = json.Marshal(conf)
	}
	file = filepath.Join(n.Dir, "net.d", name)
	must.NoError(t, errors.Join(err, os.WriteFile(file, text, 0o644)))
	return runtime{n, libcni.NewCNIConfigWithCacheDir([]string{n.Dir + "/bin"}, n.Dir+"/cache", nil)}, file, text
}

// network returns the first configuration, as containerd picks it.
func (r runtime) network(t *testing.T) *libcni.NetworkConfigList {
	t.Helper()
	files, err := libcni.ConfFiles(r.Dir+"/net.d", []string{".conf", ".conflist", ".json"})
	must.NoError(t, err)
	if filepath.Ext(files[0]) == ".conflist" {
		return must.Get(libcni.NetworkConfFromFile(files[0]))
	}
	return must.Get(libcni.ConfListFromConf(must.Get(libcni.ConfFromFile(files[0])))) //nolint:staticcheck // as runtimes do
}

// add undoes an ADD that fails, as runtimes do.
func (r runtime) add(t *testing.T, list *libcni.NetworkConfigList, pod *lab.Pod) error {
	t.Helper()
	err := r.Do(func() (err error) {
		pod.Result, err = r.cni.AddNetworkList(context.Background(), list, pod.Runtime)
		return err
	})
	if err != nil {
		must.NoError(t, r.Do(func() error { return r.cni.DelNetworkList(context.Background(), list, pod.Runtime) }))
	}
	return err
}

func (r runtime) start(t *testing.T, name, role string) *lab.Pod {
	t.Helper()
	return r.run(t, r.NewPod(lab.PodSpec{Name: name, Labels: lab.Labels{"role": role}}))
}

func (r runtime) run(t *testing.T, pod *lab.Pod) *lab.Pod {
	t.Helper()
	must.NoError(t, r.add(t, r.network(t), pod))
	result, err := types100.GetResult(pod.Result)
	must.NoError(t, err)
	for _, ip := range result.IPs {
		pod.Addrs = append(pod.Addrs, netip.MustParseAddr(ip.Address.IP.String()))
	}
	return pod
}

func (r runtime) stop(pod *lab.Pod) error {
	text, conf, err := r.cni.GetNetworkListCachedConfig(&libcni.NetworkConfigList{Name: lab.NetworkName}, pod.Runtime)
	if err != nil {
		return err
	}
	list, err := libcni.NetworkConfFromBytes(text)
	if err != nil {
		return err
	}
	conf.NetNS = pod.NetNS
	return r.Do(func() error { return r.cni.DelNetworkList(context.Background(), list, conf) })
}

func (r runtime) remove(t *testing.T) {
	t.Helper()
	runInstaller(t, r.Node, "remove", "--cache-dir", r.Dir+"/cache", "--bpf-dir", r.BPFDir, "--latchd", lab.Build(t, lab.Latchd))
}

func names(t *testing.T, dir string) string {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must.NoError(t, err)
	var all []string
	for _, e := range entries {
		all = append(all, e.Name())
	}
	return strings.Join(all, " ")
}

func TestInstallAndRemovalByHand(t *testing.T) {
	for _, name := range []string{"10-ptp.conflist", "10-ptp.conf"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t)
			r, file, text := newRuntime(t, l, name)
			pins := names(t, r.BPFDir)
			l.Write("policies.yaml", policies)
			r.Start()
			runInstaller(t, r.Node, "once", "--plugin", lab.Build(t, lab.Latch))
			runInstaller(t, r.Node, "check")

			// The plugin runs twice for these, from the list and from the drop-in.
			client, server := r.start(t, "client", "client"), r.start(t, "server", "server")
			// This one meets a clean conflist, with no installer to repair it.
			must.NoError(t, os.WriteFile(file, text, 0o644))
			untrusted := r.start(t, "untrusted", "server")
			lab.Expect(t, lab.Allow(client, server, both(7000)...), lab.Deny(server, untrusted, both(7000)...))
			if e := r.Endpoints(); len(e) != 3 || e[0].Adopted || e[1].Adopted || e[2].Adopted {
				t.Errorf("endpoints = %+v, want three from ADD", e)
			}

			runInstaller(t, r.Node, "once", "--plugin", lab.Build(t, lab.Latch))
			held := lab.Hold(t, client, server, lab.IPv4, lab.TCP(7000))
			must.NoError(t, r.cni.GetStatusNetworkList(t.Context(), r.network(t)))
			r.Kill()
			r.remove(t)
			must.NoError(t, held.Alive())
			lab.Expect(t, lab.Allow(server, untrusted, both(7000)...))
			must.NoError(t, errors.Join(r.stop(client), r.stop(server), r.stop(untrusted), r.stop(r.start(t, "late", "none"))))

			if now, err := os.ReadFile(file); err != nil || string(now) != string(text) {
				t.Errorf("the configuration is %s (error %v), want %s", now, err, text)
			}
			for dir, want := range map[string]string{r.Dir + "/net.d": name, r.Dir + "/bin": "host-local ptp", r.BPFDir: pins} {
				if got := names(t, dir); got != want {
					t.Errorf("%s holds %q, want %q", dir, got, want)
				}
			}
			if _, err := os.Stat(r.RunDir); err == nil {
				t.Errorf("the run directory stays, with %q", names(t, r.RunDir))
			}
		})
	}
}

func TestFirstInstallWaitsForTheDaemonAndLaterOnesDoNot(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	r, file, text := newRuntime(t, l, "10-ptp.conflist")
	dirs := []string{"--conf-dir", r.Dir + "/net.d", "--bin-dir", r.Dir + "/bin", "--run-dir", r.RunDir, "--plugin", lab.Build(t, lab.Latch)}
	keep := func() *lab.Process {
		return l.Spawn(r, exec.Command(lab.Build(t, installer), append([]string{"keep"}, dirs...)...))
	}
	chained := func() error {
		if out := r.Exec(lab.Build(t, installer), append([]string{"check"}, dirs...)...); out.Code != 0 {
			return errors.New(out.String())
		}
		return nil
	}

	keeper := keep()
	must.Eventually(t, func() error {
		if !strings.Contains(keeper.Log(), "waiting for latchd") {
			return fmt.Errorf("log: %s", keeper.Log())
		}
		return nil
	})
	must.NoError(t, r.stop(r.start(t, "early", "none")))
	r.Start()
	must.Eventually(t, chained)

	// Neither stopping unchains, and after a reboot pods wait for the daemon.
	must.NoError(t, keeper.End(syscall.SIGTERM))
	r.Stop()
	must.NoError(t, chained())
	must.NoError(t, os.WriteFile(file, text, 0o644))
	keep()
	must.Eventually(t, chained)
}
