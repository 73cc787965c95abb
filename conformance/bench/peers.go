package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

var buildKubeRouter = sync.OnceValue(func() error { return clusterlab.CopyNeighbours(lab.BinDir(), "./kuberouter") })

// kubeRouterSite has the controller of kube-router v2.1.0 running.
func kubeRouterSite(t lab.T, l layout) *site {
	s := servedSite(t, l)
	must.NoError(t, buildKubeRouter())
	cmd := exec.Command(filepath.Join(lab.BinDir(), "kuberouter"), "-kubeconfig", s.node.Kubeconfig, "-services", "10.96.0.0/16")
	cmd.Env = append(os.Environ(), "NODE_NAME="+s.node.Name)
	s.controller = s.lab.Spawn(s.node, cmd)
	must.Within(t, 10*must.Patience(), func() error {
		if s.controller.Exited() {
			t.Fatalf("kube-router has ended")
		}
		if out := s.node.Exec("iptables", "-S", "KUBE-ROUTER-FORWARD"); !strings.Contains(out.Stdout, "KUBE-POD-FW") {
			time.Sleep(200 * time.Millisecond)
			return fmt.Errorf("kube-router has no rule for the pods: %s", out)
		}
		return nil
	})
	s.awaitEnforced(t)
	return s
}

// kubeRouterRules has only what the controller leaves behind. Under churn it would rewrite them without
// pause, and take the CPU from every contender.
func kubeRouterRules(t lab.T, l layout) *site {
	s := kubeRouterSite(t, l)
	_ = s.controller.End(syscall.SIGKILL)
	return s
}

// nftablesSite costs the same for any number of policies: a known connection passes
// at once, and a new one takes a verdict map and a set for each direction.
func nftablesSite(t lab.T, l layout) *site {
	s := openSite(t, l)
	var allowed, isolated []string
	for i := range l.policies {
		allowed = append(allowed, fmt.Sprint(memberOf(teamOf(i)), " . ", portOf(i)))
		if teamOf(i) == teamOf(l.policies/2) {
			allowed = append(allowed, fmt.Sprint(s.client.Addr(lab.IPv4), " . ", portOf(i)), fmt.Sprint(s.server.Addr(lab.IPv4), " . ", portOf(i)))
		}
	}
	for _, pod := range slices.DeleteFunc(s.enforcedPods(), func(*lab.Pod) bool { return l.enforced == unselected }) {
		isolated = append(isolated, pod.Addr(lab.IPv4).String()+" : jump CHAIN")
	}
	pods := strings.Join(append(isolated, "192.0.2.2 : jump CHAIN"), ", ")
	cmd := exec.Command("nft", "-f", "-")
	cmd.Stdin = strings.NewReader(fmt.Sprintf(`table ip byhand {
		set allowed { type ipv4_addr . inet_service; elements = { %s }; }
		chain outward { ip daddr . tcp dport @allowed return; drop; }
		chain inward { ip saddr . tcp dport @allowed return; drop; }
		chain forward {
			type filter hook forward priority 0;
			ct state established,related accept
			ip saddr vmap { %s }
			ip daddr vmap { %s }
		}
	}`, strings.Join(allowed, ", "), strings.ReplaceAll(pods, "CHAIN", "outward"), strings.ReplaceAll(pods, "CHAIN", "inward")))
	if out := s.node.ExecCmd(cmd); out.Code != 0 {
		t.Fatalf("nft: %s", out)
	}
	s.awaitEnforced(t)
	return s
}

// firstPacket times a new policy from the API server's event to the first connection that it allows.
func firstPacket(t lab.T) (rows []row) {
	measure := func(newSite func(lab.T, layout) *site) (rest, churning sample) {
		lab.Scope(t, func(t lab.T) {
			s := newSite(t, layout{size(1000, 3), bothEnds})
			series := func(first int) (took sample) {
				for i := first; i < first+size(7, 1); i++ {
					took = append(took, s.timeNewPolicy(t, s.policies+i))
					time.Sleep(size(300*time.Millisecond+time.Duration(i)*37*time.Millisecond%300, 0))
				}
				return took
			}
			rest = series(0)
			churn(changesPerSecond, s.cluster, s.api.Write, func() { churning = series(100) })
		})
		return rest, churning
	}
	rest, churning := measure(latchSite)
	peerAtRest, peer := measure(kubeRouterSite)
	if t.Failed() {
		return nil
	}
	lead := peer.median() / churning.median()
	return []row{{
		"A stored policy to its first packet, beside 1,000 that select both pods",
		fmt.Sprintf("%s ms, at rest %.1f; %.0f times sooner", churning.spread(1), rest.median(), lead),
		fmt.Sprintf("kube-router %s ms, at rest %.0f", peer.spread(0), peerAtRest.median()), atLeast(lead, 20),
	}}
}

func (s *site) timeNewPolicy(t lab.T, i int) (ms float64) {
	lab.Serve(t, s.server, lab.TCP(portOf(i)))
	probe := lab.Probe{From: s.client, To: s.server.Addr(lab.IPv4), Port: lab.TCP(portOf(i)), Wait: time.Millisecond}
	sent := s.api.Write(s.policy(i, teamOf(s.policies/2), portOf(i)), false)
	for probe.Run().Outcome != lab.Allowed {
		if time.Since(sent) > must.Patience() {
			t.Fatalf("policy %d never took effect", i)
		}
		time.Sleep(time.Since(sent) / 50)
	}
	return time.Since(sent).Seconds() * 1000
}
