//go:build e2e

package lifecycle

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

// startKubeRouter runs the policy controller that k3s embeds, until stop or the test's end.
func (c *cluster) startKubeRouter(t *testing.T) (stop func()) {
	must.NoError(t, clusterlab.CopyNeighbours(c.lab.Dir(), "./kuberouter"))
	var stops []func()
	for _, n := range c.nodes {
		log, err := os.Create(filepath.Join(t.TempDir(), "log"))
		must.NoError(t, err)
		cmd := n.Command(filepath.Join(c.lab.Dir(), "kuberouter"), "-kubeconfig", c.lab.Kubeconfig(), "-services", "10.96.0.0/16")
		// nsenter forks, so the controller is reached through its group.
		cmd.Stderr, cmd.SysProcAttr = log, &syscall.SysProcAttr{Setpgid: true}
		must.NoError(t, cmd.Start())
		end := sync.OnceFunc(func() {
			must.NoError(t, syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL))
			_, _ = cmd.Wait(), log.Close()
		})
		stops = append(stops, end)
		t.Cleanup(func() {
			end()
			if t.Failed() {
				t.Logf("kube-router on %s said:\n%.2000s", n.Name, must.Get(os.ReadFile(log.Name())))
			}
		})
	}
	return func() {
		for _, end := range stops {
			end()
		}
	}
}

// documentedCleanUp returns the commands that the manual gives for kube-router's rules.
func documentedCleanUp(t *testing.T) string {
	page := must.Get(os.ReadFile("../../../docs/primaries.md"))
	found := regexp.MustCompile("```sh\n([^`]*KUBE-ROUTER[^`]*)```").FindSubmatch(page)
	if found == nil {
		t.Fatal("the manual has no commands for kube-router's rules")
	}
	return string(found[1])
}

// unanswered is forbidden for an engine that refuses where Latch drops. It waits for the first refusal.
func (tr *traffic) unanswered(t *testing.T, from *clusterlab.Pod, addresses ...netip.AddrPort) {
	t.Helper()
	for _, to := range addresses {
		must.Within(t, clusterlab.Patience, func() error {
			if err := ask(from, to, silence); !errors.Is(err, syscall.ECONNREFUSED) {
				return errors.Join(fmt.Errorf("%s to %s is not refused", from.Name, to), err)
			}
			return nil
		})
		conn := hold(t, from, "udp", to)
		tr.repeat(fmt.Sprintf("forbidden udp from %s to %s", from.Name, to), beat/5, func() error {
			if err := clusterlab.Exchange(conn, beat/5); err == nil {
				return errors.New("it was answered")
			}
			return nil
		})
	}
}

// Allowed and forbidden traffic runs from before the install until kube-router, which has only IPv4, has gone.
func TestMoveFromKubeRouter(t *testing.T) {
	r := &release{cluster: connect(t)}
	before := r.footprints(t)
	var specs []clusterlab.PodSpec
	for _, app := range []string{"client", "server", "untrusted"} {
		for _, n := range r.nodes {
			specs = append(specs, clusterlab.PodSpec{Name: app + "-" + n.Name, App: app, Node: n.Name, Args: echo})
		}
	}
	service, pods := r.ns.Service("server", 90, echoPort), r.ns.Pods(specs...)
	r.clients, r.servers, r.untrustedPods = pods[0:2], pods[2:4], pods[4:6]
	awaitOpen(t, r.untrustedPods[0], r.servers[1])

	stopKubeRouter := r.startKubeRouter(t)
	allowed, forbidden := newTraffic(t), newTraffic(t)
	for i, untrusted := range r.untrustedPods {
		forbidden.unanswered(t, untrusted, r.servers[0].Port(echoPort)[0], r.servers[1].Port(echoPort)[0])
		forbidden.unanswered(t, r.clients[1-i], untrusted.Port(echoPort)[0])
	}
	for i, client := range r.clients {
		allowed.allowed(t, client, slices.Concat(r.servers[1-i].Port(echoPort), r.servers[i].Port(echoPort)[:1], service[i:i+1])...)
	}
	underTraffic := func(name string, f func(*testing.T)) {
		step(t, name, func(t *testing.T) {
			f(t)
			allowed.Flow(t)
			forbidden.Flow(t)
		})
	}

	underTraffic("Latch is installed beside kube-router", func(t *testing.T) {
		must.NoError(t, r.lab.InstallChart(firstTag))
		for _, n := range r.nodes {
			n.awaitStatus(t, "every pod is enforced", func(s *adminv1.StatusResponse) bool {
				return s.PodStates["Enforced"] >= 3 && s.PodStates["Pending"] == 0 && len(s.Pods)+len(s.Problems) == 0
			})
		}
	})
	var late *clusterlab.Pod
	underTraffic("the rules that kube-router leaves keep a new client out", func(t *testing.T) {
		stopKubeRouter()
		late = r.ns.Pods(clusterlab.PodSpec{Name: "late", App: "client", Node: r.nodes[0].Name})[0]
		if err := ask(late, r.servers[0].Port(echoPort)[0], silence); err == nil {
			t.Error("the server answered, so the next step would show nothing")
		}
	})
	underTraffic("the manual's commands leave every decision to Latch", func(t *testing.T) {
		for _, n := range r.nodes {
			n.run(t, "sh", "-ec", documentedCleanUp(t))
			for _, save := range []string{"iptables-save", "ip6tables-save"} {
				if rules := n.run(t, save); strings.Contains(rules, "-j KUBE-ROUTER") {
					t.Errorf("%s on %s still has a way into kube-router's chains:\n%s", save, n.Name, rules)
				}
			}
		}
		for _, server := range r.servers {
			awaitEnforced(t, server, late, r.untrustedPods[0])
		}
	})
	allowed.Stop(t)
	forbidden.Stop(t)

	r.helm(t, "uninstall", clusterlab.Release)
	r.expectRemoved(t, before)
	awaitOpen(t, r.untrustedPods[0], r.servers[1])
}
