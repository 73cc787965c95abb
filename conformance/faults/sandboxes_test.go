package faults_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/api"
	cniv1 "github.com/latch-policy/latch/api/cni/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func attachment(pod *lab.Pod) *cniv1.Attachment {
	return &cniv1.Attachment{ContainerId: pod.Runtime.ContainerID, Ifname: pod.Runtime.IfName}
}

func (r *rig) cni() cniv1.CNIServiceClient {
	return cniv1.NewCNIServiceClient(dial(r.t, api.CNISocket(r.RunDir)))
}

func addRequest(pod *lab.Pod) *cniv1.AddRequest {
	return &cniv1.AddRequest{
		Network: lab.NetworkName, Attachment: attachment(pod), Netns: pod.NetNS,
		PodNamespace: pod.Object.Namespace, PodName: pod.Object.Name, PodUid: string(pod.Object.UID),
	}
}

// add makes the plugin's call, once, for a sandbox that has its veth.
func (r *rig) add(ctx context.Context, pod *lab.Pod) error {
	_, err := r.cni().Add(ctx, addRequest(pod))
	return err
}

func TestAddRacingDel(t *testing.T) {
	r := newRig(t)
	cni := r.cni()
	for round := range 24 {
		pod := r.unchained(fmt.Sprint("server-", round))
		var racing sync.WaitGroup
		racing.Go(func() { _, _ = cni.Add(t.Context(), addRequest(pod)) }) // either may win
		// Over the rounds, DEL and the veth's going meet each step of ADD.
		time.Sleep(time.Duration(round) * 200 * time.Microsecond)
		_, err := cni.Del(t.Context(), &cniv1.DelRequest{Network: lab.NetworkName, Attachment: attachment(pod)})
		must.NoError(t, err)
		if round%2 == 1 {
			must.NoError(t, pod.Link("eth0", netlink.LinkDel))
		}
		racing.Wait()
		if round%8 == 0 {
			// Whichever won, the next ADD enforces policy on the pod.
			must.NoError(t, r.add(t.Context(), pod))
			lab.Expect(t, lab.Allow(r.client, pod, open...), lab.Deny(r.untrusted, pod, open...))
		}
		pod.Destroy()
	}
	r.expectRecovery()
}

const reusedIndex, reusedNetnsID = 500, 500

var reusedAddr = netip.MustParseAddr("10.244.1.200")

// successor wires a sandbox with the numbers and the address of the last such one,
// as soon as that has gone. It writes no object, and runs no plugin.
func (r *rig) successor(name string) *lab.Pod {
	r.t.Helper()
	pod, err := r.NewSandbox(spec(name))
	must.NoError(r.t, err)
	ns, err := os.Open(pod.NetNS)
	must.NoError(r.t, err)
	defer ns.Close()
	veth := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: "eth0", PeerNamespace: netlink.NsFd(ns.Fd())}
	veth.Name, veth.Index = name, reusedIndex
	must.Eventually(r.t, func() error {
		return r.Do(func() error { return netlink.SetNetNsIdByFd(int(ns.Fd()), reusedNetnsID) })
	})
	must.Eventually(r.t, func() error { return r.Do(func() error { return netlink.LinkAdd(veth) }) })

	gateway := reusedAddr.Next()
	pod.Addrs = []netip.Addr{reusedAddr}
	must.NoError(r.t, errors.Join(
		r.Link(name, netlink.LinkSetUp), pod.Link("eth0", netlink.LinkSetUp),
		r.AddAddr(name, netip.PrefixFrom(gateway, 31)), pod.AddAddr("eth0", netip.PrefixFrom(reusedAddr, 31)),
		pod.AddRoute(netip.MustParsePrefix("0.0.0.0/0"), gateway)))
	return pod
}

// privileged returns a client that has a successor's numbers, and a connection to the server.
func (r *rig) privileged() (*lab.Pod, lab.Probe) {
	r.t.Helper()
	pod := r.successor("client-old")
	must.NoError(r.t, pod.WriteObject())
	must.NoError(r.t, r.add(r.t.Context(), pod))
	probe := lab.Probe{From: pod, To: r.server.Addr(lab.IPv4), Port: lab.UDP(7000), SourcePort: 4000}
	_, err := probe.Hold()
	must.NoError(r.t, err)
	return pod, probe
}

// expectNoInheritance wants a successor to have neither a client's rights and flow, nor its limits.
func (r *rig) expectNoInheritance(successor *lab.Pod, flow lab.Probe) {
	r.t.Helper()
	flow.From, flow.Wait = successor, lab.Silence()
	if result := flow.Run(); result.Outcome != lab.Dropped {
		r.t.Errorf("%s, on the flow of the pod before it: %s", flow, result.Outcome)
	}
	lab.Expect(r.t, lab.Deny(successor, r.server, open...), lab.Allow(successor, r.untrusted, open...))
}

func TestAReusedIndexAndAddress(t *testing.T) {
	r := newRig(t, "--check-interval=1h")
	old, flow := r.privileged()
	old.Destroy()
	successor := r.successor("successor")
	must.NoError(t, successor.WriteObject())
	must.NoError(t, r.add(t.Context(), successor))
	r.expectNoInheritance(successor, flow)
	r.traffic.Forbid(t, successor, r.server, lab.UDP(7003))

	_, err := r.cni().Del(t.Context(), &cniv1.DelRequest{Network: lab.NetworkName, Attachment: attachment(old)})
	must.NoError(t, err)
	r.expectRecovery("successor")
}

func TestAnIndexThatIsReusedWithoutAddOrDaemon(t *testing.T) {
	r := newRig(t)
	old, flow := r.privileged()
	r.Kill()
	old.Destroy()
	successor := r.successor("successor")
	must.NoError(t, errors.Join(old.RemoveObject(), successor.Publish()))
	r.Start()
	r.expectNoInheritance(successor, flow)
	r.expectRecovery("successor")
}

func TestAnAddThatOutlivesItsSandboxSparesItsSuccessor(t *testing.T) {
	r := newRig(t, "--log-level=debug")
	old := r.successor("client-old")
	cni, stale := r.cni(), make(chan error, 1)
	go func() {
		_, err := cni.Add(t.Context(), addRequest(old))
		stale <- err
	}()
	r.awaitLog("ADD waits for its pod")

	old.Destroy()
	successor := r.successor("successor")
	must.NoError(t, successor.WriteObject())
	must.NoError(t, r.add(t.Context(), successor))
	r.traffic.Forbid(t, successor, r.server, lab.UDP(7003))
	must.NoError(t, old.WriteObject())
	expectError(t, <-stale, "has gone")
	r.expectRecovery("successor")
}
