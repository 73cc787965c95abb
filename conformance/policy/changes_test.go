package policy_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const serverAdmitsClients = `podSelector: {matchLabels: {app: server}}, ingress: [{from: [{podSelector: {matchLabels: {app: client}}}]}]`

func TestPolicyChangesApplyLive(t *testing.T) {
	eachPrimary(t, func(_ *testing.T, c *cluster) {
		server, client, other := c.Pod("server", "app=server"), c.Pod("client", "app=client"), c.Pod("other")
		kept, cut, outward := lab.HoldAll(c.T, client, server, 80), lab.HoldAll(c.T, other, server, 80), lab.HoldAll(c.T, server, other, 80)

		c.Policy("p", serverAdmitsClients)
		c.Expect(allow(client, server, web), deny(other, server, web))
		lab.ExpectAlive(c.T, kept...)
		lab.ExpectAlive(c.T, outward...)
		lab.ExpectCut(c.T, server, cut...)

		c.Policy("p", `podSelector: {matchLabels: {app: server}}, ingress: [{ports: [{port: 81}]}]`)
		c.Expect(deny(client, server, web), allow(client, server, tcp(81)), allow(other, server, tcp(81)))

		c.Remove(lab.PolicyFile("p"))
		c.Expect(allow(client, server, web), allow(other, server, web))
		lab.ExpectAlive(c.T, outward...)
	})
}

func TestDirectoryIsWatchedWithoutPrompting(t *testing.T) {
	c := newCluster(t, lab.NodeConfig{})
	server, other := c.Pod("server", "app=server"), c.Pod("other")
	c.Write("p.yml", lab.NetworkPolicy("p", serverAdmitsClients))
	must.Eventually(t, func() error { return lab.Verify(deny(other, server, web)) })
	must.NoError(t, os.Remove(filepath.Join(c.Node.ManifestDir, "p.yml")))
	// TCP keeps trying until the policy has gone.
	c.Expect(allow(other, server, web))
}

func TestPodLabelChangesApplyLive(t *testing.T) {
	c := newCluster(t, lab.NodeConfig{})
	c.Policy("p", serverAdmitsClients)
	server, sibling := c.Pod("server", "app=server"), c.Pod("sibling", "app=server")
	for _, client := range []*lab.Pod{c.Pod("near"), c.SecondNode().AddPod(lab.Spec("far"))} {
		c.Expect(deny(client, server, web))
		client.Relabel(lab.Labels{"app": "client"})
		held := lab.HoldAll(c.T, client, server, 80)
		client.Relabel(lab.Labels{"app": "client", "unrelated": "label"})
		lab.ExpectAlive(c.T, held...)
		client.Relabel(nil)
		lab.ExpectCut(c.T, server, held...)

		server.Relabel(nil)
		c.Expect(allow(client, server, web), deny(client, sibling, web))
		server.Relabel(lab.Labels{"app": "server"})
		c.Expect(deny(client, server, web))
	}
}

func TestNamespaceLabelChangesApplyLive(t *testing.T) {
	eachWay(t, lab.NodeConfig{}, func(c *cluster, w way) {
		w.policy("p", rule{peers: `{namespaceSelector: {matchLabels: {team: blue}}}`})
		c.Namespace("two", lab.Labels{"team": "blue"})
		one, two := c.Pod("one/peer"), c.Pod("two/peer")
		c.Expect(w.deny(one, web), w.allow(two, web))
		c.Namespace("one", lab.Labels{"team": "blue"})
		c.Expect(w.allow(one, web), w.allow(two, web))
		c.Namespace("two", lab.Labels{"team": "red"})
		c.Expect(w.allow(one, web), w.deny(two, web))
	})
}

func TestEditedSelectorReleasesPods(t *testing.T) {
	c := newCluster(t, lab.NodeConfig{})
	a, b, outside := c.Pod("a", "app=a"), c.Pod("b", "app=b"), c.outside("198.51.100.7")
	c.Policy("p", `podSelector: {matchLabels: {app: a}}, policyTypes: [Ingress, Egress]`)
	c.Expect(deny(outside, a, web), deny(a, outside, web), allow(outside, b, web), allow(b, outside, web))
	c.Policy("p", `podSelector: {matchExpressions: [{key: app, operator: NotIn, values: [a]}]}, policyTypes: [Ingress, Egress]`)
	c.Expect(allow(outside, a, web), allow(a, outside, web), deny(outside, b, web), deny(b, outside, web))
}

func TestTerminatingPodKeepsRightsAndLimits(t *testing.T) {
	eachPrimary(t, func(t *testing.T, c *cluster) {
		c.Policy("server", serverAdmitsClients)
		c.Policy("client", `podSelector: {matchLabels: {app: client}}, egress: [{to: [{podSelector: {matchLabels: {app: server}}}]}]`)
		client, other := c.Pod("client", "app=client"), c.Pod("other")
		near, far := c.Pod("near", "app=server"), c.SecondNode().AddPod(lab.Spec("far", "app=server"))
		heldNear, heldFar := lab.HoldAll(c.T, client, near, 80), lab.HoldAll(c.T, client, far, 80)

		client.Update(func(pod *corev1.Pod) { pod.DeletionTimestamp = &metav1.Time{Time: time.Now()} })
		c.Expect(allow(client, near, web), allow(client, far, web), deny(client, other, web), deny(other, client, web))
		lab.ExpectAlive(c.T, heldNear...)
		lab.ExpectAlive(c.T, heldFar...)

		// After a forced deletion only the pod's own node still knows it.
		must.NoError(t, client.RemoveObject())
		c.Sync()
		c.Expect(allow(client, near, web), deny(client, other, web), deny(other, client, web))
		lab.ExpectAlive(c.T, heldNear...)
	})
}

func TestSuccessorInheritsNothing(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"client", "untrusted"} {
		t.Run("named "+name, func(t *testing.T) {
			c := newCluster(t, lab.NodeConfig{})
			c.Policy("server", serverAdmitsClients)
			c.Policy("client", `podSelector: {matchLabels: {app: client}}, egress: [{to: [{podSelector: {matchLabels: {app: server}}}]}]`)
			servers := []*lab.Pod{c.Pod("near", "app=server"), c.SecondNode().AddPod(lab.Spec("far", "app=server"))}
			old, other := c.Pod("client", "app=client"), c.Pod("other")
			const sourcePort = 5000
			flows := func(from *lab.Pod, wait time.Duration) (probes []lab.Probe) {
				for i, server := range servers {
					lab.Serve(t, server, udp(80))
					for _, addr := range server.Addrs {
						probes = append(probes, lab.Probe{From: from, To: addr, Port: udp(80), SourcePort: sourcePort + uint16(i), Wait: wait})
					}
				}
				return probes
			}
			for _, probe := range flows(old, must.Patience()) {
				must.NoError(t, probe.Run().Err)
			}

			// The old pod's object lingers, unless the new one takes its name.
			must.NoError(t, old.Del())
			old.Update(func(pod *corev1.Pod) { pod.DeletionTimestamp = &metav1.Time{Time: time.Now()} })
			successor := c.Node.AddPod(lab.PodSpec{Name: name, Addrs: old.Addrs})

			for _, probe := range flows(successor, lab.Silence()) {
				if result := probe.Run(); result.Outcome != lab.Dropped {
					t.Errorf("%s, on the old pod's flow: %s", probe, result.Outcome)
				}
			}
			c.Expect(
				deny(successor, servers[0], web), deny(successor, servers[1], web),
				allow(successor, other, web), allow(other, successor, web))
			for _, server := range servers {
				if sources := lab.Serve(t, server, udp(80)).Sources(); len(sources) != len(old.Addrs) {
					t.Errorf("%s had datagrams from %v, want only the old pod's", server.Name, sources)
				}
			}
		})
	}
}

func TestFinishedPodGivesUpItsAddress(t *testing.T) {
	c := newCluster(t, lab.NodeConfig{})
	c.Policy("p", serverAdmitsClients)
	server := c.Pod("server", "app=server")
	// This node has no daemon, so the server's node goes by the pod's status alone.
	job := c.AddNode(lab.NodeConfig{NoLatch: true, NoDaemon: true}).AddPod(lab.Spec("job", "app=client"))
	for _, phase := range []corev1.PodPhase{corev1.PodSucceeded, corev1.PodFailed} {
		job.Update(func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodPending })
		c.Expect(allow(job, server, web))
		job.Update(func(pod *corev1.Pod) { pod.Status.Phase = phase })
		c.Expect(deny(job, server, web))
	}
}

func TestBrokenEditLeavesTheLastGoodPolicy(t *testing.T) {
	c := newCluster(t, lab.NodeConfig{})
	server, client, other := c.Pod("server", "app=server"), c.Pod("client", "app=client"), c.Pod("other")
	c.Policy("restrict", serverAdmitsClients)
	file := lab.PolicyFile("restrict")

	for i, edit := range []struct {
		text  string
		words []string
	}{
		{lab.NetworkPolicy("restrict", `podSelector: {}, ingress: [{form: []}]`), []string{"default/restrict", "form"}},
		{lab.NetworkPolicy("restrict", `podSelector: {}, ingress: [{ports: [{port: 70000}]}]`), []string{"default/restrict", "spec.ingress[0].ports[0].port"}},
		{lab.NetworkPolicy("restrict", `podSelector: {}, ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/33}}]}]`), []string{"default/restrict", "ipBlock.cidr"}},
		{lab.NetworkPolicy("restrict", `podSelector: {}, ingress: everything`), []string{"default/restrict", "spec.ingress"}},
		{lab.NetworkPolicy("restrict", `podSelector: {`), nil},
	} {
		c.Write(file, edit.text)
		problems := strings.Join(c.Node.Status().Source.Problems, "\n")
		for _, word := range append(edit.words, file) {
			if !strings.Contains(problems, word) {
				t.Errorf("edit %d: the status does not mention %q in %q", i, word, problems)
			}
		}
		// Other files go on working.
		late := c.Pod(fmt.Sprint("late-", i), "app=server")
		c.Expect(allow(client, server, web), deny(other, server, web), allow(client, late, web), deny(other, late, web))
	}

	// A new daemon has never seen the good version, and must leave the kernel as it is.
	c.Node.Stop()
	c.Node.Launch()
	must.Eventually(t, func() error {
		if out := c.Node.Ctl("status"); !strings.Contains(out.Stdout, file) {
			return fmt.Errorf("the status does not name %s: %s", file, out)
		}
		return nil
	})
	c.Expect(allow(client, server, web), deny(other, server, web))

	c.Write(file, lab.NetworkPolicy("restrict", `podSelector: {}, ingress: [{}]`))
	c.Expect(allow(other, server, web))
	if problems := c.Node.Status().Source.Problems; len(problems) > 0 {
		t.Errorf("after the repair the status still has %q", problems)
	}
}
