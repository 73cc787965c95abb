//go:build e2e

package apiserver

import (
	"fmt"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
)

var http80, http81 = lab.TCP(80), lab.TCP(81)

func TestPoliciesAndLabelsApplyLive(t *testing.T) {
	node := startNode(t, lab.New(t))
	shop, other := newNamespace(t), newNamespace(t)
	db, web, guest := startPod(t, node, shop, "db"), startPod(t, node, shop, "web"), startPod(t, node, other, "web")
	lab.Expect(t, lab.Allow(web, db, http80, http81), lab.Allow(guest, db, http80))

	admitToDB(t, shop, fromWeb)
	expectSoon(t, lab.Allow(web, db, http80), lab.Deny(web, db, http81), lab.Deny(guest, db, http80))

	web.patch(`metadata: {labels: {app: retired}}`)
	expectSoon(t, lab.Deny(web, db, http80))

	policy := admitToDB(t, shop, `namespaceSelector: {matchLabels: {trusted: "true"}}`)
	labelNamespace(t, other, `trusted: "true"`)
	expectSoon(t, lab.Allow(guest, db, http80), lab.Deny(web, db, http80))
	labelNamespace(t, other, ``)
	expectSoon(t, lab.Deny(guest, db, http80))

	remove(t, policy)
	expectSoon(t, lab.Allow(guest, db, http80), lab.Allow(web, db, http81))
	awaitHealthy(t, node)
}

func TestARemotePodsAddressFollowsItsStatus(t *testing.T) {
	l := lab.New(t)
	node, shop := startNode(t, l), newNamespace(t)
	admitToDB(t, shop, fromWeb)
	db, remote := startPod(t, node, shop, "db"), l.AddOutside("198.51.100.7")
	run := func(name, since string) pod {
		p := newPod(t, node, shop, name)
		p.Object.Spec.NodeName = "elsewhere"
		p.create()
		p.patch(fmt.Sprintf(`status: {phase: Running, startTime: "%s-01-01T00:00:00Z", podIPs: [{ip: 198.51.100.7}]}`, since), "status")
		return p
	}
	expectSoon(t, lab.Deny(remote, db, http80))
	web := run("web", "2020")
	expectSoon(t, lab.Allow(remote, db, http80))

	successor := run("batch", "2021")
	expectSoon(t, lab.Deny(remote, db, http80))
	successor.deleteObject()
	expectSoon(t, lab.Allow(remote, db, http80))

	web.patch(`status: {phase: Succeeded}`, "status")
	expectSoon(t, lab.Deny(remote, db, http80))
}

func TestBuiltInKindsAreStreamedAsProtobuf(t *testing.T) {
	_, proxy := startProxiedNode(t)
	for _, resource := range []string{"pods", "namespaces", "nodes"} {
		seen := proxy.seen(resource)
		if len(seen) != 1 || seen[0].query.Get("sendInitialEvents") != "true" || !strings.Contains(seen[0].contentType, "protobuf") {
			t.Errorf("%s were read by %+v, want one streaming list in protobuf", resource, seen)
		}
	}
}
