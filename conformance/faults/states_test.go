package faults_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const metricsFlag = "--metrics-address=127.0.0.1:9847"

// awaitState waits until endpoints and status give a pod this state, for a cause with these words.
func (r *rig) awaitState(pod *lab.Pod, state, words string) {
	r.t.Helper()
	must.Eventually(r.t, func() error {
		row, line := lineWith(r.Ctl("endpoints").Stdout, pod.Name+" "), lineWith(r.Ctl("status").Stdout, " "+pod.Name+" ")
		if !strings.Contains(row, " "+state+" ") || !strings.Contains(row, words) {
			return fmt.Errorf("endpoints says %q, want %s with %q", row, state, words)
		}
		named := state == "Degraded" || state == "Unenforced"
		if named != strings.HasPrefix(line, state) || named && !strings.Contains(line, words) {
			return fmt.Errorf("status says %q of a pod that is %s", line, state)
		}
		return nil
	})
}

func lineWith(text, words string) string {
	for line := range strings.Lines(text) {
		if strings.Contains(line, words) && !strings.HasPrefix(line, "Problem:") {
			return line
		}
	}
	return ""
}

func (r *rig) page(path string) string {
	r.t.Helper()
	page, err := get(r.t, r.Host, netip.MustParseAddr("127.0.0.1"), path)
	must.NoError(r.t, err)
	return page
}

func (r *rig) expectMetric(line string) {
	r.t.Helper()
	if page := r.page("/metrics"); !strings.Contains(page, line+"\n") {
		r.t.Errorf("the metrics lack %q, and have %q", line, lineWith(page, strings.Fields(line)[0]))
	}
}

// addMacvlan gives a host an interface on the segment of one of the node's.
func (r *rig) addMacvlan(h *lab.Host, name, parent string) {
	r.t.Helper()
	ns, err := os.Open(h.NetNS)
	must.NoError(r.t, err)
	defer ns.Close()
	must.NoError(r.t, r.Link(parent, func(l netlink.Link) error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.ParentIndex, attrs.Namespace = name, l.Attrs().Index, netlink.NsFd(ns.Fd())
		return netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: netlink.MACVLAN_MODE_BRIDGE})
	}))
	must.NoError(r.t, h.Link(name, netlink.LinkSetUp))
}

func TestAPodGoesFromPendingToEnforcedAndBack(t *testing.T) {
	r := newRig(t, metricsFlag)
	pod := r.NewPod(spec("server-2"))
	r.awaitState(pod, "Pending", "NoSandbox")
	r.expectMetric(`latch_pods{state="Pending"} 1`)
	must.NoError(t, errors.Join(pod.Add(), pod.Publish()))
	r.awaitState(pod, "Enforced", "isolated")
	r.expectMetric(`latch_pods{state="Enforced"} 4`)

	// Its status still says that it runs, and that is no cause for alarm.
	must.NoError(t, pod.Del())
	r.awaitChecks(10)
	r.awaitState(pod, "Pending", "NoSandbox")
	pod.Update(func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded })
	r.expectMetric(`latch_pods{state="Pending"} 0`)
	r.expectRecovery()
}

func TestAddAdoptionAndTheCheckAgreeOnASecondInterface(t *testing.T) {
	r := newRig(t, metricsFlag)
	refused, adopted, changed := r.unchained("server-refused"), r.unchained("server-adopted"), r.AddPod(spec("server-changed"))
	for _, pod := range []*lab.Pod{refused, adopted, changed} {
		r.addMacvlan(pod.Host, "net1", "eth0")
	}
	const cause = "interface net1 is a macvlan"
	expectError(t, r.add(t.Context(), refused), cause)
	must.NoError(t, adopted.Publish())
	for _, pod := range []*lab.Pod{adopted, changed} {
		r.awaitState(pod, "Unenforced", cause)
		lab.Expect(t, lab.Allow(r.client, pod, open...), lab.Deny(r.untrusted, pod, open...))
	}
	r.expectMetric(`latch_pods{state="Unenforced"} 2`)
	expectError(t, changed.Check(), cause)
	r.awaitLog("pod=default/server-changed state=Unenforced")

	r.Restart()
	for _, pod := range []*lab.Pod{adopted, changed} {
		r.awaitState(pod, "Unenforced", cause)
		must.NoError(t, pod.Link("net1", netlink.LinkDel))
		r.awaitState(pod, "Enforced", "")
	}
	r.expectRecovery("server-adopted", "server-changed")
}

func TestAVethThatIsAddedLaterDoesNotWaitForThePeriodicCheck(t *testing.T) {
	r := newRig(t, "--check-interval=1h")
	pod, gateway := r.AddPod(spec("client-2")), netip.MustParsePrefix("100.64.0.1/24")
	must.NoError(t, lab.Veth(r, "second", pod, "eth1"))
	must.Become(t, "the veth is adopted", func() bool {
		return slices.ContainsFunc(r.Endpoints(), func(e lab.Endpoint) bool { return slices.Contains(e.Interfaces, "second") })
	})
	r.awaitState(pod, "Enforced", "")

	// Its address comes later still. Only a check finds that, and another veth starts one.
	addr := netip.MustParsePrefix("100.64.0.2/24")
	must.NoError(t, errors.Join(r.AddAddr("second", gateway), pod.AddAddr("eth1", addr), lab.Veth(r, "third", pod, "eth2")))
	must.Become(t, "the address is the pod's", func() bool {
		return slices.ContainsFunc(r.Endpoints(), func(e lab.Endpoint) bool { return slices.Contains(e.Addresses, addr.Addr()) })
	})
	lab.Expect(t, lab.Allow(r.Node, pod, open[1]).Via(0, addr.Addr()), lab.Deny(pod, r.Node, open[1]).Via(0, gateway.Addr()))
}

func TestContainersInsideAPodAreNoWayRound(t *testing.T) {
	r := newRig(t)
	pod, nested := r.AddPod(spec("server-2")), r.lab.NewHost("nested")
	bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "docker0"}}
	must.NoError(t, errors.Join(pod.Do(func() error { return netlink.LinkAdd(bridge) }), lab.Veth(pod, "port0", nested, "eth0"),
		pod.Link("port0", func(port netlink.Link) error { return netlink.LinkSetMaster(port, bridge) })))
	r.awaitChecks(2)
	r.awaitState(pod, "Enforced", "")

	must.NoError(t, lab.Veth(r.lab.Router, "bypass0", nested, "eth1"))
	r.awaitState(pod, "Unenforced", "interface port0")
}

// hideAddresses moves a pod's addresses off its veth, as gVisor and Kata do.
func (r *rig) hideAddresses(pod *lab.Pod) {
	t := r.t
	t.Helper()
	guest := r.lab.NewHost(pod.Name + " guest")
	guest.Addrs = pod.Addrs
	must.NoError(t, lab.Veth(pod, "tap0", guest, "eth0"))
	var addrs []netlink.Addr
	var routes []netlink.Route
	bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "br0", Flags: net.FlagUp}}
	must.NoError(t, pod.Link("eth0", func(eth0 netlink.Link) (err error) {
		addrs, routes = must.Get(netlink.AddrList(eth0, netlink.FAMILY_ALL)), must.Get(netlink.RouteList(eth0, netlink.FAMILY_ALL))
		for _, addr := range addrs {
			err = errors.Join(err, netlink.AddrDel(eth0, &addr))
		}
		// In hairpin mode the node's bridge reflects the guest's multicasts, from which this one would learn the wrong port.
		return errors.Join(err, netlink.LinkAdd(bridge), netlink.LinkSetMaster(eth0, bridge), netlink.LinkSetLearning(eth0, false),
			netlink.LinkSetMaster(must.Get(netlink.LinkByName("tap0")), bridge))
	}))
	must.NoError(t, guest.Link("eth0", func(eth0 netlink.Link) (err error) {
		for _, addr := range addrs {
			if addr.IP.IsGlobalUnicast() {
				err = errors.Join(err, netlink.AddrAdd(eth0, &netlink.Addr{IPNet: addr.IPNet, Flags: unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE}))
			}
		}
		for _, viaGateway := range []bool{false, true} {
			for _, route := range routes {
				if (route.Gw != nil) == viaGateway && !route.Dst.IP.IsLinkLocalUnicast() {
					err = errors.Join(err, netlink.RouteReplace(&netlink.Route{LinkIndex: eth0.Attrs().Index, Dst: route.Dst, Gw: route.Gw, Scope: route.Scope}))
				}
			}
		}
		return err
	}))
	guest.Name, pod.Host = pod.Name, guest
}

func TestAPodWhoseAddressIsOnNoInterfaceIsFoundByTheNodesRoutes(t *testing.T) {
	t.Parallel()
	for name, primary := range map[string]func(*lab.Node) []lab.Plugin{"routed": lab.PTP, "bridged": lab.Bridge} {
		t.Run(name, func(t *testing.T) {
			r := newIdleRigOn(t, primary).run()
			pod := r.unchained("server-2")
			r.hideAddresses(pod)
			lab.Expect(t, lab.Allow(r.untrusted, pod, open...))
			// A pod that has been quiet has no neighbour entry.
			must.NoError(t, r.Do(func() error {
				for _, n := range must.Get(netlink.NeighList(0, netlink.FAMILY_ALL)) {
					if addr, _ := netip.AddrFromSlice(n.IP); slices.Contains(pod.Addrs, addr.Unmap()) {
						return netlink.NeighDel(&n)
					}
				}
				return nil
			}))
			must.NoError(t, pod.Publish())
			r.awaitState(pod, "Enforced", "isolated")
			lab.Expect(t, lab.Allow(r.client, pod, open...), lab.Deny(r.untrusted, pod, open...), lab.Allow(pod, r.untrusted, open...))
			r.Restart()
			r.expectRecovery("server-2")
		})
	}
}

// withoutVeth starts a pod whose only interface is a macvlan, on a segment that the node routes for.
func (r *rig) withoutVeth(name string) *lab.Pod {
	r.t.Helper()
	pod := r.NewPod(spec(name))
	must.NoError(r.t, lab.Veth(r.Node, "segment", r.lab.NewHost("switch"), "port0"))
	r.addMacvlan(r.Host, "gateway", "segment")
	r.addMacvlan(pod.Host, "eth0", "segment")
	for _, cidr := range []string{"100.64.0.1/24", "fd00:64::1/64"} {
		gateway := netip.MustParsePrefix(cidr)
		addr := gateway.Addr().Next()
		pod.Addrs = append(pod.Addrs, addr)
		must.NoError(r.t, errors.Join(r.AddAddr("gateway", gateway), pod.AddAddr("eth0", netip.PrefixFrom(addr, gateway.Bits())),
			pod.AddRoute(netip.PrefixFrom(addr, 0).Masked(), gateway.Addr())))
	}
	return pod
}

func TestAPodWithoutAVethIsEnforcedWhereItCrossesTheNode(t *testing.T) {
	r := newRig(t)
	r.lab.Apply("quiet.yaml", lab.NetworkPolicy("quiet", `podSelector: {matchLabels: {quiet: "yes"}}, policyTypes: [Egress]`))
	pod := r.withoutVeth("server-2")
	lab.Expect(t, lab.Allow(r.untrusted, pod, open...))
	outbound, forbidden := lab.Hold(t, pod, r.untrusted, lab.IPv4, heldOpen[0]), lab.Hold(t, r.untrusted, pod, lab.IPv4, heldOpen[0])
	must.NoError(t, pod.Publish())

	r.awaitState(pod, "Unenforced", "interface eth0 is a macvlan")
	lab.ExpectAlive(t, outbound)
	lab.ExpectCut(t, pod, forbidden)
	r.Restart()
	lab.Expect(t, lab.Allow(r.client, pod, open...), lab.Deny(r.untrusted, pod, open...), lab.Allow(pod, r.untrusted, open...), lab.Allow(r.Node, pod, open...))
	pod.Relabel(lab.Labels{"app": "server", "quiet": "yes"})
	lab.Expect(t, lab.Allow(r.client, pod, open...), lab.Deny(pod, r.untrusted, open...))
	must.NoError(t, pod.RemoveObject())
	r.expectRecovery()
}

func TestARunningPodThatNothingShowsIsReportedAndTheUplinkSpared(t *testing.T) {
	r := newRig(t)
	outside, pod := r.lab.AddOutside("198.51.100.1"), r.NewPod(spec("server-2"))
	// Its address is on the link to the router, which is a veth too.
	pod.Addrs = []netip.Addr{r.Addr(lab.IPv4).Next()}
	must.NoError(t, pod.Publish())
	r.awaitState(pod, "Unenforced", "no veth leads to")
	lab.Expect(t, lab.Allow(outside, r.untrusted, open...), lab.Allow(r.untrusted, outside, open...))

	// An ADD knows better.
	must.NoError(t, errors.Join(pod.Add(), pod.Publish()))
	r.awaitState(pod, "Enforced", "")
	r.expectRecovery("server-2")
}

func TestEndpointsSaysWhatPacketsMeet(t *testing.T) {
	r := newRig(t)
	outside := r.lab.AddOutside("198.51.100.1")
	r.traffic.Stop(t)
	expectIngress := func(pod *lab.Pod, word string, isolated bool, seen ...lab.Expectation) {
		t.Helper()
		row := strings.Fields(lineWith(r.Ctl("endpoints").Stdout, pod.Name+" "))
		listed := r.Endpoints()[slices.IndexFunc(r.Endpoints(), func(e lab.Endpoint) bool { return e.Name == pod.Object.Name })]
		if row[4] != word || listed.IngressIsolated != isolated {
			t.Errorf("endpoints says %q and %+v, want %s", row, listed, word)
		}
		lab.Expect(t, seen...)
	}
	baseline := func(rule string) {
		r.lab.Apply("baseline.yaml", lab.ClusterPolicy("baseline", "tier: Baseline, priority: 1, subject: {namespaces: {}}, ingress: ["+rule+"]"))
	}
	expectIngress(r.untrusted, "open", false, lab.Allow(r.server, r.untrusted, open...))
	baseline("{action: Deny, from: [{namespaces: {}}]}")
	expectIngress(r.untrusted, "isolated", true, lab.Deny(r.server, r.untrusted, open...))
	baseline("{action: Deny, from: [{namespaces: {}}], protocols: [{tcp: {destinationPort: {number: 7000}}}]}")
	expectIngress(r.untrusted, "filtered", false, lab.Deny(r.server, r.untrusted, open[0]), lab.Allow(r.server, r.untrusted, open[1]))

	expectIngress(r.server, "isolated", true, lab.Deny(outside, r.server, open...))
	r.Subcommand("disable")
	expectIngress(r.server, "open", false, lab.Allow(outside, r.server, open...))
	r.awaitState(r.server, "Unenforced", "Disabled")
	r.Subcommand("enable")
	r.awaitState(r.server, "Enforced", "isolated")
}

func TestTheModeLabelInAnyCaseAuditsAndAnyOtherValueIsReported(t *testing.T) {
	r := newRig(t)
	r.traffic.Stop(t)
	r.lab.Namespace("default", lab.Labels{"latch-mode": "Audit"})
	lab.Expect(t, lab.Allow(r.untrusted, r.server, open...))
	r.lab.Namespace("default", lab.Labels{"latch-mode": "audti"})
	lab.Expect(t, lab.Deny(r.untrusted, r.server, open...))
	const problem = `Namespace default: the label latch-mode has the value "audti"`
	if problems := r.Status().Problems; len(problems) != 1 || !strings.Contains(problems[0], problem) {
		t.Errorf("the problems are %q", problems)
	}
	r.awaitLog("audti")

	r.lab.Namespace("default", nil)
	r.lab.Apply("policies.yaml", strings.NewReplacer("{name: server}", "{name: server, labels: {latch-mode: AUDIT}}", "{name: client}", "{name: client, labels: {latch-mode: dry-run}}").Replace(policies))
	lab.Expect(t, lab.Allow(r.untrusted, r.server, open...), lab.Deny(r.client, r.untrusted, open...))
	if problems := r.Status().Problems; len(problems) != 1 || !strings.Contains(problems[0], "NetworkPolicy default/client") || strings.Contains(problems[0], "audti") {
		t.Errorf("the problems are %q", problems)
	}
}
