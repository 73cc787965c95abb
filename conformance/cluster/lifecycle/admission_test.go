//go:build e2e

package lifecycle

import (
	"fmt"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

// asDaemon returns a client of Latch's service account, bound to a pod or to nothing.
func (c *cluster) asDaemon(t *testing.T, bound *authenticationv1.BoundObjectReference) rest.Interface {
	t.Helper()
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{BoundObjectRef: bound}}
	token, err := c.Client.CoreV1().ServiceAccounts(clusterlab.ReleaseNamespace).CreateToken(t.Context(), "latch", request, metav1.CreateOptions{})
	must.NoError(t, err)
	config := rest.AnonymousClientConfig(c.Config)
	config.BearerToken = token.Status.Token
	client, err := kubernetes.NewForConfig(config)
	must.NoError(t, err)
	return client.CoreV1().RESTClient()
}

func (r *release) admission(t *testing.T) {
	pod := r.daemonPod(t, r.nodes[1])
	daemon, unbound := r.asDaemon(t, &authenticationv1.BoundObjectReference{Kind: "Pod", Name: pod.Name}), r.asDaemon(t, nil)
	pods := "namespaces/" + r.ns.Name + "/pods/"
	ownPod, otherPod := pods+r.untrustedPods[1].Name, pods+r.untrustedPods[0].Name
	ownNode, otherNode := "nodes/"+r.nodes[1].Name, "nodes/"+r.nodes[0].Name
	condition := func(kind string) string {
		return fmt.Sprintf(`{"status":{"conditions":[{"type":%q,"status":"False"}]}}`, kind)
	}
	annotation := func(key, value string) string { return fmt.Sprintf(`{"metadata":{"annotations":{%q:%q}}}`, key, value) }

	for _, c := range []struct {
		client               rest.Interface
		path, patch, refusal string
	}{
		{daemon, ownPod + "/status", condition(api.PodCondition), ""},
		{daemon, otherPod + "/status", condition(api.PodCondition), "only to its own node"},
		{unbound, ownPod + "/status", condition(api.PodCondition), "only to its own node"},
		{daemon, ownPod + "/status", condition("Ready"), "no condition but"},
		{daemon, ownPod + "/status", condition("example.com/gate"), "no condition but"},
		{daemon, ownPod + "/status", `{"status":{"message":"added"}}`, "change to status"},
		{daemon, ownPod + "/status", `{"status":{"phase":"Failed"}}`, "change to status"},
		{daemon, ownPod + "/status", `{"status":{"podIP":null,"podIPs":null}}`, "change to status"},
		{daemon, ownPod + "/status", `{"metadata":{"labels":{"app":"client"}}}`, "change to metadata"},
		{daemon, ownPod, `{"metadata":{"labels":{"app":"client"}}}`, "cannot patch"},
		{daemon, otherNode, `{"spec":{"taints":null}}`, "only to its own node"},
		{daemon, ownNode, `{"spec":{"taints":null}}`, "only remove the taint"},
		{daemon, ownNode, `{"spec":{"taints":[{"key":"other","value":"1","effect":"PreferNoSchedule"},{"key":"latch/not-ready","effect":"NoExecute"}]}}`, "only remove the taint"},
		{daemon, ownNode, `{"spec":{"unschedulable":true}}`, "change to spec"},
		{daemon, ownNode, `{"metadata":{"labels":{"zone":"a"}}}`, "change to metadata"},
		{daemon, ownNode, annotation(api.NodeAddresses, "10.9.0.2"), ""},
		{daemon, otherNode, annotation(api.NodeAddresses, "10.9.0.2"), "only to its own node"},
		{daemon, ownNode, annotation(api.NodeAddresses, strings.Repeat("10.9.0.2,", 300)), "too long"},
		{daemon, ownNode, annotation("projectcalico.org/IPv4VXLANTunnelAddr", "10.9.0.2"), "no annotation but"},
		{daemon, ownNode, `{"metadata":{"annotations":null}}`, "no annotation but"},
		{daemon, ownNode, `{"spec":{"podCIDR":"10.9.0.0/24","podCIDRs":["10.9.0.0/24"]}}`, "spec"},
		{daemon, ownPod + "/status", annotation(api.NodeAddresses, "10.9.0.2"), "change to metadata"},
		{daemon, ownNode + "/status", `{"status":{"phase":"Terminated"}}`, "cannot patch"},
	} {
		err := c.client.Patch(types.StrategicMergePatchType).AbsPath("/api/v1", c.path).Param("dryRun", "All").
			Body([]byte(c.patch)).Do(t.Context()).Error()
		if (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%s %s: got %v, want refusal %q", c.path, c.patch, err, c.refusal)
		}
	}

	// A provisioner may put the taint back, on a node that has no other.
	r.kubectl(t, "taint", "node", r.nodes[1].Name, "other-", "startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready:NoSchedule")
	must.Within(t, clusterlab.Patience, func() error {
		if taints := r.kubectl(t, "get", "node", r.nodes[1].Name, "-o", "jsonpath={.spec.taints}"); taints != "" {
			return fmt.Errorf("taints = %s", taints)
		}
		return nil
	})
}
