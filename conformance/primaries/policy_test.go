package primaries_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

// Servers admit clients on 7000 and 7001. Clients admit nothing, and may reach
// servers on 7000 and 7002, and one outside host. So 7001 meets only an egress
// rule's denial, and 7002 only an ingress rule's.
const policies = `
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: servers}
spec:
  podSelector: {matchLabels: {role: server}}
  ingress:
    - from: [{podSelector: {matchLabels: {role: client}}}]
      ports: [{port: 7000, endPort: 7001}, {port: 7000, endPort: 7001, protocol: UDP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: clients}
spec:
  podSelector: {matchLabels: {role: client}}
  policyTypes: [Ingress, Egress]
  egress:
    - to: [{podSelector: {matchLabels: {role: server}}}]
      ports: [{port: 7000}, {port: 7002}, {port: 7000, protocol: UDP}, {port: 7002, protocol: UDP}]
    - to: [{ipBlock: {cidr: 198.51.100.7/32}}, {ipBlock: {cidr: "2001:db8::7/128"}}]
`

func both(port uint16) []lab.Port { return []lab.Port{lab.TCP(port), lab.UDP(port)} }

func TestPolicyHoldsBehindEachPrimary(t *testing.T) {
	for name, s := range shapes {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t)
			nodes := s.addNodes(t, l, 2)
			here, there := nodes[0], nodes[1]
			friend, foe := l.AddOutside("198.51.100.7", "2001:db8::7"), l.AddOutside("203.0.113.9", "2001:db8::9")

			// One server runs before Latch does, and is adopted.
			far := s.addPod(t, there, "far", "server")
			l.Write("policies.yaml", policies)
			install(t, here)
			install(t, there)
			client, near := s.addPod(t, here, "client", "client"), s.addPod(t, here, "near", "server")
			untrusted := s.addPod(t, here, "untrusted", "none")
			l.Sync()
			awaitAdoption(t, there)

			want := []lab.Expectation{
				lab.Allow(client, friend, both(7000)...), lab.Deny(client, foe, both(7000)...),
				lab.Allow(untrusted, foe, both(7000)...), lab.Deny(untrusted, client, lab.TCP(7000), lab.Ping),
				lab.Allow(here, client, lab.TCP(7003)), lab.Deny(there, client, lab.TCP(7003)),
			}
			for _, server := range []*lab.Pod{near, far} {
				want = append(want,
					lab.Allow(client, server, both(7000)...), lab.Deny(untrusted, server, both(7000)...),
					lab.Deny(client, server, both(7001)...), lab.Deny(client, server, both(7002)...),
					lab.Allow(server, untrusted, both(7000)...))
			}
			lab.Expect(t, append(want, services(t, client, near, far, untrusted)...)...)

			// The same name brings back the same veth name, and none of the rights.
			must.NoError(t, client.Delete())
			again := s.addPod(t, here, "client", "none")
			l.Sync()
			lab.Expect(t, lab.Deny(again, near, both(7000)...), lab.Deny(again, far, both(7000)...), lab.Allow(again, foe, both(7000)...))

			must.NoError(t, errors.Join(again.Delete(), near.Delete(), untrusted.Delete(), far.Delete()))
			for _, n := range nodes {
				must.Eventually(t, func() error {
					if len(n.Endpoints()) != 0 {
						return errors.New(n.Name + " keeps the endpoint of a deleted pod")
					}
					return nil
				})
			}
		})
	}
}

func awaitAdoption(t *testing.T, n *lab.Node) {
	t.Helper()
	must.Eventually(t, func() error {
		if e := n.Endpoints(); len(e) != 1 || !e[0].Adopted || len(e[0].Interfaces) != 1 {
			return fmt.Errorf("endpoints = %+v, want one adopted, with one veth", e)
		}
		return nil
	})
}

// services puts a Service before each pod, and expects the client to reach servers only.
func services(t *testing.T, client *lab.Pod, pods ...*lab.Pod) (want []lab.Expectation) {
	t.Helper()
	var all []proxy.Service
	next := map[lab.Family]netip.Addr{lab.IPv4: netip.MustParseAddr("10.96.0.1"), lab.IPv6: netip.MustParseAddr("fd00:96::1")}
	for _, pod := range pods {
		var frontends []netip.Addr
		for _, addr := range pod.Addrs {
			f := lab.FamilyOf(addr)
			next[f] = next[f].Next()
			frontends = append(frontends, next[f])
		}
		all = append(all, proxy.TCPAndUDP(lab.At(90, frontends...), lab.At(7000, pod.Addrs...))...)
		expect := lab.Deny
		if pod.Object.Labels["role"] == "server" {
			expect = lab.Allow
		}
		want = append(want, expect(client, pod, both(7000)...).Via(90, frontends...))
	}
	must.NoError(t, client.Node.Do(func() error { return proxy.Sync(proxy.NFTables, all) }))
	return want
}

// A primary reads its own result back at DEL, so not a field of it may change.
func TestResultOfEachPrimaryPassesUnchanged(t *testing.T) {
	for name, s := range shapes {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := s.addNodes(t, lab.New(t), 1)[0]
			pod := s.addPod(t, node, "web", "none")
			install(t, node)

			var got types.Result
			must.NoError(t, node.CNI(func(cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
				latch, err := libcni.InjectConf(list.Plugins[len(list.Plugins)-1], map[string]any{"prevResult": pod.Result})
				if err != nil {
					return err
				}
				list.Plugins = []*libcni.PluginConfig{latch}
				got, err = cni.AddNetworkList(context.Background(), list, pod.Runtime)
				return err
			}))
			if !reflect.DeepEqual(got, pod.Result) {
				gotText, _ := json.Marshal(got)
				wantText, _ := json.Marshal(pod.Result)
				t.Errorf("got  %s\nwant %s", gotText, wantText)
			}
			if e := node.Endpoints(); len(e) != 1 || len(e[0].Interfaces) != 1 || e[0].ContainerID != pod.Runtime.ContainerID {
				t.Errorf("endpoints = %+v, want the pod's, with one veth", e)
			}
		})
	}
}
