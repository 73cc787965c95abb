//go:build e2e

package apiserver

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func latchPolicy(spec string) string {
	return `{apiVersion: latch-policy.github.io/v1alpha1, kind: LatchNetworkPolicy, metadata: {name: web}, spec: {` + spec + `}}`
}

func TestTheCRDRefusesWhatCannotBeMeant(t *testing.T) {
	shop := newNamespace(t)
	for spec, want := range map[string]string{
		`egress: [{to: [{}]}]`: "exactly one of",
		`egress: [{to: [{service: {name: db}, podSelector: {}}]}]`: "exactly one of",
		`ingress: [{from: [{domainNames: [example.com]}]}]`:        "exactly one of",
		`egress: [{to: [{domainNames: ["https://example.com"]}]}]`: "domainNames[0]",
		`egress: [{to: [{domainNames: []}]}]`:                      "at least 1",
		`egress: [{to: [{service: {name: db.shop}}]}]`:             "service.name",
		`egress: [{to: [{ipBlock: {cidr: 10.0.0.1}}]}]`:            "cidr",
		`egress: [{ports: [{port: "80"}]}]`:                        "port",
		`egress: [{ports: [{port: 90, endPort: 80}]}]`:             "endPort",
		`egress: [{ports: [{port: 80, protocol: tcp}]}]`:           "protocol",
		`policyTypes: [egress]`:                                    "policyTypes",
	} {
		object := parse(t, shop, latchPolicy(spec))
		if _, err := resourceOf(object).Create(t.Context(), object, metav1.CreateOptions{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error about %s", spec, err, want)
		}
	}
	apply(t, shop, latchPolicy(`egress: [{ports: [{port: http}, {port: 80, endPort: 90}], to: [{domainNames: ["*.Example.com."]}, {ipBlock: {cidr: "::/0"}}]}]`))
}

func TestANamedServiceIsInForceWhenItsClientStarts(t *testing.T) {
	node, proxy := startProxiedNode(t)
	shop := newNamespace(t)
	db, cache := startPod(t, node, shop, "db"), startPod(t, node, shop, "cache")
	release := proxy.holdWatches(t)
	policy := apply(t, shop, latchPolicy(`podSelector: {matchLabels: {app: web}}, egress: [{to: [{service: {name: db}}, {service: {name: cache}}]}]`))
	apply(t, shop, `{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {selector: {app: db}, ports: [{port: 8080, targetPort: 80}]}}`)
	web := startPod(t, node, shop, "web")
	lab.Expect(t, lab.Allow(web, db, http80).FirstTime(), lab.Deny(web, db, http81), lab.Deny(web, cache, http80))
	release()

	events := resourceOf(parse(t, shop, `{apiVersion: v1, kind: Event}`))
	must.Eventually(t, func() error {
		found, err := events.List(t.Context(), metav1.ListOptions{FieldSelector: "involvedObject.uid=" + string(policy.GetUID())})
		if err == nil && (len(found.Items) != 1 || !strings.Contains(fmt.Sprint(found.Items[0].Object["message"]), "no Service "+shop+"/cache")) {
			err = fmt.Errorf("events = %v, want one about the missing Service", found.Items)
		}
		return err
	})
	apply(t, shop, `{apiVersion: v1, kind: Service, metadata: {name: cache}, spec: {ports: [{name: t, port: 1}, {name: u, port: 1, protocol: UDP}]}}`)
	apply(t, shop, fmt.Sprintf(`{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, metadata: {name: cache, labels: {kubernetes.io/service-name: cache}},
		ports: [{name: t, port: 81}, {name: u, port: 81, protocol: UDP}], endpoints: [{addresses: [%s]}]}`, cache.Addr(lab.IPv4)))
	expectSoon(t, lab.Allow(web, cache, http81).Over(lab.IPv4), lab.Deny(web, cache, http80))
	remove(t, policy)
}

func TestTheOlderKindsAreEnforced(t *testing.T) {
	// Their Go module no longer has their schemas.
	for _, kind := range []string{"AdminNetworkPolicy", "BaselineAdminNetworkPolicy"} {
		putCRD(t, parse(t, "", fmt.Sprintf(`{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition,
			metadata: {name: %[1]sies.policy.networking.k8s.io, annotations: {api-approved.kubernetes.io: unapproved}},
			spec: {group: policy.networking.k8s.io, scope: Cluster, names: {kind: %[2]s, plural: %[1]sies}, versions: [{name: v1alpha1, served: true, storage: true,
			schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`, strings.ToLower(strings.TrimSuffix(kind, "y")), kind)))
	}
	node, shop := startNode(t, lab.New(t)), newNamespace(t)
	subject := `subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: ` + shop + `}}}`
	apply(t, "", `{apiVersion: policy.networking.k8s.io/v1alpha1, kind: BaselineAdminNetworkPolicy, metadata: {name: default},
		spec: {`+subject+`, ingress: [{action: Deny, from: [{namespaces: {}}]}]}}`)
	apply(t, "", `{apiVersion: policy.networking.k8s.io/v1alpha1, kind: AdminNetworkPolicy, metadata: {name: web}, spec: {priority: 5, `+subject+`, ingress: [
		{action: Deny, from: [{namespaces: {}}], ports: [{portNumber: {protocol: TCP, port: 81}}]},
		{action: Allow, from: [{pods: {namespaceSelector: {}, podSelector: {matchLabels: {app: web}}}}]}]}}`)
	db, web, other := startPod(t, node, shop, "db"), startPod(t, node, shop, "web"), startPod(t, node, shop, "other")
	lab.Expect(t, lab.Allow(web, db, http80).FirstTime(), lab.Deny(web, db, http81), lab.Deny(other, db, http80))
	expectOutput(t, node.Ctl("explain", "--from", other.Name, "--to", db.Name, "--port", "80"), 1, "BaselineAdminNetworkPolicy")
	admitToDB(t, shop, `podSelector: {}`)
	expectSoon(t, lab.Allow(other, db, http80))
	lab.Expect(t, lab.Deny(other, db, http81))
}
