//go:build e2e

package apiserver

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	cnitypes "github.com/containernetworking/cni/pkg/types"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// These tests show that what was stored before a pod was created is in force
// when its ADD returns, however far a watch lags.

func startProxiedNode(t *testing.T) (*lab.Node, *proxy) {
	t.Helper()
	node := newNode(t, lab.New(t))
	proxy := interpose(t, node)
	node.Start()
	return node, proxy
}

func applyPolicy(t *testing.T, namespace, labels, spec string) *unstructured.Unstructured {
	t.Helper()
	return apply(t, namespace, fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy,
		metadata: {name: default, labels: {%s}}, spec: {%s}}`, labels, spec))
}

const (
	denyAll  = `podSelector: {}, policyTypes: [Ingress]`
	allowAll = denyAll + `, ingress: [{}]`
)

func TestADefaultDenyPrecedesItsPod(t *testing.T) {
	for name, lagging := range map[string][]string{"policies lag": {networkPolicies}, "everything lags": nil} {
		t.Run(name, func(t *testing.T) {
			node, proxy := startProxiedNode(t)
			shop, web := newNamespace(t), startPod(t, node, newNamespace(t), "web")

			release := proxy.holdWatches(t, lagging...)
			policy := applyPolicy(t, shop, "", denyAll)
			db := startPod(t, node, shop, "db")
			lab.Expect(t, lab.Deny(web, db, http80), lab.Allow(db, web, http80))

			remove(t, policy)
			release()
			expectSoon(t, lab.Allow(web, db, http80))
		})
	}
}

func TestANamespaceLabelPrecedesItsPod(t *testing.T) {
	node, proxy := startProxiedNode(t)
	shop, friends := newNamespace(t), newNamespace(t)
	labelNamespace(t, friends, `trusted: "true"`)
	admitToDB(t, shop, `namespaceSelector: {matchLabels: {trusted: "true"}}`)
	db, early := startPod(t, node, shop, "db"), startPod(t, node, friends, "early")
	expectSoon(t, lab.Allow(early, db, http80), lab.Deny(early, db, http81))

	proxy.holdWatches(t, namespaces)
	labelNamespace(t, friends, ``)
	late := startPod(t, node, friends, "late")
	lab.Expect(t, lab.Deny(late, db, http80), lab.Deny(early, db, http80))
}

func TestAPolicysDeletionPrecedesItsPod(t *testing.T) {
	node, proxy := startProxiedNode(t)
	shop := newNamespace(t)
	applyPolicy(t, shop, "", denyAll)
	exception := admitToDB(t, shop, fromWeb)
	web, early := startPod(t, node, shop, "web"), startPod(t, node, shop, "db")
	expectSoon(t, lab.Allow(web, early, http80), lab.Deny(web, early, http81))

	proxy.holdWatches(t, networkPolicies)
	remove(t, exception)
	late := newPod(t, node, shop, "late")
	late.Object.Labels["app"] = "db"
	late.create()
	must.NoError(t, late.Add())
	lab.Expect(t, lab.Deny(web, late, http80))
}

func TestAClusterPolicyPrecedesItsPod(t *testing.T) {
	node, proxy := startProxiedNode(t)
	web := startPod(t, node, newNamespace(t), "web")
	expectPolicy := func() {
		shop := newNamespace(t)
		denyIngress(t, "v1beta1", shop, allPods)
		db := startPod(t, node, shop, "db")
		lab.Expect(t, lab.Allow(web, db, http80), lab.Deny(web, db, http81))
	}

	// First the CRD is as new as the policy, and then it is known.
	release := proxy.holdWatches(t, clusterPolicies)
	installCRD(t, "v1beta1", nil)
	expectPolicy()
	release()
	canary := newNamespace(t)
	watched := startPod(t, node, canary, "watched")
	denyIngress(t, "v1beta1", canary, allPods)
	expectSoon(t, lab.Deny(web, watched, http81))

	proxy.holdWatches(t, clusterPolicies)
	expectPolicy()
}

func TestAnOldEventDoesNotUndoWhatWasRead(t *testing.T) {
	node, proxy := startProxiedNode(t)
	shop, other := newNamespace(t), newNamespace(t)
	web := startPod(t, node, other, "web")
	neighbor := startPod(t, node, other, "neighbor")

	release := proxy.holdWatches(t, networkPolicies)
	remove(t, applyPolicy(t, shop, "", allowAll))
	admitToDB(t, shop, `namespaceSelector: {}`)
	applyPolicy(t, other, "", denyAll)
	// Left in place, the mark would stall the other tests' watches.
	defer remove(t, applyPolicy(t, shop, "mark: "+stallMark, denyAll))
	admitToDB(t, shop, fromWeb)
	db := startPod(t, node, shop, "db")
	lab.Expect(t, lab.Deny(web, db, http80, http81), lab.Allow(web, neighbor, http80))

	// The other namespace's policy shows that the watch has delivered the old events.
	release()
	expectSoon(t, lab.Deny(web, neighbor, http80))
	lab.Expect(t, lab.Deny(web, db, http80, http81))
}

// awaitLists waits until latchd has had the answers to so many lists in all.
func awaitLists(t *testing.T, proxy *proxy, count int) {
	t.Helper()
	must.Become(t, "latchd has made its reads", func() bool { return len(proxy.lists()) >= count })
}

func TestOnlyAPodThatWasReadStartsDuringAnOutage(t *testing.T) {
	installCRD(t, "v1beta1", nil)
	l, shop := lab.New(t), newNamespace(t)
	admitToDB(t, shop, fromWeb)
	outsider, node := startPod(t, startNode(t, l), shop, "outsider"), newNode(t, l)
	proxy := interpose(t, node)
	node.Start()
	db, unread := newPod(t, node, shop, "db"), newPod(t, node, shop, "web")
	before := len(proxy.lists())
	db.create()
	awaitLists(t, proxy, before+3)
	// The lists for this pod get no answer. That they start shows that those for db have ended.
	answer := hold(t, &proxy.reads)
	unread.create()
	must.Become(t, "the lists are held back", func() bool { return proxy.heldReads.Load() >= 3 })
	restore := proxy.cut()
	answer()
	awaitStale(t, node)

	must.NoError(t, db.Add())
	lab.Expect(t, lab.Deny(outsider, db, http80))
	node.Chain[len(node.Chain)-1]["timeout"] = "2s"
	err := unread.Add()
	if refusal, ok := errors.AsType[*cnitypes.Error](err); !ok || refusal.Code != cnitypes.ErrTryAgainLater {
		t.Fatalf("ADD = %v, want code 11", err)
	}
	t.Log(err)

	restore()
	delete(node.Chain[len(node.Chain)-1], "timeout")
	must.NoError(t, unread.Del())
	must.NoError(t, unread.Add())
	lab.Expect(t, lab.Allow(unread, db, http80), lab.Deny(unread, db, http81))
}

func TestAPodStartCostsOnlyListsOfMetadata(t *testing.T) {
	// Without the CRD, each of its two versions is asked for.
	for name, want := range map[string]int{"without the CRD": 4, "with the CRD": 3} {
		t.Run(name, func(t *testing.T) {
			if name == "with the CRD" {
				installCRD(t, "v1beta1", nil)
			}
			shop := newNamespace(t)
			admitToDB(t, shop, fromWeb)
			node, proxy := startProxiedNode(t)
			db, before := newPod(t, node, shop, "db"), len(proxy.lists())
			db.create()
			awaitLists(t, proxy, before+want)
			must.NoError(t, db.Add())
			if lists, gets := proxy.lists(), proxy.seen("db"); len(lists) != before+want || len(gets) > 0 {
				t.Errorf("after %d lists at the start, latchd has made %+v and %+v; want %d more", before, lists, gets, want)
			}
			for _, list := range proxy.lists() {
				if !strings.Contains(list.accept, "as=PartialObjectMetadataList") || list.query.Has("resourceVersion") {
					t.Errorf("%+v is not a consistent read of metadata", list)
				}
			}
		})
	}
}
