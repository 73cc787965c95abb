//go:build e2e

package apiserver

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestANodesFurtherAddressesReachOtherNodes(t *testing.T) {
	installCRD(t, "v1beta1", nil)
	l, shop := lab.New(t), newNamespace(t)
	near, far := startNode(t, l), newNode(t, l)
	object := apply(t, "", fmt.Sprintf(`{apiVersion: v1, kind: Node, metadata: {name: %s}, spec: {podCIDRs: ["%s", "%s"]},
		status: {addresses: [{type: InternalIP, address: "%s"}, {type: ExternalIP, address: "%s"}]}}`,
		far.Name, far.PodCIDRs[0], far.PodCIDRs[1], far.Addrs[0], far.Addrs[1]))
	t.Cleanup(func() { remove(t, object) })
	far.Start("--check-interval=200ms")
	awaitReport := func(want ...netip.Addr) {
		t.Helper()
		want = append(want, netip.MustParseAddr(fmt.Sprintf("172.30.%d.2", nodeCount))) // its link to the control plane
		slices.SortFunc(want, netip.Addr.Compare)
		must.Eventually(t, func() error {
			stored, err := resourceOf(object).Get(t.Context(), far.Name, metav1.GetOptions{})
			must.NoError(t, err)
			if got := strings.Split(stored.GetAnnotations()[api.NodeAddresses], ","); fmt.Sprint(got) != fmt.Sprint(want) {
				return fmt.Errorf("%s reports %v, want %v", far.Name, got, want)
			}
			return nil
		})
	}
	web, db := startPod(t, near, shop, "web"), startPod(t, far, shop, "db")
	storage := []netip.Addr{netip.MustParseAddr("10.9.0.2"), netip.MustParseAddr("fd00:9::2")}
	alone := func(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
	must.NoError(t, far.AddAddr("lo", netip.MustParsePrefix("169.254.20.10/32")))
	for i, addr := range storage {
		must.NoError(t, far.AddAddr("eth0", alone(addr)))
		must.NoError(t, l.Router.AddRoute(alone(addr), far.Addrs[i]))
	}
	awaitReport(storage...)
	lab.Expect(t, lab.Allow(web, far, http80).Via(0, storage...))

	apply(t, "", fmt.Sprintf(`{apiVersion: policy.networking.k8s.io/v1beta1, kind: ClusterNetworkPolicy, metadata: {name: %s},
		spec: {tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: %[1]s}}},
		egress: [{action: Deny, to: [{nodes: {}}]}]}}`, shop))
	expectSoon(t, lab.Deny(web, far, http80).Via(0, storage...), lab.Allow(web, db, http80))

	must.NoError(t, far.Link("eth0", func(eth0 netlink.Link) error {
		return netlink.AddrDel(eth0, &netlink.Addr{IPNet: lab.IPNet(alone(storage[0]))})
	}))
	awaitReport(storage[1])
	heir := l.AddOutside(storage[0].String())
	expectSoon(t, lab.Allow(web, heir, http80))
}
