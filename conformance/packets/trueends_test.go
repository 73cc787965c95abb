//go:build !guest

package packets

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

var (
	endsSeed   = flag.Uint64("ends.seed", 1, "picks the policies of TestPacketsAgreeWithTheEvaluatorOnTheTrueEnds")
	endsRounds = flag.Int("ends.rounds", 8, "how many sets of policies it tries")
	endsFull   = flag.Bool("ends.full", false, "tries each network under both sets of hooks")
)

// The exceptions, as SECURITY.md names them.
const (
	hiddenSender   = "Masqueraded on another node"
	hiddenReceiver = "Translated on another node"
)

// A route is one way to dial a destination that is on the node "home", or outside.
type route struct {
	name string
	*service
	// translator is the one node that knows where the address leads. Nil is every node.
	translator *lab.Node
	// hider masquerades what crosses it on this route, and is not home.
	hider *lab.Node
}

// trueEnds has a pod and a node to dial at home, and sources there, on a far node and outside.
type trueEnds struct {
	*site
	home, far       *lab.Node
	vault, outsider *lab.Host
	nodeOf          map[*lab.Host]*lab.Node // of each pod
	sources         []*lab.Host
	routes          []route
	evaluator       adminv1.AdminServiceClient
}

func TestPacketsAgreeWithTheEvaluatorOnTheTrueEnds(t *testing.T) {
	var listed []string
	_, section, _ := strings.Cut(string(must.Get(os.ReadFile("../../SECURITY.md"))), "### Where a node does not see both ends\n")
	section, _, _ = strings.Cut(section, "\n#")
	for _, row := range regexp.MustCompile(`(?m)^\| \*\*(.+?)\*\*`).FindAllStringSubmatch(section, -1) {
		listed = append(listed, row[1])
	}
	slices.Sort(listed)

	test := func(t *testing.T, s *site, n network) {
		e := newTrueEnds(s, n)
		random := rand.New(rand.NewPCG(*endsSeed, 0))
		exceptions, outcomes := map[string]int{}, map[string]int{}
		for round := range *endsRounds {
			policies := e.randomPolicies(random)
			s.enforce(policies)
			var all []lab.Expectation
			for _, r := range e.routes {
				for _, from := range e.sources {
					for _, want := range e.expectations(r, from, exceptions) {
						all = append(all, want)
						outcomes[fmt.Sprint(r.name, " ", want.Want)]++
					}
				}
			}
			if err := e.verify(all); err != nil || t.Failed() {
				t.Fatalf("round %d of seed %d:\n%v\nunder\n%s", round, *endsSeed, err, policies)
			}
		}
		t.Logf("outcomes: %v\nverdicts that an exception changed: %v", outcomes, exceptions)
		if len(outcomes) != 2*len(e.routes) {
			t.Error("some route was never allowed, or never denied")
		}
		if met := slices.Sorted(maps.Keys(exceptions)); !slices.Equal(met, listed) {
			t.Errorf("the packets met the exceptions %q, and SECURITY.md lists %q", met, listed)
		}
	}
	networks := []network{routed, bridged, unfilteredBridge}
	if *endsFull {
		onEach(t, networks, test)
		return
	}
	t.Parallel()
	for i, n := range networks {
		hooks := hookSets[i%len(hookSets)]
		t.Run(n.name+", "+hooks.name, func(t *testing.T) {
			t.Parallel()
			test(t, newSite(t, hooks), n)
		})
	}
}

func newTrueEnds(s *site, n network) *trueEnds {
	t := s.t
	home, far, outsider := s.node(lab.NodeConfig{Primary: n.primary(t)}), s.node(lab.NodeConfig{Primary: n.primary(t)}), s.outside(1)
	// A wire carries no tc_index, but the lab's veths do.
	eraseTags(t, s.Router, home.Uplink, far.Uplink)
	vault, near, remote := s.pod(home, "vault/vault"), s.pod(home, "guests/near"), s.pod(far, "guests/remote")
	conn := must.Get(dialAdmin(home))
	t.Cleanup(func() { conn.Close() })
	e := &trueEnds{
		site: s, home: home, far: far, vault: vault.Host, outsider: outsider, evaluator: adminv1.NewAdminServiceClient(conn),
		nodeOf:  map[*lab.Host]*lab.Node{vault.Host: home, near.Host: home, remote.Host: far},
		sources: []*lab.Host{vault.Host, near.Host, remote.Host, home.Host, far.Host, outsider},
	}

	atHome, atFar := &kubeProxy{node: home, mode: proxyModes[0]}, &kubeProxy{node: far, mode: proxyModes[1]}
	for _, to := range []*lab.Host{vault.Host, home.Host, outsider} {
		only := []*lab.Host{to}
		add := func(name string, r route) {
			r.name = name + " to " + to.Name
			e.routes = append(e.routes, r)
		}
		add("direct", route{service: &service{addrs: to.Addrs, port: openPort, targetPort: openPort, backends: only}})
		add("node port of the far node", route{
			service: atFar.add(service{addrs: far.Addrs, backends: only, masquerade: true}), translator: far, hider: far,
		})
		for _, masquerade := range []bool{false, true} {
			suffix := map[bool]string{true: ", masqueraded,"}[masquerade]
			// Replies would cross an unfiltered bridge untranslated.
			local := service{backends: only, masquerade: masquerade || n.unfiltered}

			r := route{service: atFar.add(service{backends: only, masquerade: masquerade})}
			local.addrs, local.port = r.addrs, r.port
			atHome.add(local)
			if masquerade {
				r.hider = far
			}
			add("cluster IP"+suffix, r)
			if to != vault.Host {
				continue
			}

			local.addrs, local.port = home.Addrs, 0
			for name, hostPort := range map[string]bool{"node port": false, "host port": true} {
				local.hostPort = hostPort
				add(name+suffix, route{service: atHome.add(local), translator: home})
				// As flannel and AWS do to whatever a pod sends to an address that is no pod's.
				hidden := atHome.add(local)
				atFar.add(service{addrs: home.Addrs, port: hidden.port, backends: []*lab.Host{home.Host}, targetPort: hidden.port, masquerade: true})
				add(name+suffix+" behind the far node's masquerade", route{service: hidden, translator: home, hider: far})
			}
		}
	}
	atHome.sync(t)
	atFar.sync(t)
	vault.Update(func(pod *corev1.Pod) {
		for _, svc := range atHome.services {
			for _, protocol := range []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP} {
				if ports := &pod.Spec.Containers[0].Ports; svc.hostPort {
					*ports = append(*ports, corev1.ContainerPort{HostPort: int32(svc.port), ContainerPort: openPort, Protocol: protocol})
				}
			}
		}
	})
	return e
}

// verify tries the allowed ones first. Masquerade hides whose packet is whose, so afterwards none at all may arrive.
func (e *trueEnds) verify(all []lab.Expectation) error {
	var allowed []lab.Expectation
	var denied []lab.Probe
	for _, x := range all {
		if x.Want == lab.Allowed {
			allowed = append(allowed, x)
			continue
		}
		lab.Serve(e.t, x.To, x.Ports[0])
		denied = append(denied, lab.Probe{From: x.From, To: x.Addrs[0], Port: lab.Port{Protocol: x.Ports[0].Protocol, Number: x.DialPort}, Wait: lab.Silence()})
	}
	errs := []error{lab.Verify(allowed...)}
	// Not at the node, whose interface also carries what it forwards.
	defer expectNothingAt(e.t, openPort, e.vault, e.outsider)()
	for i, r := range lab.RunAll(denied...) {
		if r.Outcome != lab.Dropped {
			errs = append(errs, fmt.Errorf("%s: %s, want %s", denied[i], r.Outcome, lab.Dropped))
		}
	}
	return errors.Join(errs...)
}

// expectations says what becomes of a source's packets on a route, and counts those whose verdict an exception changes.
func (e *trueEnds) expectations(r route, from *lab.Host, exceptions map[string]int) (all []lab.Expectation) {
	to, origin := r.backends[0], e.nodeOf[from]
	inCluster := origin != nil || from == e.home.Host || from == e.far.Host
	if direct := r.port == openPort; direct && from == to || !direct && r.translator == nil && !inCluster {
		return nil // the first stays on its loopback interface, and nothing routes a cluster IP from outside
	}
	crossesHider := r.hider != nil && (r.hider == r.translator || r.hider == origin)
	for _, f := range lab.Families {
		for _, port := range open {
			truth := e.explain(from.Addr(f), to.Addr(f), port)
			egress, ingress := allows(truth.Egress), allows(truth.Ingress)
			adminDenies := !ingress && truth.Ingress.Enforced.GetRule().GetPolicy().GetTier() == "Admin"
			// An exception counts only where it alone decides the packet's fate.
			seenEgress, seenIngress := egress, ingress
			if origin != nil && r.translator != nil && r.translator != origin {
				seenEgress = allows(e.explain(from.Addr(f), r.frontend(f).Addr(), lab.Port{Protocol: port.Protocol, Number: r.port}).Egress)
			}
			if crossesHider && (!r.hostPort || !adminDenies) {
				seenIngress = allows(e.explain(r.hider.Addr(f), to.Addr(f), port).Ingress)
			}
			if seenEgress != egress && ingress && seenIngress {
				exceptions[hiddenReceiver]++
			}
			if seenIngress != ingress && egress && seenEgress {
				exceptions[hiddenSender]++
			}
			want := lab.Deny
			if seenEgress && seenIngress {
				want = lab.Allow
			}
			all = append(all, want(from, to, port).Via(r.port, r.frontend(f).Addr()))
		}
	}
	return all
}

func (e *trueEnds) explain(from, to netip.Addr, port lab.Port) *adminv1.ExplainResponse {
	answer, err := e.evaluator.Explain(e.t.Context(), &adminv1.ExplainRequest{From: from.String(), To: to.String(), Port: port.String()})
	must.NoError(e.t, err)
	return answer
}

func allows(side *adminv1.Side) bool { return side.Enforced.Verdict == adminv1.VerdictAllow }

func (e *trueEnds) randomPolicies(random *rand.Rand) string {
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	app := func() string { return pick("vault", "near", "remote") }
	host := func() *lab.Host { return e.sources[random.IntN(len(e.sources))] }
	somePods := func() string {
		return pick("{namespaces: {matchLabels: {kubernetes.io/metadata.name: guests}}}", "{namespaces: {}}",
			"{pods: {namespaceSelector: {}, podSelector: {matchLabels: {app: "+app()+"}}}}")
	}
	clusterRules := func(field string, peer func() string) string {
		var rules []string
		for range random.IntN(3) {
			ports := pick("", ", protocols: [{tcp: {destinationPort: {number: 7000}}}]", ", protocols: [{udp: {destinationPort: {number: 7000}}}]")
			rules = append(rules, fmt.Sprintf("{action: %s, %s: [%s]%s}", pick("Deny", "Deny", "Accept", "Pass"), field, peer(), ports))
		}
		return strings.Join(rules, ", ")
	}
	anyPeer := func() string {
		return pick(somePods(), "{nodes: {}}", fmt.Sprintf("{networks: [%q]}", alone(host().Addrs[random.IntN(2)])))
	}

	var text string
	for i, tier := range []string{"Admin", "Admin", "Baseline"} {
		text += "---\n" + lab.ClusterPolicy(fmt.Sprint("policy-", i), fmt.Sprintf("tier: %s, priority: %d, subject: %s, ingress: [%s], egress: [%s]",
			tier, i, pick("{namespaces: {}}", somePods()), clusterRules("from", somePods), clusterRules("to", anyPeer)))
	}
	rules := func() (rules []rule) {
		for range 1 + random.IntN(4) {
			rules = append(rules, []rule{pods(app()), hosts(host()), hosts(host()).anyPort()}[random.IntN(3)])
		}
		return rules
	}
	text += pick("", ingress("vault/vault", rules()...), ingress("vault/vault", rules()...))
	for _, pod := range []string{"vault/vault", "guests/near", "guests/remote"} {
		text += pick("", "", egress(pod, rules()...))
	}
	return text
}
