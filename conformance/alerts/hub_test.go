//go:build e2e

package alerts_test

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const hubTarget, memberTarget = "hub", "member"

var hubAlerts = []string{"LatchWithoutHub", "LatchHubNotReady", "LatchHubWritesFailing", "LatchNodesWithoutDaemon", "LatchPoliciesNotEnforced"}

// injectHubFaults has one fault follow another, since they share a control plane.
func injectHubFaults(t *testing.T, p *prometheus) {
	l := lab.New(t)
	host, addr := l.AddOutside("198.51.100.1"), netip.MustParseAddr("198.51.100.1")
	host.Name = hubTarget
	plane := must.Get(controlplane.Start(controlplane.Options{Dir: filepath.Join(l.Dir, "plane"), Address: addr, Enter: host.Do}))
	t.Cleanup(plane.Stop)
	must.NoError(t, plane.InstallChartObjects())
	admin := kubernetes.NewForConfigOrDie(must.Get(plane.Config("admin", controlplane.Masters)))
	kubeconfigOf := func(account string) string {
		return must.Get(plane.Kubeconfig("system:serviceaccount:kube-system:"+account, "system:serviceaccounts"))
	}
	addPolicy := func(name string) {
		must.Get(admin.NetworkingV1().NetworkPolicies("default").Create(t.Context(), &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{}))
	}
	must.Get(admin.CoreV1().Nodes().Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: memberTarget}}, metav1.CreateOptions{}))
	addPolicy("first")

	node := l.AddNode(lab.NodeConfig{Name: memberTarget, NoDaemon: true, Flags: []string{"--metrics-address=:" + metricsPort, "--hub=198.51.100.1:9848"}})
	node.Kubeconfig = kubeconfigOf("latch")
	node.Start()
	p.connect(t, node.Host)
	p.awaitFiring(t, "LatchWithoutHub", memberTarget)

	hub := l.Spawn(host, exec.Command(lab.Build(t, lab.LatchHub), "--kubeconfig", kubeconfigOf("latch-hub"), "--metrics-address=:"+metricsPort))
	p.connect(t, host)
	must.Become(t, "all is well", func() bool {
		return !hub.Exited() && p.query(t, `latch_hub_policies{state="Enforced"} == 1`) != nil && p.query(t, `latch_source_from_hub == 1`) != nil &&
			p.query(t, `ALERTS{instance=~"%s|%s", alertname=~".*(Hub|Without|Policies).*"}`, hubTarget, memberTarget) == nil
	})
	for _, file := range []string{"install/chart/monitoring/alerts.yaml", "install/chart/monitoring/dashboard.json", "docs/monitoring.md"} {
		for _, name := range regexp.MustCompile(`latch_hub_\w+`).FindAllString(string(must.Get(os.ReadFile("../../"+file))), -1) {
			// The first needs a taint to exist, and the second a daemon that could not resume.
			if p.query(t, "%s", name) == nil && !regexp.MustCompile(`taint|snapshots`).MatchString(name) {
				t.Errorf("%s uses %s, which is not exported", file, name)
			}
		}
	}

	node.Stop()
	addPolicy("second")
	p.awaitFiring(t, "LatchNodesWithoutDaemon", hubTarget)
	p.awaitFiring(t, "LatchPoliciesNotEnforced", hubTarget)

	must.NoError(t, admin.RbacV1().ClusterRoleBindings().Delete(t.Context(), "latch-hub", metav1.DeleteOptions{}))
	changes, n := lab.NewTraffic(t), 0
	lab.Repeat(changes, []string{"policy"}, scrapeInterval()/2, func(name string) error { n++; addPolicy(fmt.Sprint(name, n)); return nil })
	p.awaitFiring(t, "LatchHubWritesFailing", hubTarget)
	changes.Stop(t)

	plane.StopAPIServer()
	p.awaitFiring(t, "LatchHubNotReady", hubTarget)
}
