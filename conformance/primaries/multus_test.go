package primaries_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const (
	multusPlugin  = "github.com/latch-policy/latch/conformance/primaries/multus"
	macvlanPlugin = "github.com/containernetworking/plugins/plugins/main/macvlan"

	networks       = "k8s.v1.cni.cncf.io/networks"
	defaultNetwork = "v1.multus-cni.io/default-network"
)

var multusFlags = []string{"--check-interval=100ms", "--networks-outside-policy=infra/storage,infra/lan"}

// multusNode has Multus in front of ptp, and the networks storage and other on bridges, and lan on a macvlan.
type multusNode struct {
	runtime
	t       *testing.T
	thick   bool
	primary string
	clean   []byte
}

func newMultusNode(t *testing.T, thick bool) multusNode {
	t.Parallel()
	l := lab.New(t)
	l.Write("policies.yaml", policies)
	r, file, text := newRuntime(t, l, "10-ptp.conflist")
	m := multusNode{r, t, thick, file, text}
	multus := lab.Build(t, multusPlugin)
	for name, program := range map[string]string{"multus": multus, "multus-shim": multus, "macvlan": lab.Build(t, macvlanPlugin), "bridge": lab.BinDir() + "/bridge"} {
		must.NoError(t, os.Symlink(program, r.Dir+"/bin/"+name))
	}
	m.define("storage", 1, lab.Plugin{"type": "bridge", "bridge": "storage0"})
	m.define("lan", 2, lab.Plugin{"type": "macvlan", "master": "eth0"})
	m.define("other", 3, lab.Plugin{"type": "bridge", "bridge": "other0"})
	m.startMultus()
	r.Start(multusFlags...)
	return m
}

// define makes the network infra/NAME, with the addresses 100.64.NUMBER.0/24.
func (m multusNode) define(name string, number int, plugins ...lab.Plugin) {
	plugins[0]["ipam"] = lab.Plugin{"type": "host-local", "dataDir": m.Dir + "/ipam", "subnet": fmt.Sprintf("100.64.%d.0/24", number)}
	text := must.Get(json.Marshal(lab.Plugin{"cniVersion": "1.0.0", "name": name, "plugins": plugins}))
	must.NoError(m.t, errors.Join(os.MkdirAll(m.Dir+"/networks/infra", 0o755), os.WriteFile(m.Dir+"/networks/infra/"+name, text, 0o644)))
}

func (m multusNode) file() string { return m.Dir + "/net.d/00-multus.conf" }

// startMultus writes Multus's file as its pod does, from the first file that is not its own.
func (m multusNode) startMultus() {
	files := must.Get(libcni.ConfFiles(m.Dir+"/net.d", []string{".conf", ".conflist"}))
	first := slices.DeleteFunc(files, func(file string) bool { return file == m.file() })[0]
	conf := lab.Plugin{
		"cniVersion": "1.0.0", "name": "multus-cni-network", "type": "multus",
		"cniDir": m.Dir + "/cache/multus", "podDir": m.ManifestDir, "networkDir": m.Dir + "/networks",
	}
	if m.thick {
		conf["type"], conf["clusterNetwork"] = "multus-shim", first
	} else {
		conf["delegates"] = []json.RawMessage{must.Get(os.ReadFile(first))}
	}
	must.NoError(m.t, os.WriteFile(m.file(), must.Get(json.Marshal(conf)), 0o644))
}

func (m multusNode) check() lab.Output {
	return m.Exec(lab.Build(m.t, installer), "check", "--conf-dir", m.Dir+"/net.d", "--bin-dir", m.Dir+"/bin", "--run-dir", m.RunDir, "--drop-in=false")
}

func (m multusNode) podAsking(name, role, annotation, value string) *lab.Pod {
	pod := m.NewPod(lab.PodSpec{Name: name, Labels: lab.Labels{"role": role}})
	pod.Object.Annotations = map[string]string{annotation: value}
	must.NoError(m.t, pod.WriteObject())
	return pod
}

func (m multusNode) expectRefusal(pod *lab.Pod, words string) {
	m.t.Helper()
	if err := m.add(m.t, m.network(m.t), pod); err == nil || !strings.Contains(err.Error(), words) {
		m.t.Errorf("%s: got %v, want a refusal with %q", pod.Name, err, words)
	}
}

func (m multusNode) awaitUnenforced(pod *lab.Pod, words string) {
	m.t.Helper()
	must.Eventually(m.t, func() error {
		status := m.Ctl("status").Stdout
		for line := range strings.Lines(status) {
			if strings.HasPrefix(line, "Unenforced:") && strings.Contains(line, pod.Name+" ") && strings.Contains(line, words) {
				return nil
			}
		}
		return fmt.Errorf("the status of %s lacks %q:\n%s", pod.Name, words, status)
	})
}

func addrOn(t *testing.T, pod *lab.Pod, name string) (addr netip.Addr) {
	t.Helper()
	must.NoError(t, pod.Link(name, func(link netlink.Link) error {
		addr = netip.MustParseAddr(must.Get(netlink.AddrList(link, netlink.FAMILY_V4))[0].IP.String())
		return nil
	}))
	return addr
}

func TestBehindMultusPodsStartEnforced(t *testing.T) {
	for name, thick := range map[string]bool{"thin": false, "thick": true} {
		t.Run(name, func(t *testing.T) {
			m := newMultusNode(t, thick)
			before := must.Get(os.ReadFile(m.file()))
			m.chainWithoutDropIn(t)
			if now := must.Get(os.ReadFile(m.file())); string(now) != string(before) {
				t.Errorf("Multus's file became %s", now)
			}
			if !thick {
				if out := m.check(); out.Code != 1 || !strings.Contains(out.Stderr, "restart Multus") {
					t.Errorf("before Multus's restart: %s", out)
				}
				m.startMultus()
			}
			succeed(t, m.check())
			client := m.start(t, "client", "client")

			// As at a reboot, with no installer yet.
			must.NoError(t, os.WriteFile(m.primary, m.clean, 0o644))
			m.startMultus()
			server, other := m.start(t, "server", "server"), m.start(t, "other", "server")
			lab.Expect(t, lab.Allow(client, server, both(7000)...), lab.Deny(server, other, both(7000)...), lab.Deny(server, client, both(7000)...))

			must.NoError(t, os.WriteFile(m.primary, withMTU(m.clean), 0o644))
			m.expectRefusal(m.NewPod(lab.PodSpec{Name: "early"}), "is out of date")
			m.chainWithoutDropIn(t)
			if !thick {
				if out := m.check(); out.Code != 1 || !strings.Contains(out.Stderr, "has the settings from before") {
					t.Errorf("after the primary's change: %s", out)
				}
				m.startMultus()
			}
			expectNewMTU(t, m.start(t, "renewed", "server"))

			// Multus stops a pod with the lists that started it.
			m.Kill()
			m.remove(t)
			must.NoError(t, m.Do(func() error { return m.cni.DelNetworkList(t.Context(), m.network(t), server.Runtime) }))
			must.NoError(t, os.RemoveAll(m.Dir+"/cache/multus"))
			m.remove(t)
			if _, err := os.Stat(m.Dir + "/bin/latch"); err == nil {
				t.Error("the plugin stays although no pod needs it")
			}
			lab.Expect(t, lab.Allow(other, m.start(t, "late", "server"), both(7000)...))
		})
	}
}

func TestAnIsolatedPodGetsOnlyTheNetworksOutsidePolicy(t *testing.T) {
	m := newMultusNode(t, true)
	m.chainWithoutDropIn(t)
	m.expectRefusal(m.podAsking("refused", "server", networks, "infra/storage,infra/other"), "the network infra/other on net2")
	if leases := must.Get(filepath.Glob(m.Dir + "/ipam/*/10*")); leases != nil {
		t.Errorf("the refused pod has the leases %q", leases)
	}

	// No policy selects the second pod.
	listed := m.run(t, m.podAsking("listed", "server", networks, "infra/storage,infra/lan"))
	open := m.run(t, m.podAsking("open", "none", networks, "infra/storage,infra/lan,infra/other"))
	if status := m.Ctl("status").Stdout; !strings.Contains(status, "2 Unenforced") {
		t.Errorf("right after ADD, the status is:\n%s", status)
	}
	expect := func() {
		t.Helper()
		m.awaitUnenforced(listed, "(OutsidePolicy): it has the network infra/storage on net1, which is listed as outside policy; it has the network infra/lan on net2")
		m.awaitUnenforced(open, "(OtherNetwork)")
		// Once the veth of the unlisted network has been adopted, the others would have been.
		must.Eventually(t, func() error {
			if e := m.Endpoints(); len(e[0].Interfaces) != 1 || len(e[1].Interfaces) != 2 {
				return fmt.Errorf("endpoints = %+v", e)
			}
			return nil
		})
		m.awaitUnenforced(open, "the network infra/other on net3, which Latch does not cover")
		lab.Expect(t, lab.Deny(open, listed, both(7000)...),
			lab.Allow(open, listed, both(7000)...).Via(0, addrOn(t, listed, "net1"), addrOn(t, listed, "net2")))
		// A runtime may end a pod whose CHECK fails.
		m.Chain = []lab.Plugin{m.LatchPlugin()}
		must.NoError(t, listed.Check())
	}
	expect()
	m.Restart(append(multusFlags, "--metrics-address=127.0.0.1:9847")...)
	expect()

	// The alert for Unenforced pods leaves this one out.
	var conn net.Conn
	must.NoError(t, m.Do(func() (err error) { conn, err = net.Dial("tcp", "127.0.0.1:9847"); return err }))
	defer conn.Close()
	must.Get(io.WriteString(conn, "GET /metrics HTTP/1.0\r\n\r\n"))
	if page := string(must.Get(io.ReadAll(conn))); !strings.Contains(page, "\nlatch_pods_outside_policy 1\n") {
		t.Errorf("the metrics are:\n%s", page)
	}
}

func TestAPodWithAnotherDefaultNetworkIsRefusedOrNamed(t *testing.T) {
	m := newMultusNode(t, false)
	m.chainWithoutDropIn(t)
	m.startMultus()
	m.define("chained", 4, lab.Plugin{"type": "ptp"}, m.LatchPlugin())
	m.expectRefusal(m.podAsking("refused", "server", defaultNetwork, "infra/chained"), "the default network infra/chained")

	// This list lacks Latch, so only the chart's admission policy can refuse the pod.
	pod := m.run(t, m.podAsking("unchained", "server", defaultNetwork, "infra/lan"))
	must.NoError(t, pod.Publish())
	m.awaitUnenforced(pod, "the default network infra/lan")
}
