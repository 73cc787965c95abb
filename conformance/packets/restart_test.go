package packets

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// A workload is a client and a server under policy on one node, with idle
// connections between them, and an untrusted pod that may talk with neither.
type workload struct {
	*site
	node                      *lab.Node
	client, server, untrusted *lab.Pod
	idle                      lab.Pairs
	// toUntrusted is a Service that only the verdict after NAT keeps the client from.
	toServer, toUntrusted *service
	proxy                 kubeProxy
}

func (s *site) workload(node *lab.Node) *workload {
	s.t.Helper()
	s.enforce(mayCall("client", "server"))
	w := &workload{site: s, node: node, client: s.pod(node, "client"), server: s.pod(node, "server"), untrusted: s.pod(node, "untrusted")}
	w.proxy = kubeProxy{node: node, mode: proxyModes[0]}
	w.toServer = w.proxy.add(service{backends: []*lab.Host{w.server.Host}, targetPort: heldPort})
	w.toUntrusted = w.proxy.add(service{backends: []*lab.Host{w.untrusted.Host}, targetPort: closedPort})
	w.proxy.sync(s.t)
	w.idle = append(s.hold(w.client.Host, w.server.Host), s.holdVia(w.client.Host, w.toServer)...)
	return w
}

// longUDP lets idle UDP flows outlast a slow test.
var longUDP = []string{"--timeout-datagram=1h", "--timeout-stream=1h"}

func (s *site) patientNode(cfg lab.NodeConfig) *lab.Node {
	s.t.Helper()
	cfg.Flags = append(cfg.Flags, longUDP...)
	node := s.node(cfg)
	must.NoError(s.t, node.Sysctl("net/netfilter/nf_conntrack_udp_timeout=3600", "net/netfilter/nf_conntrack_udp_timeout_stream=3600"))
	return node
}

// addQdiscs gives the veths the clsact qdisc that the old hooks need. The kernel
// stops a device for an instant as it adds one, which could cost a datagram.
func (w *workload) addQdiscs() {
	w.t.Helper()
	for _, pod := range []*lab.Pod{w.client, w.server, w.untrusted} {
		addClsact(w.t, pod)
	}
}

// busy starts allowed traffic, and forbidden traffic against each of the three hooks.
func (w *workload) busy() *traffic {
	w.t.Helper()
	traffic := w.startTraffic(w.client.Host, w.server.Host)
	traffic.keepBusy(w.holdVia(w.client.Host, w.toServer))
	traffic.forbid(w.t, w.untrusted.Host, w.server.Host)
	traffic.forbid(w.t, w.client.Host, w.untrusted.Host, w.toUntrusted.frontend(lab.IPv4), w.toUntrusted.frontend(lab.IPv6))
	return traffic
}

func (w *workload) enforced() error {
	return lab.Verify(lab.Allow(w.client, w.server, open...), lab.Deny(w.untrusted, w.server, open...),
		lab.Deny(w.client, w.untrusted, open...), w.toUntrusted.expect(w.client.Host, lab.Dropped))
}

// expectWell checks the policy, the idle connections, and that each veth has one program each way.
func (w *workload) expectWell(t *testing.T) {
	t.Helper()
	if err := w.enforced(); err != nil {
		t.Error(err)
	}
	w.idle.ExpectAlive(t)
	for _, pod := range []*lab.Pod{w.client, w.server, w.untrusted} {
		if tags := programsOn(t, w.node, pod.HostVeth()); len(tags) != 2 {
			t.Errorf("%s has %d programs on its veth, want 2", pod.Name, len(tags))
		}
	}
	if got := status(t, w.node); got.GetEndpoints() != 3 || len(got.GetProblems()) > 0 {
		t.Errorf("status shows %d endpoints and the problems %q, want 3 and none", got.GetEndpoints(), got.GetProblems())
	}
}

// expectChangesApply checks that a change of labels still reaches every veth. It cuts the idle connections.
func (w *workload) expectChangesApply(t *testing.T) {
	t.Helper()
	w.relabel(w.untrusted, "client")
	w.relabel(w.client, "untrusted")
	lab.Expect(t, lab.Allow(w.untrusted, w.server, open...), lab.Deny(w.client, w.server, open...),
		lab.Deny(w.client, w.untrusted, open...), lab.Deny(w.untrusted, w.client, open...))
	w.relabel(w.untrusted, "untrusted")
	lab.Expect(t, lab.Allow(w.client, w.untrusted, open...), lab.Allow(w.untrusted, w.client, open...))
	w.idle.ExpectCut(t, true)
}

func TestRestartsAndUpgradesChangeNoVerdict(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.patientNode(lab.NodeConfig{Flags: []string{"--max-flows=16384", "--max-addresses=1024", "--max-rows=4096"}})
		w := s.workload(node)
		w.addQdiscs()
		pinned, programs := pins(t, node), programsOn(t, node, w.client.HostVeth())
		traffic := w.busy()
		step := func(name string, disturb func()) {
			disturb()
			t.Run(name, func(t *testing.T) {
				traffic.Flow(t)
				w.expectWell(t)
			})
		}

		step("killed", func() {
			node.Kill()
			traffic.Flow(t)
			must.NoError(t, w.enforced())
			node.Start()
		})
		if now := pins(t, node); !slices.Equal(now, pinned) {
			t.Errorf("a restart changed the pins from %q to %q", pinned, now)
		}
		step("a changed program", func() {
			node.Latchd = nextRelease(t)
			node.Restart()
		})
		for _, tag := range programsOn(t, node, w.client.HostVeth()) {
			if slices.Contains(programs, tag) {
				t.Errorf("the old program %s is still attached after the upgrade", tag)
			}
		}
		larger := []string{"--max-flows=65536", "--max-pending-flows=65536", "--max-addresses=4096", "--max-rows=16384"}
		step("larger maps and the former program", func() {
			node.Latchd = ""
			node.Restart(larger...)
		})
		// Where the kernel has only the old hooks, there is nothing to switch.
		if used := status(t, node); used.GetTcHook() == "tcx" || s.hooks.name == oldHooks.name {
			other := oldHooks
			if s.hooks.name == oldHooks.name {
				other = bestHooks
			}
			step("other hooks", func() { node.Restart(append(larger, other.flags...)...) })
			if usesTable := status(t, node).GetVerdictHook() == "xt_bpf"; hasLatchTable(t, node) != usesTable {
				t.Errorf("the nftables table exists = %v, want %v", !usesTable, usesTable)
			}
		}
		traffic.stop(t)
		w.expectChangesApply(t)
	})
}

func TestLargerMapsHoldMoreFlows(t *testing.T) {
	t.Parallel()
	const small, flows = 256, 600
	s := newSite(t, bestHooks)
	node := s.patientNode(lab.NodeConfig{Flags: []string{noFlowTable, fmt.Sprint("--max-flows=", small)}})
	pod, far := mutePuppet(t, s.pod(node, "pod").Host), mutePuppet(t, s.outside(1))
	junk := newJunk(1)

	overQuota := watchCounter(t, node, "over_quota")
	must.NoError(t, junk.flood(pod, far, flows, true))
	must.Become(t, "the small table overflowed", func() bool { return overQuota() > 0 })
	node.Restart(fmt.Sprint("--max-flows=", 16*small))
	overQuota = watchCounter(t, node, "over_quota")
	must.NoError(t, junk.flood(pod, far, flows, true))
	if n := overQuota(); n > 0 {
		t.Errorf("%d flows found no room in the larger table", n)
	}
}

func TestExpiredFlowsGiveBackTheirQuota(t *testing.T) {
	t.Parallel()
	const quota = 64
	s := newSite(t, bestHooks)
	node := s.node(lab.NodeConfig{Flags: []string{
		noFlowTable, fmt.Sprint("--max-flows-per-pod=", quota), "--timeout-established=2s", "--timeout-datagram=2s", "--sweep-interval=200ms",
	}})
	pod, far := mutePuppet(t, s.pod(node, "pod").Host), mutePuppet(t, s.outside(1))
	junk := newJunk(1)
	fits := func(flows int) bool {
		overQuota := watchCounter(t, node, "over_quota")
		must.NoError(t, junk.flood(pod, far, flows, true))
		return overQuota() == 0
	}
	must.Become(t, "the quota was used up", func() bool { return !fits(2 * quota) })
	must.Become(t, "new flows found room again", func() bool { return fits(2) })
}

func TestALostRunDirectoryLosesNoPod(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.patientNode(lab.NodeConfig{})
		w := s.workload(node)
		traffic := w.busy()
		node.Kill()
		must.NoError(t, os.RemoveAll(node.RunDir))
		node.Start()
		must.Become(t, "every pod was found again", func() bool { return status(t, node).GetEndpoints() == 3 })
		traffic.stop(t)
		w.expectWell(t)
		w.expectChangesApply(t)

		must.NoError(t, w.untrusted.Delete())
		lab.Expect(t, lab.Allow(s.pod(node, "client-2"), w.server, open...))
		// The container's ID went with the directory, so it is the veth's going that ends the endpoint.
		must.Become(t, "one pod had gone and one had come", func() bool { return status(t, node).GetEndpoints() == 3 })
	})
}

func TestSelectorsReachAcrossNodesAfterAnUpgrade(t *testing.T) {
	onEach(t, affordable(routed, overlay), func(t *testing.T, s *site, n network) {
		here, there := s.patientNode(lab.NodeConfig{Primary: n.primary(t)}), s.patientNode(lab.NodeConfig{Primary: n.primary(t)})
		n.join(t, here, there)
		s.enforce(mayCall("client", "server"))
		server, client := s.pod(here, "server"), s.pod(there, "client")
		former, future := s.pod(there, "client-former"), s.pod(there, "future")
		lab.Expect(t, lab.Allow(former, server, open...), lab.Deny(future, server, open...))
		doomed := s.hold(former.Host, server.Host)
		traffic := s.startTraffic(client.Host, server.Host)

		// What changes while the daemons are away must leave no trace.
		here.Stop()
		there.Kill()
		s.relabel(former, "untrusted")
		s.relabel(future, "client")
		for _, node := range []*lab.Node{here, there} {
			node.Latchd = nextRelease(t)
			node.Start()
		}
		lab.Expect(t, lab.Allow(future, server, open...), lab.Deny(former, server, open...),
			lab.Deny(client, server, closed...), lab.Deny(server, client, open...),
			// A client on the host's network is its node, which no selector admits.
			lab.Deny(there, server, open...))
		doomed.ExpectCut(t, true)

		// Neither audit mode nor a talkative log may cost a packet.
		here.Restart("--audit", "--log-level=debug")
		lab.Expect(t, lab.Allow(former, server, open...))
		traffic.stop(t)
	})
}

func TestANodeWithoutIPv6(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.node(lab.NodeConfig{Families: []lab.Family{lab.IPv4}})
		s.enforce(mayCall("client", "server"))
		client, server := s.pod(node, "client"), s.pod(node, "server")
		lab.Expect(t, lab.Allow(client, server, open...), lab.Deny(server, client, open...), lab.Deny(client, node, open...))
		if problems := status(t, node).GetProblems(); len(problems) > 0 {
			t.Errorf("status shows the problems %q", problems)
		}
	})
}

func TestANodeWithoutBPFFS(t *testing.T) {
	t.Parallel()
	s := newSite(t, bestHooks)
	node := s.node(lab.NodeConfig{NoDaemon: true})
	must.NoError(t, unix.Unmount(node.BPFDir, 0))

	t.Run("is told why none can be mounted", func(t *testing.T) {
		cmd := exec.Command(lab.Build(t, lab.Latchd), "--node-name", node.Name, "--manifests", node.ManifestDir, "--run-dir", node.RunDir, "--bpf-dir", node.BPFDir)
		// This thread's children may not mount. It ends with the subtest, since it stays locked.
		runtime.LockOSThread()
		must.NoError(t, unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_SYS_ADMIN, 0, 0, 0))
		if out := node.ExecCmd(cmd); out.Code <= 0 || !strings.Contains(out.Stderr, node.BPFDir) || !strings.Contains(out.Stderr, "bpffs") {
			t.Errorf("got %s, want a failure that names the directory and bpffs", out)
		}
	})
	t.Run("gets one", func(t *testing.T) {
		node.Start()
		s.enforce(isolated("sealed"))
		pod := s.pod(node, "sealed")
		node.Kill()
		lab.Expect(t, lab.Deny(pod, node, open...), lab.Allow(node, pod, open...))
	})
}
