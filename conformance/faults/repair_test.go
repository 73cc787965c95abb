package faults_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/api"
	cniv1 "github.com/latch-policy/latch/api/cni/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// awaitChecks waits for so many of the periodic checks, each of which writes a deleted record again.
func (r *rig) awaitChecks(count int) {
	r.t.Helper()
	path, _ := r.recordOf("untrusted")
	for range count + 1 {
		must.NoError(r.t, os.Remove(path))
		must.Eventually(r.t, func() error { _, err := os.Stat(path); return err })
	}
}

func empty(t *testing.T, dir string) {
	t.Helper()
	for _, e := range must.Get(os.ReadDir(dir)) {
		// The daemon may be filling it again already, and a BPF file system has files of its own.
		if err := os.RemoveAll(filepath.Join(dir, e.Name())); !errors.Is(err, unix.ENOTEMPTY) && !errors.Is(err, unix.EPERM) {
			must.NoError(t, err)
		}
	}
}

func TestDeletedPinsOpenNothingAndComeBack(t *testing.T) {
	r := newRig(t)
	pins := must.Get(filepath.Glob(r.BPFDir + "/v1/*/*"))
	for round := range 3 {
		repairs := r.Status().Repairs
		empty(t, r.BPFDir)
		must.NoError(t, r.AddPod(spec(fmt.Sprint("server-", round))).Delete())
		must.Become(t, "every pin was back", func() bool {
			return slices.Equal(must.Get(filepath.Glob(r.BPFDir+"/v1/*/*")), pins) && r.Status().Repairs > repairs
		})
	}
	r.Kill()
	r.traffic.Flow(t)
	r.Start()
	r.expectRecovery()
}

func TestAnEmptiedRunDirectoryIsRebuilt(t *testing.T) {
	r := newRig(t)
	for _, wipe := range []func(){func() { empty(t, r.RunDir) }, func() { must.NoError(t, os.Rename(r.RunDir, r.RunDir+".gone")) }} {
		wipe()
		must.NoError(t, r.AddPod(spec("server-2")).Delete())
		must.Become(t, "latchctl got through", func() bool { return r.Ctl("status").Code == 0 })
		r.awaitHealth()
	}
	r.awaitLog("listening again")
	r.expectRefusal(r.RunDir, r.BPFDir+"/other", "lock "+r.RunDir)
	r.Restart()
	for _, e := range r.Endpoints() {
		if e.Adopted || e.ContainerID == "" {
			t.Errorf("the record was lost of %+v", e)
		}
	}

	r.traffic.Stop(t)
	r.Subcommand("disable")
	empty(t, r.RunDir)
	must.Eventually(t, func() error { _, err := os.Stat(api.DisabledFile(r.RunDir)); return err })
}

func (r *rig) awaitProbes(pass bool) {
	r.t.Helper()
	must.Eventually(r.t, func() error {
		for _, path := range []string{"/healthz", "/readyz"} {
			if page := r.page(path); (page == "ok\n") != pass {
				return fmt.Errorf("%s says %q", path, page)
			}
		}
		return nil
	})
}

func TestADaemonThatCannotEnforceOrServeFailsItsProbes(t *testing.T) {
	r := newRig(t, metricsFlag)
	// A file where the directory should be stands for one that cannot be made again.
	r.awaitProbes(true)
	must.NoError(t, os.Symlink("/dev/null", r.RunDir+".file"))
	must.NoError(t, unix.Renameat2(unix.AT_FDCWD, r.RunDir, unix.AT_FDCWD, r.RunDir+".file", unix.RENAME_EXCHANGE))
	r.awaitProbes(false)
	r.awaitLog("make the run directory")
	must.NoError(t, os.Remove(r.RunDir))
	r.awaitProbes(true)

	links := r.BPFDir + "/v1/links"
	must.NoError(t, unix.Mount("tmpfs", links, "tmpfs", 0, ""))
	r.awaitProbes(false)
	if out := r.Ctl("status"); out.Code == 0 || !strings.Contains(out.Stdout, "pins: ") {
		t.Errorf("without its pins: %s", out)
	}
	if page := r.page("/livez"); page != "ok\n" {
		t.Errorf("a restart would open every pod, but /livez says %q", page)
	}
	late := r.unchained("server-2")
	must.NoError(t, late.Publish())
	must.Eventually(t, func() error { return lab.Verify(lab.Deny(r.untrusted, late, lab.UDP(7002))) })
	must.NoError(t, unix.Unmount(links, 0))
	r.awaitProbes(true)
	r.awaitHealth("server-2")

	endpoints, _ := r.pinnedMap("endpoints")
	must.NoError(t, endpoints.Freeze())
	r.lab.Apply("more.yaml", lab.NetworkPolicy("more", "podSelector: {matchLabels: {app: untrusted}}"))
	r.awaitProbes(false)
	r.awaitState(r.untrusted, "Degraded", "PolicyOutdated")
	if page := r.page("/livez"); page == "ok\n" {
		t.Error("/livez passes while no policy can be written")
	}
	r.traffic.Flow(t)
	r.traffic.Stop(t)
}

func TestADeletedEndpointEntryIsWrittenAgain(t *testing.T) {
	r := newRig(t)
	pod := r.AddPod(spec("server-2"))
	endpoints, _ := r.pinnedMap("endpoints")
	must.NoError(t, endpoints.Delete(uint32(pod.HostVeth().Attrs().Index)))
	r.awaitHealth("server-2")
	lab.Expect(t, lab.Allow(r.client, pod, open...), lab.Deny(r.untrusted, pod, open...))
	r.expectRecovery("server-2")
}

// fillHooks attaches other programs to some sides of a pod's veth until tcx takes no more.
func (r *rig) fillHooks(pod *lab.Pod, sides ...ebpf.AttachType) (remove func()) {
	r.t.Helper()
	const next = -1
	index := pod.HostVeth().Attrs().Index
	var links []link.Link
	remove = sync.OnceFunc(func() {
		for _, l := range links {
			l.Close()
		}
	})
	r.t.Cleanup(remove)
	for _, side := range sides {
		for full := false; !full; {
			program := must.Get(ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SchedCLS, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, next), asm.Return()}}))
			err := r.Do(func() error {
				l, err := link.AttachTCX(link.TCXOptions{Interface: index, Program: program, Attach: side})
				if err == nil {
					links = append(links, l)
				}
				return err
			})
			program.Close()
			full = errors.Is(err, unix.ERANGE)
			if !full {
				must.NoError(r.t, err)
			}
		}
	}
	return remove
}

func TestAVethThatTakesNoHookIsEnforcedByAddressAndDelaysNoOther(t *testing.T) {
	t.Parallel()
	for name, sides := range map[string][]ebpf.AttachType{
		"from the pod": {ebpf.AttachTCXIngress}, "to the pod": {ebpf.AttachTCXEgress}, "both": {ebpf.AttachTCXIngress, ebpf.AttachTCXEgress},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "--tc-hook=tcx")
			pod := r.unchained("client-2")
			r.lab.Apply("closed.yaml", lab.NetworkPolicy("closed", "podSelector: {matchLabels: {app: client}}"))
			remove := r.fillHooks(pod, sides...)
			held := lab.Hold(t, pod, r.untrusted, lab.IPv4, heldOpen[0])
			must.NoError(t, pod.Publish())
			r.awaitState(pod, "Unenforced", "HookMissing")
			r.awaitProblem("hooks: pod default/client-2")
			enforced := []lab.Expectation{lab.Allow(pod, r.server, open...), lab.Deny(pod, r.untrusted, open...), lab.Deny(r.untrusted, pod, open...)}
			lab.Expect(t, enforced...)
			lab.ExpectCut(t, r.untrusted, held)
			must.NoError(t, r.AddPod(spec("server-2")).Delete())

			held = lab.Hold(t, pod, r.server, lab.IPv4, heldOpen[0])
			remove()
			r.awaitState(pod, "Enforced", "")
			lab.Expect(t, enforced...)
			lab.ExpectAlive(t, held)
			r.lab.Remove("closed.yaml")
			r.expectRecovery("client-2")
		})
	}
}

func TestAPodWithVeryManyAddressesIsAdoptedWithAFew(t *testing.T) {
	r := newRig(t)
	pod := r.unchained("server-2")
	must.NoError(t, pod.Link("eth0", func(l netlink.Link) (err error) {
		for n := range 1000 {
			err = errors.Join(err, netlink.AddrAdd(l, must.Get(netlink.ParseAddr(fmt.Sprintf("198.18.%d.%d/32", n/250, n%250)))))
		}
		return err
	}))
	must.NoError(t, pod.Publish())
	r.awaitState(pod, "Enforced", "")
	lab.Expect(t, lab.Allow(r.client, pod, open...), lab.Deny(r.untrusted, pod, open...))
	if _, record := r.recordOf("server-2"); strings.Count(string(record), "198.18.") > 256 {
		t.Errorf("its record has %d bytes", len(record))
	}
}

func TestSeedingThatFailsIsTriedAgainAndLeavesNothingOpen(t *testing.T) {
	r := newRig(t, "--tc-hook=clsact")
	pod := r.unchained("server-2")
	outside := r.lab.AddOutside("198.51.100.1")
	held := lab.Hold(t, pod, outside, lab.IPv4, heldOpen[0])
	// Adoption can then see the pod's interfaces, but not its sockets.
	mounted, hidden := pod.NetNS, filepath.Join(r.lab.Dir, "netns")
	move := func(from, to string) {
		must.NoError(t, errors.Join(os.WriteFile(to, nil, 0o600), unix.Mount(from, to, "", unix.MS_BIND, ""), unix.Unmount(from, unix.MNT_DETACH)))
		pod.NetNS = to
	}
	move(mounted, hidden)
	must.NoError(t, pod.Publish())
	r.awaitState(pod, "Degraded", "ConnectionsUnknown")
	lab.Expect(t, lab.Allow(r.client, pod, open...), lab.Deny(r.untrusted, pod, open...))
	r.Restart()
	r.awaitState(pod, "Degraded", "ConnectionsUnknown")

	// A lost hook does not wait for the next try.
	r.awaitChecks(17)
	qdisc := &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: pod.HostVeth().Attrs().Index, Parent: netlink.HANDLE_CLSACT}}
	must.NoError(t, r.Do(func() error { return netlink.QdiscDel(qdisc) }))
	r.awaitChecks(6)
	lab.Expect(t, lab.Deny(r.untrusted, pod, lab.UDP(7002)))

	move(hidden, mounted)
	r.awaitState(pod, "Enforced", "")
	lab.ExpectAlive(t, held)
	r.expectRecovery("server-2")
}

func TestAPodThatOutlivesItsDelIsClosed(t *testing.T) {
	t.Parallel()
	for _, hook := range []string{"tcx", "clsact"} {
		t.Run(hook, func(t *testing.T) {
			r := newRig(t, "--tc-hook="+hook)
			outside := r.lab.AddOutside("198.51.100.1")
			deleted, collected := r.unchained("client-deleted"), r.unchained("client-collected")
			for _, pod := range []*lab.Pod{deleted, collected} {
				must.NoError(t, r.add(t.Context(), pod))
				r.traffic.ForbidVia(t, lab.Deny(pod, outside, lab.UDP(7002)))
			}
			r.traffic.Flow(t)
			_, err := r.cni().Del(t.Context(), &cniv1.DelRequest{Network: lab.NetworkName, Attachment: attachment(deleted)})
			must.NoError(t, err)
			valid := []*cniv1.Attachment{attachment(r.client), attachment(r.server), attachment(r.untrusted)}
			_, err = r.cni().GC(t.Context(), &cniv1.GCRequest{Network: lab.NetworkName, ValidAttachments: valid})
			must.NoError(t, err)
			r.awaitChecks(2)
			r.Restart()
			for _, pod := range []*lab.Pod{deleted, collected} {
				lab.Expect(t, lab.Deny(pod, outside, open...), lab.Deny(outside, pod, open...))
			}

			r.traffic.Stop(t)
			must.NoError(t, errors.Join(deleted.Link("eth0", netlink.LinkDel), collected.Link("eth0", netlink.LinkDel)))
			must.Become(t, "their pins were gone", func() bool { return len(must.Get(filepath.Glob(r.BPFDir+"/v1/links/*-pod-*"))) <= 6 })
		})
	}
}
