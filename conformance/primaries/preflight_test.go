package primaries_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// inMemory is what the preflight rightly says of every lab's directory.
const inMemory = "primary warning: net.d is in memory"

// newBareNode has ptp, one pod, and nothing of Latch's.
func newBareNode(t *testing.T) (r runtime, l *lab.Lab, pod *lab.Pod) {
	t.Helper()
	t.Parallel()
	l = lab.New(t)
	l.Write("policies.yaml", policies)
	r, _, _ = newRuntime(t, l, "10-ptp.conflist")
	pod = r.start(t, "server", "server")
	must.NoError(t, pod.Publish())
	return r, l, pod
}

func (r runtime) preflight(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	lab.Build(t, lab.Latchd)
	lab.Build(t, installer)
	own := []string{"preflight", "--run-dir", r.RunDir, "--conf-dir", r.Dir + "/net.d", "--bin-dir", r.Dir + "/bin", "--node-name", r.Name, "--manifests", r.ManifestDir}
	if !slices.Contains(args, "--") {
		args = append(args, "--")
	}
	return exec.Command(lab.Build(t, lab.Latchctl), slices.Concat(own, args, []string{"--netns-dirs", r.NetNSDir})...)
}

// expectFindings wants just these, each written as "CHECK LEVEL: WORDS", and each with a remedy.
func (r runtime) expectFindings(t *testing.T, cmd *exec.Cmd, code int, want ...string) {
	t.Helper()
	cmd.Args = slices.Insert(cmd.Args, slices.Index(cmd.Args, "preflight")+1, "-o", "json")
	out := r.ExecCmd(cmd)
	var report struct {
		Enforceable bool
		Findings    []struct{ Check, Level, Message, Remedy string }
	}
	if err := json.Unmarshal([]byte(out.Stdout), &report); err != nil || out.Code != code || report.Enforceable != (code == 0) || len(report.Findings) != len(want) {
		t.Fatalf("got %s\nwant exit %d and %q", out, code, want)
	}
	for _, finding := range want {
		kind, words, _ := strings.Cut(finding, ": ")
		found := false
		for _, f := range report.Findings {
			found = found || f.Check+" "+f.Level == kind && strings.Contains(f.Message, words) && f.Remedy != ""
		}
		if !found {
			t.Errorf("no finding %q in %s", finding, out)
		}
	}
}

// footprint lists the node's files, pins, interfaces, filters and rules.
func (r runtime) footprint(t *testing.T) (lines []string) {
	t.Helper()
	must.NoError(t, filepath.Walk(r.Dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil {
			lines = append(lines, fmt.Sprint(path, info.Size(), info.ModTime()))
		}
		return err
	}))
	must.NoError(t, r.Do(func() error {
		for _, link := range must.Get(netlink.LinkList()) {
			lines = append(lines, fmt.Sprint(link.Attrs().Name, len(must.Get(netlink.QdiscList(link)))))
		}
		lines = append(lines, fmt.Sprint(len(must.Get(new(nftables.Conn).ListTables())), len(must.Get(netlink.RuleList(netlink.FAMILY_ALL)))))
		return nil
	}))
	return lines
}

func TestPreflightPassesAGoodNodeAndChangesNothing(t *testing.T) {
	r, _, server := newBareNode(t)
	untrusted := r.start(t, "untrusted", "none")
	before := r.footprint(t)
	r.expectFindings(t, r.preflight(t, append([]string{"--"}, lab.OldHooks...)...), 0, inMemory)
	out := r.ExecCmd(r.preflight(t))
	for _, words := range []string{"on veths", "1 running", "Remedy: ", "Policy can be enforced on this node."} {
		if out.Code != 0 || !strings.Contains(out.Stdout, words) {
			t.Errorf("got %s, want %q", out, words)
		}
	}
	if after := r.footprint(t); !slices.Equal(after, before) {
		t.Errorf("the node had\n%q\nand has\n%q", before, after)
	}
	lab.Expect(t, lab.Allow(untrusted, server, lab.TCP(7000)))

	// Latch's own programs are no finding, and a running daemon is in nobody's way.
	r.Start()
	r.chainWithoutDropIn(t)
	r.expectFindings(t, r.preflight(t), 0, inMemory)
	lab.Expect(t, lab.Deny(untrusted, server, lab.TCP(7000)))
}

func TestPreflightTriesTheKernel(t *testing.T) {
	r, _, _ := newBareNode(t)
	r.expectFindings(t, r.preflight(t, "--", "--max-addresses=4000000000"), 1, inMemory, "kernel blocker: addresses")

	withoutTun := exec.Command("sh", append([]string{"-c", `mount -t tmpfs none /dev/net && exec "$@"`, "sh"}, r.preflight(t).Args...)...)
	withoutTun.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	r.expectFindings(t, withoutTun, 0, inMemory, "kernel warning: /dev/net/tun")

	// What cannot be checked is an error, and no finding.
	unprivileged := r.preflight(t)
	unprivileged.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	r.expectFindings(t, unprivileged, 2)
}

func TestPreflightReadsThePrimarysConfiguration(t *testing.T) {
	r, _, _ := newBareNode(t)
	file := r.Dir + "/net.d/10-ptp.conflist"
	clean := must.Get(os.ReadFile(file))
	must.NoError(t, os.Remove(file))
	r.expectFindings(t, r.preflight(t), 0, "primary warning: no CNI configuration yet")
	must.NoError(t, os.WriteFile(file, append([]byte("\ufeff"), clean...), 0o644))
	r.expectFindings(t, r.preflight(t), 1, "primary blocker: 10-ptp.conflist: starts with a byte order mark")

	must.NoError(t, os.WriteFile(file, clean, 0o644))
	multusNode{runtime: r, t: t}.startMultus()
	r.expectFindings(t, r.preflight(t, "--bin-dir", r.Dir), 1, inMemory, "primary unenforced: Multus", `primary warning: lacks the plugin "ptp"`)
	// Only a blocker holds an installation back.
	succeed(t, r.ExecCmd(r.preflight(t, "--installing")))

	must.NoError(t, os.WriteFile(file, []byte(strings.Replace(string(clean), `"ptp"`, `"cilium-cni"`, 1)), 0o644))
	if out := r.ExecCmd(r.preflight(t, "--installing")); out.Code != 1 || !strings.Contains(out.Stdout, `"cilium-cni"`) {
		t.Errorf("got %s", out)
	}
	r.expectNoInstall(t, `"cilium-cni"`)
	must.NoError(t, os.WriteFile(r.Dir+"/bin/latch", nil, 0o755))
	succeed(t, r.ExecCmd(r.preflight(t, "--installing")))
}

func (r runtime) expectNoInstall(t *testing.T, words string) {
	t.Helper()
	before := r.footprint(t)
	out := r.Exec(lab.Build(t, installer), "once", "--conf-dir", r.Dir+"/net.d", "--bin-dir", r.Dir+"/bin", "--plugin", lab.Build(t, lab.Latch))
	if out.Code != 1 || !strings.Contains(out.Stderr, words) || !slices.Equal(r.footprint(t), before) {
		t.Errorf("latch-install once: %s; want %q, and no change", out, words)
	}
}

func TestPreflightReadsTheRuntimesConfiguration(t *testing.T) {
	r, l, _ := newBareNode(t)
	// The preflight reads only a process's name, its flags and its files.
	pretend := func(name, config string) *lab.Process {
		syscall.ForkLock.RLock()
		err := errors.Join(os.WriteFile(r.Dir+"/"+name, []byte("#!/bin/sh\nread line\n"), 0o755), os.WriteFile(r.Dir+"/config.toml", []byte(config), 0o644))
		syscall.ForkLock.RUnlock()
		must.NoError(t, err)
		cmd := exec.Command(r.Dir+"/"+name, "--config", r.Dir+"/config.toml")
		must.Get(cmd.StdinPipe())
		return l.Spawn(r, cmd)
	}
	const cni = "[plugins.'io.containerd.cri.v1.runtime'.cni]\n"
	must.NoError(t, os.WriteFile(r.Dir+"/more.toml", []byte(cni+"max_conf_num = 2\n"), 0o644))
	containerd := pretend("containerd", fmt.Sprintf("imports = ['mo*.toml']\n%sconf_dir = '%s/net.d'\nmax_conf_num = 1\n", cni, r.Dir))
	r.expectFindings(t, r.preflight(t), 1, inMemory, "runtime blocker: max_conf_num is 2")
	r.expectNoInstall(t, "Set max_conf_num = 1")
	must.NoError(t, os.WriteFile(r.Dir+"/more.toml", []byte(cni+"conf_dir = '/elsewhere'\n"), 0o644))
	r.expectFindings(t, r.preflight(t), 1, inMemory, "runtime unenforced: containerd reads /elsewhere")
	_ = containerd.End(syscall.SIGKILL)

	pretend("crio", fmt.Sprintf("[crio.network]\nnetwork_dir = '%s/net.d/'\ncni_default_network = 'other'\n", r.Dir))
	r.expectFindings(t, r.preflight(t), 1, inMemory, `runtime blocker: cni_default_network is "other"`)
}

// addFilter puts a program of that name, which lets every packet go on, on one of the node's interfaces.
func (r runtime) addFilter(t *testing.T, device, name string) {
	t.Helper()
	program := must.Get(ebpf.NewProgram(&ebpf.ProgramSpec{Name: name, Type: ebpf.SchedCLS, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, -1), asm.Return()}}))
	defer program.Close()
	must.NoError(t, r.Link(device, func(link netlink.Link) error {
		index := link.Attrs().Index
		_ = netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Parent: netlink.HANDLE_CLSACT}}) // it may have one
		return netlink.FilterAdd(&netlink.BpfFilter{
			FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Parent: netlink.HANDLE_MIN_INGRESS, Protocol: unix.ETH_P_ALL},
			Fd:          program.FD(), DirectAction: true,
		})
	}))
}

func TestPreflightFindsOtherAgentsAndPrograms(t *testing.T) {
	r, _, pod := newBareNode(t)
	must.NoError(t, r.Do(func() error {
		conn := &nftables.Conn{}
		for table, chain := range map[string]string{"filter": "KUBE-ROUTER-FORWARD", "kindnet-network-policies": "postrouting", "nat": "KUBE-SERVICES"} {
			conn.AddChain(&nftables.Chain{Name: chain, Table: conn.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: table})})
		}
		return conn.Flush()
	}))
	veth := pod.HostVeth().Attrs().Name
	r.addFilter(t, veth, "observer")
	r.addFilter(t, veth, "handle_egress")
	warnings := []string{
		inMemory, "agents warning: kube-router", "agents warning: kube-network-policies", "agents warning: AWS",
		"programs warning: observer is on " + veth,
	}
	r.expectFindings(t, r.preflight(t), 0, warnings...)

	// Calico's eBPF mode shows in no conflist, and on a new node on no pod.
	r.addFilter(t, "lo", "cali_tc_preambl")
	r.expectFindings(t, r.preflight(t), 1, append(warnings, "programs blocker: Calico's eBPF data plane")...)
}

func TestPreflightNamesThePodsThatWouldBeUnenforced(t *testing.T) {
	m := newMultusNode(t, true)
	m.Stop()
	const thick = "primary warning: not Latch's copy"
	for _, pod := range []*lab.Pod{m.podAsking("plain", "server", "none", ""), m.podAsking("asking", "server", networks, "infra/lan")} {
		must.NoError(t, m.run(t, pod).Publish())
	}
	bypassed := m.start(t, "bypassed", "server")
	must.NoError(t, errors.Join(bypassed.Publish(), lab.Veth(m.NewPod(lab.PodSpec{Name: "elsewhere"}), "port0", bypassed, "extra0")))
	m.expectFindings(t, m.preflight(t), 1, inMemory, thick,
		"pods unenforced: default/bypassed would be Unenforced: interface extra0",
		"pods unenforced: default/asking would be Unenforced: it asks Multus for the network infra/lan on net1, which Latch does not cover; a policy restricts it")
}

func TestPreflightStopsWhereNoPodHasAVeth(t *testing.T) {
	r, _, pod := newBareNode(t)
	// The primary's plugin has a name that Latch does not know, and makes a macvlan.
	ns := must.Get(os.Open(pod.NetNS))
	defer ns.Close()
	must.NoError(t, errors.Join(pod.Link("eth0", netlink.LinkDel), r.Link("eth0", func(uplink netlink.Link) error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.ParentIndex, attrs.Namespace = "eth1", uplink.Attrs().Index, netlink.NsFd(ns.Fd())
		return netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs})
	}), pod.AddAddr("eth1", netip.PrefixFrom(pod.Addrs[0], 32))))
	r.expectFindings(t, r.preflight(t), 1, inMemory, "pods unenforced: eth1 is a macvlan", "primary blocker: no running pod has a veth")
}
