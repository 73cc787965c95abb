//go:build e2e

package lifecycle

import (
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/api"
	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

var preflightOnly = flag.Bool("preflight-only", false, "install the chart with preflight.only first")

// release is a cluster with a client, a server and an untrusted pod on each node.
type release struct {
	*cluster
	clients, servers, untrustedPods []*clusterlab.Pod
}

// newRelease starts the pods, and allowed traffic between them.
func newRelease(t *testing.T) (*release, *traffic) {
	r := &release{cluster: connect(t)}
	var specs []clusterlab.PodSpec
	for _, app := range []string{"client", "server", "untrusted"} {
		for _, n := range r.nodes {
			specs = append(specs, clusterlab.PodSpec{Name: app + "-" + n.Name, App: app, Node: n.Name, Args: echo})
		}
	}
	service := r.ns.Service("server", 90, echoPort)
	pods := r.ns.Pods(specs...)
	r.clients, r.servers, r.untrustedPods = pods[0:2], pods[2:4], pods[4:6]
	allowed := newTraffic(t)
	for i, client := range r.clients {
		allowed.allowed(t, client, slices.Concat(r.servers[1-i].Port(echoPort), r.servers[i].Port(echoPort)[:1], service[i:i+1])...)
	}
	return r, allowed
}

// Allowed traffic runs from before the install until after the uninstall.
func TestHelmRelease(t *testing.T) {
	r, allowed := newRelease(t)
	before := r.footprints(t)
	underTraffic := func(name string, f func(*testing.T)) {
		step(t, name, func(t *testing.T) {
			f(t)
			allowed.Flow(t)
		})
	}

	if *preflightOnly {
		underTraffic("the preflight passes each node and changes nothing", func(t *testing.T) {
			r.preflight(t)
			if after := r.footprints(t); !slices.Equal(after, before) {
				t.Errorf("the nodes had\n%s\nand have\n%s", before, after)
			}
		})
	}
	underTraffic("install adopts running pods, opens their gates and lifts the taint", r.install)
	step(t, "each container has its named capabilities and no more", r.confinement)
	step(t, "the admission policy confines each daemon", r.admission)
	underTraffic("the entry returns after each kind of rewrite", r.rewrites)
	underTraffic("upgrade and rollback never unchain or leak", r.upgrade)
	underTraffic("break-glass works through the API server", r.breakGlass)
	underTraffic("policy holds without the API server", r.outage)
	underTraffic("uninstall restores the nodes after a kill", func(t *testing.T) {
		links := append(r.nodes[0].links(t), r.nodes[1].links(t)...)
		// This is latchd's second death there, so the kubelet is slow to restart it.
		r.nodes[0].kill(t, "installer")
		r.nodes[0].kill(t, "latchd")
		r.helm(t, "uninstall", clusterlab.Release)
		r.expectRemoved(t, before)
		awaitDetached(t, links)
		awaitOpen(t, r.untrustedPods[0], r.servers[1])
		awaitOpen(t, r.untrustedPods[1], r.servers[0])
	})
}

func (r *release) awaitEnforced(t *testing.T) {
	t.Helper()
	for i, server := range r.servers {
		awaitEnforced(t, server, r.clients[i], r.untrustedPods[i])
	}
}

// forbidden starts traffic that must never pass, from each untrusted pod to each server.
func (r *release) forbidden(t *testing.T) *traffic {
	t.Helper()
	tr := newTraffic(t)
	for i, untrusted := range r.untrustedPods {
		tr.forbidden(t, untrusted, r.servers[0].Port(echoPort)[i], r.servers[1].Port(echoPort)[i])
	}
	return tr
}

func (c *cluster) create(t *testing.T, spec clusterlab.PodSpec, edit func(*corev1.PodSpec)) {
	t.Helper()
	pod := c.ns.Object(spec)
	edit(&pod.Spec)
	_, err := c.Client.CoreV1().Pods(c.ns.Name).Create(t.Context(), pod, metav1.CreateOptions{})
	must.NoError(t, err)
}

// awaitCondition waits until a pod's condition is false for the reason.
func (c *cluster) awaitCondition(t *testing.T, name string, kind corev1.PodConditionType, reason string) {
	t.Helper()
	must.Within(t, clusterlab.Patience, func() error {
		pod, err := c.Client.CoreV1().Pods(c.ns.Name).Get(t.Context(), name, metav1.GetOptions{})
		if err != nil || slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == kind && c.Reason == reason
		}) {
			return err
		}
		return fmt.Errorf("%s has conditions %v, want %s for %s", name, pod.Status.Conditions, reason, kind)
	})
}

// preflight takes the steps of docs/install.md.
func (r *release) preflight(t *testing.T) {
	r.helm(t, "install", clusterlab.Release, "install/chart", "--set", "preflight.only=true,image.repository="+clusterlab.ImageRepository, "--set-string", "image.tag="+firstTag)
	must.Within(t, clusterlab.Patience, func() error {
		logs, err := r.lab.Kubectl("--namespace", clusterlab.ReleaseNamespace, "logs", "-l", "app.kubernetes.io/name=latch-preflight", "-c", "preflight", "--prefix", "--tail=-1")
		for _, words := range []string{"Policy can be enforced on this node.", "containerd, with ", "3 running"} {
			if strings.Count(logs, words) != len(r.nodes) {
				return errors.Join(fmt.Errorf("not every node says %q:\n%s", words, logs), err)
			}
		}
		t.Log(logs)
		return nil
	})
	r.helm(t, "uninstall", clusterlab.Release)
}

func (r *release) install(t *testing.T) {
	tainted := r.nodes[1]
	gate := func(pod *corev1.PodSpec) {
		pod.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: api.PodCondition}}
	}
	r.kubectl(t, "taint", "node", tainted.Name, "latch/not-ready:NoSchedule", "other=1:PreferNoSchedule")
	r.create(t, clusterlab.PodSpec{Name: "early", Node: r.nodes[0].Name}, gate)
	r.create(t, clusterlab.PodSpec{Name: "waiting"}, func(pod *corev1.PodSpec) {
		gate(pod)
		pod.NodeSelector = map[string]string{corev1.LabelHostname: tainted.Name}
	})
	r.awaitCondition(t, "early", corev1.PodReady, "ReadinessGatesNotReady")
	r.awaitCondition(t, "waiting", corev1.PodScheduled, corev1.PodReasonUnschedulable)
	awaitOpen(t, r.untrustedPods[0], r.servers[1])

	must.NoError(t, r.lab.InstallChart(firstTag))
	r.awaitEnforced(t)
	if !r.nodes[0].adopted(t, r.ns.WaitForPod("early")) {
		t.Error("a pod from before the install is not reported as adopted")
	}
	if tainted.adopted(t, r.ns.WaitForPod("waiting")) {
		t.Error("the taint was lifted before the chain was in place")
	}
	if got := r.kubectl(t, "get", "node", tainted.Name, "-o", "jsonpath={.spec.taints[*].key}"); got != "other" {
		t.Errorf("taints = %q, want only the one that is not ours", got)
	}
}

func (r *release) rewrites(t *testing.T) {
	n := r.nodes[0]
	file, chained := n.path(t, clusterlab.ConflistPath), n.conflist(t)
	clean := strings.Replace(chained, `,{"type":"latch"}`, "", 1)
	if clean == chained {
		t.Fatalf("not chained: %s", chained)
	}
	write := func(file, text string) error { return os.WriteFile(file, []byte(text), 0o644) }
	renamed := func(text string) error { return errors.Join(write(file+".new", text), os.Rename(file+".new", file)) }
	inPlace := func(text string) error { return write(file, text) }
	recreated := func(text string) error {
		must.NoError(t, os.Remove(file))
		must.Within(t, clusterlab.Patience, func() error {
			if log := r.kubectl(t, "logs", "-c", "installer", r.daemonPod(t, n).Name); !strings.Contains(log, "waiting for the primary") {
				return fmt.Errorf("the installer does not say that it waits: %s", log)
			}
			return nil
		})
		return write(file, text)
	}
	replace := func(rewrite func(string) error, setting string) {
		edit := strings.NewReplacer(`"ipam"`, setting+`"ipam"`)
		must.NoError(t, rewrite(edit.Replace(clean)))
		must.Within(t, clusterlab.Patience, func() error {
			if got := n.conflist(t); got != edit.Replace(chained) {
				return fmt.Errorf("the conflist is %s", got)
			}
			return nil
		})
	}
	for i, rewrite := range []func(string) error{renamed, inPlace, recreated} {
		replace(rewrite, fmt.Sprintf(`"mtu": %d, `, 1400+i))
	}

	pod := r.ns.Pods(clusterlab.PodSpec{Name: "after-rewrite", Node: n.Name})[0]
	if n.adopted(t, pod) {
		t.Error("the runtime started a pod without the plugin")
	}
	if links := n.run(t, "ip", "link"); !strings.Contains(links, "mtu 1402") {
		t.Errorf("the pod lacks the primary's last setting:\n%s", links)
	}
	replace(renamed, "")
}

func (r *release) upgrade(t *testing.T) {
	forbidden := r.forbidden(t)
	for _, n := range r.nodes {
		file := n.path(t, clusterlab.ConflistPath)
		first, err := os.Stat(file)
		must.NoError(t, err)
		forbidden.repeat("the conflist of "+n.Name, beat, func() error {
			now, err := os.Stat(file)
			if err == nil && !now.ModTime().Equal(first.ModTime()) {
				return errors.New("it was rewritten")
			}
			return err
		})
	}
	expectImage := func(tag string) {
		for _, n := range r.nodes {
			if got := r.daemonPod(t, n).Spec.Containers[0].Image; got != clusterlab.ImageRepository+":"+tag {
				t.Errorf("%s runs %s, want the tag %s", n.Name, got, tag)
			}
		}
	}

	// This release reaches the API server at its own address, not through kube-proxy, and is privileged.
	host, port, err := net.SplitHostPort(strings.TrimPrefix(r.Config.Host, "https://"))
	must.NoError(t, err)
	must.NoError(t, r.lab.InstallChart(secondTag, "--set", "apiServer.host="+host+",apiServer.port="+port+",latchd.timeouts.halfClosed=2h,security.privileged=true"))
	expectImage(secondTag)
	r.helm(t, "rollback", clusterlab.Release)
	r.awaitRollout(t)
	expectImage(firstTag)
	forbidden.Flow(t)
}

func (r *release) breakGlass(t *testing.T) {
	pod := r.daemonPod(t, r.nodes[0]).Name
	r.kubectl(t, "exec", pod, "--", "latchd", "disable")
	r.expectOpenAtOnce(t)
	r.kubectl(t, "debug", "node/"+r.nodes[0].Name, "--profile=sysadmin", "--image="+clusterlab.ImageRepository+":"+firstTag, "--",
		"latchd", "enable", "--run-dir", "/host/run/latch", "--bpf-dir", "/host/sys/fs/bpf/latch")
	r.awaitEnforced(t)
}

// expectOpenAtOnce wants the first node to pass a first datagram, and the second to enforce.
func (r *release) expectOpenAtOnce(t *testing.T) {
	t.Helper()
	for i := range 2 {
		must.NoError(t, ask(r.untrustedPods[0], r.servers[0].Port(echoPort)[i], lossLimit))
		must.NoError(t, checkEnforced(r.servers[1].Port(echoPort)[i], r.clients[1], r.untrustedPods[1]))
	}
}

func (r *release) outage(t *testing.T) {
	n, forbidden, start := r.nodes[0], r.forbidden(t), time.Now()
	must.NoError(t, r.lab.StopAPIServer())
	n.awaitStatus(t, "stale since the outage", func(s *adminv1.StatusResponse) bool {
		since := s.GetSource().GetStaleSince()
		return since != nil && since.AsTime().After(start.Add(-time.Minute)) && len(s.GetSource().GetProblems()) > 0
	})

	n.kill(t, "latchd")
	n.awaitStatus(t, "a new daemon that has not synced, and says why", func(s *adminv1.StatusResponse) bool {
		return !s.GetReady() && !s.GetSource().GetSynced() && len(s.GetSource().GetProblems()) > 0
	})
	forbidden.Stop(t)

	n.latchdFromImage(t, "disable")
	r.expectOpenAtOnce(t)
	n.latchdFromImage(t, "enable")
	r.awaitEnforced(t)

	forbidden = r.forbidden(t)
	must.NoError(t, r.lab.StartAPIServer())
	for _, n := range r.nodes {
		n.awaitStatus(t, "ready and current", func(s *adminv1.StatusResponse) bool {
			return s.GetReady() && s.GetSource().GetStaleSince() == nil
		})
	}
	forbidden.Flow(t)
}

func (c *cluster) daemonPod(t *testing.T, n node) corev1.Pod {
	t.Helper()
	pods, err := c.Client.CoreV1().Pods(clusterlab.ReleaseNamespace).List(t.Context(), metav1.ListOptions{
		LabelSelector: "app.kubernetes.io/name=latch", FieldSelector: "spec.nodeName=" + n.Name,
	})
	must.NoError(t, err)
	if len(pods.Items) != 1 {
		t.Fatalf("%s has %d daemon pods", n.Name, len(pods.Items))
	}
	return pods.Items[0]
}

func (c *cluster) footprints(t *testing.T) []string {
	t.Helper()
	return []string{c.nodes[0].footprint(t), c.nodes[1].footprint(t)}
}

// expectRemoved wants the nodes as they were, no object of ours, and pods that start and stop.
func (c *cluster) expectRemoved(t *testing.T, before []string) {
	t.Helper()
	for i, after := range c.footprints(t) {
		if after != before[i] {
			t.Errorf("%s has\n%s\nwant\n%s", c.nodes[i].Name, after, before[i])
		}
	}
	c.awaitTainted(t)
	c.ns.Pods(clusterlab.PodSpec{Name: "late-0", Node: c.nodes[0].Name}, clusterlab.PodSpec{Name: "late-1", Node: c.nodes[1].Name})
	// These started with the plugin, or after it.
	c.kubectl(t, "delete", "pods", "--namespace", c.ns.Name, "--selector", "app notin (client,server,untrusted)", "--timeout", clusterlab.Patience.String())
	must.Within(t, clusterlab.Patience, func() error {
		kinds := "pods,daemonsets,deployments,jobs,services,configmaps,leases,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings," +
			"validatingadmissionpolicies,validatingadmissionpolicybindings,mutatingadmissionpolicies,customresourcedefinitions"
		for object := range strings.FieldsSeq(c.kubectl(t, "get", kinds, "-o", "name")) {
			// Reports and statuses go with their kinds. The kind of users' policies stays.
			if strings.Contains(strings.ReplaceAll(object, ".latch-policy", "/latch"), "/latch") && !strings.Contains(object, "/latchnetworkpolicies") {
				return fmt.Errorf("%s is left", object)
			}
		}
		return nil
	})
}
