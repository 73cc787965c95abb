package policy_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func repeat(count int, format string) string {
	var items []string
	for n := 1; n <= count; n++ {
		items = append(items, fmt.Sprintf(format, n))
	}
	return strings.Join(items, ", ")
}

// enormous allows everyone, on ports that each of its 250 blocks needs rows for.
var enormous = fmt.Sprintf(`podSelector: {}, ingress: [{ports: [{port: 80}, %s]}, %s]`,
	repeat(1000, "{port: %d1}"), repeat(250, "{from: [{ipBlock: {cidr: 198.18.0.%d/32}}], ports: [{port: 82}]}"))

const fromWeb = `podSelector: {}, ingress: [{from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: web}}}]}]`

func (c *cluster) expectProblem(want string) {
	c.T.Helper()
	problems := strings.Join(c.Node.Status().Problems, "\n")
	if !strings.Contains(problems, want) || want == "" && problems != "" {
		c.T.Fatalf("the problems are %q, want %q", problems, want)
	}
}

func TestAnEnormousPolicyClosesOnlyItsOwnPods(t *testing.T) {
	c := newCluster(t, lab.NodeConfig{})
	client, greedy, modest := c.Pod("client", "app=web"), c.Pod("greedy/server"), c.Pod("modest/server")
	c.Policy("modest/from-web", fromWeb)
	held := lab.HoldAll(c.T, client, modest, 80)

	c.Write("enormous.yaml", lab.NetworkPolicy("greedy/enormous", enormous))
	late := c.Pod("modest/late")
	c.expectProblem("NetworkPolicy greedy/enormous: its namespace's rules need more rows")
	c.Expect(deny(client, greedy, web), allow(client, modest, web), allow(client, late, web), deny(greedy, late, web))
	lab.ExpectAlive(c.T, held...)
	why := c.Node.Ctl("explain", "--from", client.Name, "--to", greedy.Name, "--port", "80")
	if !strings.Contains(why.Stdout, "says deny") || !strings.Contains(why.Stdout, "NetworkPolicy greedy/enormous: its namespace's rules need more rows") {
		t.Errorf("explain does not say why the kernel denies: %s", why)
	}

	// A costly change delays the next, which must not leave a new pod with the old policy.
	c.Write("enormous.yaml", lab.NetworkPolicy("greedy/enormous", strings.Replace(enormous, "{port: 80}", "{port: 84}", 1)))
	c.Pod("modest/later")
	c.Write("enormous.yaml", lab.NetworkPolicy("greedy/enormous", fromWeb))
	c.Expect(allow(client, c.Pod("greedy/late"), web), allow(client, greedy, web))

	// Not even if the policy that closes the pod comes while its ADD is under way.
	c.Write("enormous.yaml", lab.NetworkPolicy("greedy/enormous", enormous))
	c.Pod("modest/latest")
	awaited, err := c.Node.NewSandbox(lab.Spec("greedy/awaited", "app=web"))
	must.NoError(t, err)
	added := make(chan error)
	go func() { added <- awaited.Add() }()
	time.Sleep(time.Second)
	c.Write("enormous.yaml", lab.NetworkPolicy("greedy/enormous", strings.Replace(enormous, "{port: 80}", "{port: 85}", 1)))
	c.Pod("modest/very-latest")
	c.Write("closed.yaml", lab.NetworkPolicy("greedy/closed", `podSelector: {matchLabels: {app: web}}, policyTypes: [Egress]`))
	must.NoError(t, awaited.WriteObject())
	must.NoError(t, <-added)
	c.Expect(deny(awaited, modest, web))
	c.Apply("enormous.yaml", lab.NetworkPolicy("greedy/enormous", fromWeb))

	// Nor does its next change need anyone to ask for it.
	c.Write("enormous.yaml", lab.NetworkPolicy("greedy/enormous", enormous))
	c.Pod("modest/last")
	c.Write("enormous.yaml", lab.NetworkPolicy("greedy/enormous", fromWeb))
	lab.Serve(t, greedy, udp(80))
	must.Eventually(t, func() error {
		probe := lab.Probe{From: client.Host, To: greedy.Addrs[0], Port: udp(80), Wait: lab.Silence()}
		if result := lab.RunAll(probe)[0]; result.Outcome != lab.Allowed {
			return fmt.Errorf("%s: %s", probe, result.Outcome)
		}
		return nil
	})
	c.expectProblem("")
}

func TestATenantWithTooManyIdentitiesClosesOnlyItsOwnPods(t *testing.T) {
	c := newCluster(t, lab.NodeConfig{Flags: []string{"--max-rows=1200"}})
	client, open := c.Pod("client", "app=web"), c.Pod("open/server")
	var victims []*lab.Pod
	for n := range 6 {
		victims = append(victims, c.Pod(fmt.Sprint("victim-", n, "/server")))
		c.Policy(fmt.Sprint("victim-", n, "/from-web"), fromWeb)
	}
	c.Apply("deny.yaml", lab.ClusterPolicy("deny-rogue", `tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: open}}},
		ingress: [{action: Deny, from: [{pods: {namespaceSelector: {}, podSelector: {matchLabels: {rogue: "yes"}}}}]}]`))

	// Its own policy tells all its pods apart, and each then needs a row of every victim's.
	c.Pod("churn/splitter")
	c.Policy("churn/split", fmt.Sprintf(`podSelector: {}, ingress: [{from: [%s]}]`, repeat(150, "{podSelector: {matchLabels: {id: n%d}}}")))
	c.Write("churn.yaml", numberedPods("churn"))
	c.expectProblem("namespace churn: its pods have too many identities")
	rogue := c.Pod("churn/rogue", "app=web", "rogue=yes")
	c.Expect(allow(client, victims[0], web), allow(client, victims[5], web), allow(client, open, web), deny(rogue, victims[0], web), deny(rogue, open, web))

	c.Remove("churn.yaml")
	c.expectProblem("")
	c.Expect(allow(rogue, victims[0], web), deny(rogue, open, web))
}

func TestATenantThatTellsAnothersPodsApartLosesItsOwnPolicy(t *testing.T) {
	c := newCluster(t, lab.NodeConfig{Flags: []string{"--max-rows=1200", "--check-interval=100ms"}})
	var friends []*lab.Pod
	for n := range 6 {
		friends = append(friends, c.Pod(fmt.Sprint("friend-", n, "/server")))
		c.Policy(fmt.Sprint("friend-", n, "/from-web"), fromWeb)
	}
	nosy := c.Pod("nosy/server")
	c.Apply("shop.yaml", numberedPods("shop"))
	c.Policy("nosy/split", fmt.Sprintf(`podSelector: {}, ingress: [{from: [%s]}]`, repeat(151, "{namespaceSelector: {}, podSelector: {matchLabels: {id: n%d}}}")))
	client := c.Pod("shop/client", "app=web", "id=n151")
	c.expectProblem("NetworkPolicy nosy/split: its selectors tell too many pods of namespace shop apart")
	c.Expect(allow(client, friends[0], web), allow(client, friends[5], web), deny(client, nosy, web))

	// The policy comes back by itself once those pods have gone.
	c.Remove("shop.yaml")
	must.Eventually(t, func() error {
		if problems := c.Node.Status().Problems; len(problems) > 0 {
			return fmt.Errorf("the problems are %q", problems)
		}
		return nil
	})
	c.Expect(allow(client, nosy, web))
}

// numberedPods are 150 pods on another node, each with a label of its own.
func numberedPods(namespace string) string {
	pods := repeat(150, `{apiVersion: v1, kind: Pod, metadata: {namespace: `+namespace+`, name: p%[1]d, labels: {app: web, id: n%[1]d}},
 spec: {nodeName: elsewhere, containers: [{name: main, image: none}]}, status: {podIP: 10.99.0.%[1]d}}`)
	return "{apiVersion: v1, kind: List, items: [" + pods + "]}"
}
