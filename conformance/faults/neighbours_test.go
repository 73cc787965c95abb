package faults_test

import (
	"crypto/sha512"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// What another agent's program returns for every packet.
const (
	endsTheChain = netlink.TC_ACT_OK
	passesOn     = netlink.TC_ACT_UNSPEC
)

// An intruder is another agent's program, which takes the first place of one kind of hook on a pod's veth.
type intruder struct {
	name, hook string
	fromPod    bool
	action     netlink.TcAct
}

func (r *rig) intrude(pod *lab.Pod, i intruder) (remove func()) {
	r.t.Helper()
	index := pod.HostVeth().Attrs().Index
	program := must.Get(ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: i.name, Type: ebpf.SchedCLS, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, int32(i.action)), asm.Return()},
	}))
	defer program.Close()
	attach, parent := ebpf.AttachTCXEgress, uint32(netlink.HANDLE_MIN_EGRESS)
	if i.fromPod {
		attach, parent = ebpf.AttachTCXIngress, netlink.HANDLE_MIN_INGRESS
	}
	if i.hook == "tcx" {
		var l link.Link
		must.NoError(r.t, r.Do(func() (err error) {
			l, err = link.AttachTCX(link.TCXOptions{Interface: index, Program: program, Attach: attach, Anchor: link.Head()})
			return err
		}))
		r.t.Cleanup(func() { l.Close() })
		return func() { must.NoError(r.t, l.Close()) }
	}
	// As AWS's agent attaches.
	attrs := netlink.FilterAttrs{LinkIndex: index, Parent: parent, Priority: 1, Handle: 1, Protocol: unix.ETH_P_ALL}
	must.NoError(r.t, r.Do(func() error {
		if err := netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: ingressQdisc(index)}); err != nil && !errors.Is(err, unix.EEXIST) {
			return err
		}
		return netlink.FilterAdd(&netlink.BpfFilter{FilterAttrs: attrs, Fd: program.FD(), Name: i.name, DirectAction: true})
	}))
	return func() {
		must.NoError(r.t, r.Do(func() error { return netlink.FilterDel(&netlink.BpfFilter{FilterAttrs: attrs, Fd: -1}) }))
	}
}

func ingressQdisc(index int) netlink.QdiscAttrs {
	return netlink.QdiscAttrs{LinkIndex: index, Parent: netlink.HANDLE_INGRESS, Handle: netlink.MakeHandle(0xffff, 0)}
}

func (r *rig) awaitRepairs(count lab.Count) {
	r.t.Helper()
	must.Become(r.t, fmt.Sprint(count, " repairs were reported"), func() bool { return r.Status().Repairs >= count })
}

// onEachTCHook runs a test with Latch on each kind of hook.
func onEachTCHook(t *testing.T, test func(t *testing.T, r *rig, hook string), flags ...string) {
	t.Parallel()
	for _, hook := range []string{"tcx", "clsact"} {
		t.Run(hook, func(t *testing.T) { test(t, newRig(t, append([]string{"--tc-hook=" + hook}, flags...)...), hook) })
	}
}

func TestLatchGoesFirstAgainWithoutWaitingForACheck(t *testing.T) {
	onEachTCHook(t, func(t *testing.T, r *rig, hook string) {
		client, server := r.AddPod(spec("client-2")), r.AddPod(spec("server-2"))
		enforced := []lab.Expectation{lab.Allow(client, server, open...), lab.Deny(client, r.untrusted, open...), lab.Deny(r.untrusted, server, open...)}
		began := time.Now()
		r.intrude(server, intruder{"other_agent", hook, false, endsTheChain})
		r.awaitLog("other_agent on packets to the pod runs before Latch")
		t.Logf("Latch was first again after %s", time.Since(began))
		r.intrude(client, intruder{"other_agent", hook, true, endsTheChain})
		r.awaitLog("other_agent on packets from the pod runs before Latch")
		lab.Expect(t, enforced...)

		// Behind a program that passes packets on, Latch still runs. So the rig's traffic must not notice the move.
		for _, fromPod := range []bool{true, false} {
			repairs := r.Status().Repairs
			r.intrude(r.client, intruder{"observer", hook, fromPod, passesOn})
			r.intrude(r.server, intruder{"observer", hook, fromPod, passesOn})
			r.awaitRepairs(repairs + 2)
		}
		r.awaitHealth("client-2", "server-2")

		r.Kill()
		late := r.intrude(server, intruder{"other_agent", hook, true, endsTheChain})
		r.Start()
		r.awaitRepairs(1)
		r.awaitState(server, "Enforced", "")
		lab.Expect(t, enforced...)
		late()
		r.expectRecovery("client-2", "server-2")
	}, "--check-interval=1h")
}

func TestLatchBacksOffFromAnAgentThatInsistsOnGoingFirst(t *testing.T) {
	onEachTCHook(t, func(t *testing.T, r *rig, hook string) {
		pod := r.AddPod(spec("server-2"))
		enforced := []lab.Expectation{lab.Allow(r.client, pod, open...), lab.Deny(r.untrusted, pod, open...)}
		rival := intruder{"rival", hook, false, endsTheChain}
		remove := r.intrude(pod, rival)
		// The rival answers each repair at once, so the waits soon outlast its answers.
		const repaired, waiting = "repaired a lost hook", "rival on packets to the pod runs before Latch; that keeps happening"
		seen := 0
		for ; ; seen++ {
			must.Become(t, "Latch repaired or backed off", func() bool {
				log := r.Daemon.Log()
				return strings.Count(log, repaired) > seen || strings.Contains(log, waiting)
			})
			if strings.Contains(r.Daemon.Log(), waiting) {
				break
			}
			if seen == 10 {
				t.Fatal("Latch never backed off")
			}
			remove()
			remove = r.intrude(pod, rival)
		}
		t.Logf("Latch backed off after %d repairs", seen)
		r.awaitState(pod, "Enforced", "")
		lab.Expect(t, enforced...)
		r.expectRecovery("server-2")
	})
}

func TestATCXProgramBeforeLatchsFiltersIsNamed(t *testing.T) {
	r := newRig(t, "--tc-hook=clsact")
	pod, outside := r.AddPod(spec("client-2")), r.lab.AddOutside("198.51.100.1")
	r.lab.Apply("closed.yaml", lab.NetworkPolicy("closed", "podSelector: {matchLabels: {app: client}}"))
	held := lab.Hold(t, pod, r.server, lab.IPv4, heldOpen[0])
	for _, fromPod := range []bool{true, false} {
		remove := r.intrude(pod, intruder{"other_agent", "tcx", fromPod, endsTheChain})
		if line := lineWith(r.Ctl("status").Stdout, "client-2"); !strings.HasPrefix(line, "Unenforced") || !strings.Contains(line, "other_agent") {
			t.Errorf("at once, status says %q", line)
		}
		r.awaitProblem("use --tc-hook=auto")
		lab.Expect(t, lab.Allow(pod, r.server, open...), lab.Deny(pod, outside, open...).Over(lab.IPv4), lab.Deny(r.untrusted, pod, open...))
		remove()
		r.awaitState(pod, "Enforced", "")
		lab.ExpectAlive(t, held)
	}
	r.lab.Remove("closed.yaml")
	r.expectRecovery("client-2")
}

func TestFiltersBehindLatchsTCXProgramsMatterOnlyIfTheyForward(t *testing.T) {
	r := newRig(t, "--tc-hook=tcx", "--check-interval=1h")
	// Not the rig's pods: a veth stops for an instant when it gets a qdisc.
	client, server := r.AddPod(spec("client-2")), r.AddPod(spec("server-2"))
	r.intrude(client, intruder{"other_agent", "clsact", true, endsTheChain})
	r.intrude(server, intruder{"other_agent", "clsact", false, endsTheChain})
	r.awaitHealth("client-2", "server-2")
	lab.Expect(t, lab.Allow(client, server, open...), lab.Deny(client, r.untrusted, open...), lab.Deny(r.untrusted, server, open...))
	r.awaitState(client, "Enforced", "")

	r.intrude(client, intruder{"calico_tc_main", "clsact", false, passesOn})
	r.intrude(server, intruder{"cali_tc_preambl", "tcx", true, passesOn})
	r.awaitState(client, "Unenforced", "calico_tc_main")
	r.awaitState(server, "Unenforced", "Calico's eBPF data plane (program cali_tc_preambl)")
	r.traffic.Stop(t)
}

// limitAsCalico sets a pod's bandwidth limits in Felix's order, and stops at the first failure as that does.
func (r *rig) limitAsCalico(pod *lab.Pod) (ifb netlink.Link, _ error) {
	veth := pod.HostVeth().Attrs()
	attrs := netlink.NewLinkAttrs()
	attrs.Name = fmt.Sprintf("bwcali%x", sha512.Sum512([]byte(veth.Name)))[:15]
	ifb = &netlink.Ifb{LinkAttrs: attrs}
	limit := func(index int) error {
		root := netlink.QdiscAttrs{LinkIndex: index, Parent: netlink.HANDLE_ROOT, Handle: netlink.MakeHandle(1, 0)}
		return netlink.QdiscAdd(&netlink.Tbf{QdiscAttrs: root, Rate: 1 << 24, Limit: 1 << 20, Buffer: 1 << 20})
	}
	return ifb, r.Do(func() error {
		if err := errors.Join(limit(veth.Index), netlink.LinkAdd(ifb), netlink.LinkSetUp(ifb)); err != nil {
			return err
		}
		if err := netlink.QdiscAdd(&netlink.Ingress{QdiscAttrs: ingressQdisc(veth.Index)}); err != nil {
			return err
		}
		return errors.Join(limit(ifb.Attrs().Index), netlink.FilterReplace(&netlink.U32{
			FilterAttrs: netlink.FilterAttrs{LinkIndex: veth.Index, Parent: netlink.MakeHandle(0xffff, 0), Priority: 1, Protocol: unix.ETH_P_ALL},
			ClassId:     netlink.MakeHandle(1, 1), Actions: []netlink.Action{netlink.NewMirredAction(ifb.Attrs().Index)},
		}))
	})
}

func TestBesideCalicosBandwidthLimits(t *testing.T) {
	onEachTCHook(t, func(t *testing.T, r *rig, hook string) {
		expectEnforced := func(pod *lab.Pod) {
			t.Helper()
			r.awaitState(pod, "Enforced", "")
			lab.Expect(t, lab.Allow(pod, r.server, open...), lab.Deny(pod, r.untrusted, open...))
		}
		expectShaped := func(pod *lab.Pod, ifb netlink.Link) {
			t.Helper()
			r.awaitHealth(pod.Object.Name)
			expectEnforced(pod)
			must.NoError(t, r.Link(ifb.Attrs().Name, func(ifb netlink.Link) error {
				if ifb.Attrs().Statistics.RxPackets < 4 {
					return errors.New("the pod's packets went round its limit")
				}
				return nil
			}))
		}

		pod := r.unchained("client-2")
		ifb, err := r.limitAsCalico(pod)
		must.NoError(t, errors.Join(err, r.add(t.Context(), pod)))
		expectShaped(pod, ifb)

		// Felix lifts a limit by deleting the device, and then the ingress qdisc if it finds one.
		index, name := pod.HostVeth().Attrs().Index, pod.HostVeth().Attrs().Name
		must.NoError(t, r.Do(func() error { return netlink.LinkDel(ifb) }))
		if hook == "tcx" {
			must.NoError(t, r.Do(func() error { return netlink.QdiscDel(&netlink.Ingress{QdiscAttrs: ingressQdisc(index)}) }))
		}
		must.Eventually(t, func() error {
			return r.Link(name, func(veth netlink.Link) error {
				filters, err := netlink.FilterList(veth, netlink.HANDLE_MIN_INGRESS)
				if slices.ContainsFunc(filters, func(f netlink.Filter) bool { return f.Type() == "u32" }) {
					return errors.New("a filter still redirects to the deleted device")
				}
				return err
			})
		})
		expectEnforced(pod)
		must.NoError(t, pod.Delete())

		pod = r.AddPod(spec("client-3"))
		ifb, err = r.limitAsCalico(pod)
		if hook == "tcx" {
			must.NoError(t, err)
			expectShaped(pod, ifb)
			return
		}
		expectError(t, err, "file exists")
		r.awaitProblem("pod default/client-3: its policy is enforced, but not Calico's egress bandwidth limit")
		expectEnforced(pod)
	})
}
