package faults_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// remotePods returns clients on another node, with one address each.
func remotePods(namespace string, first, count int) string {
	var text strings.Builder
	for n := first; n < first+count; n++ {
		fmt.Fprintf(&text, `---
{apiVersion: v1, kind: Pod, metadata: {namespace: %s, name: remote-%d, labels: {app: client}},
  spec: {nodeName: elsewhere, containers: [{name: main, image: none}]}, status: {podIPs: [{ip: 198.51.100.%[2]d}]}}
`, namespace, n)
	}
	return text.String()
}

func TestAFullMap(t *testing.T) {
	// The node has eight addresses and its three pods six, which leaves one.
	r := newRig(t, "--max-addresses=15")
	first, second, outsider := r.lab.AddOutside("198.51.100.1"), r.lab.AddOutside("198.51.100.2"), r.lab.AddOutside("198.51.100.3")
	r.lab.Apply("restrict.yaml", lab.ClusterPolicy("restrict", `tier: Admin, priority: 1, subject: {namespaces: {}},
		ingress: [{action: Deny, from: [{namespaces: {matchLabels: {kubernetes.io/metadata.name: far}}}], protocols: [{udp: {destinationPort: {number: 7003}}}]}]`))
	r.lab.Apply("remote.yaml", remotePods("far", 1, 2))
	r.awaitProblem("map addresses is full, and lacks some of far:")

	// Listed or not, neither escapes the Deny. Others, and other ports, do not notice.
	denied := lab.UDP(7003)
	r.traffic.Forbid(t, first, r.untrusted, denied)
	r.traffic.Forbid(t, second, r.untrusted, denied)
	r.traffic.Allow(t, first, r.untrusted, open...)
	r.traffic.Allow(t, outsider, r.untrusted, lab.UDP(7004))
	lab.Expect(t, lab.Allow(outsider, r.untrusted, denied).Over(lab.IPv4))
	r.Restart()
	r.awaitProblem("map addresses is full, and lacks some of far:")

	// A new pod takes the last room, and changes still take effect.
	extra := r.AddPod(spec("client-extra"))
	r.awaitProblem("map addresses is full, and lacks some of far, the nodes:")
	lab.Expect(t, lab.Allow(extra, r.server, open...))
	extra.Relabel(nil)
	lab.Expect(t, lab.Deny(extra, r.server, open...))
	must.NoError(t, extra.Delete())
	r.traffic.Flow(t)

	r.Restart("--max-addresses=16")
	r.awaitHealth()
	r.lab.Apply("more.yaml", remotePods("near", 100, 5))
	r.awaitProblem("map addresses is full, and lacks some of far, near:")
	r.lab.Remove("more.yaml")
	r.expectRecovery()
}

func TestAClusterPolicyThatWouldFillATable(t *testing.T) {
	r := newRig(t, "--max-rows=200")
	subject, port := r.AddPod(lab.Spec("large/wide")), lab.UDP(7003)
	applyRules := func(rules int) {
		var egress []string
		for n := range rules {
			var networks []string
			for host := range 25 {
				networks = append(networks, fmt.Sprintf("198.18.%d.%d/32", n, host))
			}
			egress = append(egress, "{action: Deny, to: [{networks: ["+strings.Join(networks, ", ")+"]}]}")
		}
		r.lab.Apply("restrict.yaml", lab.ClusterPolicy("restrict", `tier: Admin, priority: 1,
			subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: large}}}, egress: [`+strings.Join(egress, ", ")+"]"))
	}
	applyRules(10)
	r.awaitProblem("namespace large: for lack of room under --max-rows")
	late := r.AddPod(spec("server-late"))
	lab.Expect(t, lab.Deny(subject, r.untrusted, port), lab.Allow(r.untrusted, subject, port), lab.Allow(r.client, late, port), lab.Deny(r.untrusted, late, port))

	applyRules(1)
	lab.Expect(t, lab.Allow(subject, r.untrusted, port))
	r.expectRecovery("server-late", "wide")
}

func (r *rig) pinnedMap(name string) (m *ebpf.Map, path string) {
	r.t.Helper()
	path = filepath.Join(r.BPFDir, "v1", "maps", name)
	m, err := ebpf.LoadPinnedMap(path, nil)
	must.NoError(r.t, err)
	r.t.Cleanup(func() { m.Close() })
	return m, path
}

// thaw pins a copy in place of a frozen map, for the next daemon.
func (r *rig) thaw(name string) {
	r.t.Helper()
	frozen, path := r.pinnedMap(name)
	thawed, err := ebpf.NewMap(&ebpf.MapSpec{
		Type: frozen.Type(), KeySize: frozen.KeySize(), ValueSize: frozen.ValueSize(), MaxEntries: frozen.MaxEntries(), Flags: frozen.Flags(),
	})
	must.NoError(r.t, err)
	defer thawed.Close()
	var key, value []byte
	entries := frozen.Iterate()
	for entries.Next(&key, &value) {
		must.NoError(r.t, thawed.Put(key, value))
	}
	must.NoError(r.t, errors.Join(entries.Err(), os.Remove(path), thawed.Pin(path)))
}

// The kernel refuses every write to a frozen map. Each of these stops a change at a later step.
func TestAMapWriteThatFailsHalfWay(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"peers", "addresses", "endpoints"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			m, _ := r.pinnedMap(name)
			must.NoError(t, m.Freeze())

			// The server gets a new rule set and the client a new identity, with the same verdicts.
			r.lab.Apply("policies.yaml", strings.ReplaceAll(policies, "{podSelector: {matchLabels: {app: client}}}",
				"{podSelector: {matchLabels: {app: client}, matchExpressions: [{key: app, operator: Exists}]}}, {podSelector: {matchLabels: {role: guest}}}"))
			r.client.Relabel(lab.Labels{"app": "client", "role": "guest"})
			r.awaitProblem("write map ")
			late := r.NewPod(spec("server-late"))
			expectError(t, late.Add(), "write map ")
			must.NoError(t, late.Delete())

			r.Kill()
			r.thaw(name)
			r.Start()
			r.expectRecovery()
		})
	}
}

// obstruct takes the place that from_pod needs under clsact, and returns how to give it back.
func (r *rig) obstruct(pod *lab.Pod) (remove func()) {
	r.t.Helper()
	index := pod.HostVeth().Attrs().Index
	qdisc := &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0)}}
	first := netlink.FilterAttrs{LinkIndex: index, Parent: netlink.HANDLE_MIN_INGRESS, Priority: 1}
	clearPlace := func(kind string) error {
		return netlink.FilterDel(&netlink.GenericFilter{FilterAttrs: first, FilterType: kind})
	}
	must.NoError(r.t, r.Do(func() error {
		if err := netlink.QdiscAdd(qdisc); err != nil {
			if err := clearPlace("bpf"); err != nil {
				return err
			}
		}
		foreign := &netlink.U32{FilterAttrs: first, ClassId: 1}
		foreign.Protocol = unix.ETH_P_ALL
		return netlink.FilterAdd(foreign)
	}))
	return func() { must.NoError(r.t, r.Do(func() error { return clearPlace("u32") })) }
}

// to_pod is attached first, so each attach here fails with half of it done.
func TestAnAttachThatFailsHalfWay(t *testing.T) {
	const cause = "tc priority 1"
	r := newRig(t, "--tc-hook=clsact")
	pod := r.unchained("server-2")
	remove := r.obstruct(pod)
	expectError(t, r.add(t.Context(), pod), cause)
	r.awaitHealth()
	lab.Expect(t, lab.Deny(r.untrusted, pod, lab.UDP(7002))) // what was attached stays, and drops everything

	remove()
	must.NoError(t, r.add(t.Context(), pod))
	r.traffic.Forbid(t, r.untrusted, pod, lab.UDP(7002))

	// One such veth must not keep the next daemon from serving the rest.
	r.Kill()
	remove = r.obstruct(pod)
	r.Start()
	r.awaitProblem(cause)
	must.NoError(t, r.AddPod(spec("client-2")).Delete())
	remove()
	r.expectRecovery("server-2")
}

func TestAFailedAddLeavesAnAdoptedPodEnforced(t *testing.T) {
	r := newRig(t, "--tc-hook=clsact")
	pod := r.unchained("server-2")
	must.NoError(t, pod.Publish())
	r.awaitHealth("server-2")
	r.traffic.Forbid(t, r.untrusted, pod, lab.UDP(7002))

	r.Kill()
	remove := r.obstruct(pod)
	r.Start()
	expectError(t, r.add(t.Context(), pod), "tc priority 1")
	r.traffic.Flow(t)
	remove()
	r.expectRecovery("server-2")
}
