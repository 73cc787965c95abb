package policy_test

import (
	"slices"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestEveryFormOfPeerSelector(t *testing.T) {
	eachWay(t, lab.NodeConfig{}, func(c *cluster, w way) {
		c.Namespace("default", lab.Labels{"env": "dev"})
		c.Namespace("prod", lab.Labels{"env": "prod"})
		c.Namespace("bare", nil)
		far := c.SecondNode()
		api, db, plain := c.Pod("api", "app=api", "tier=front"), far.AddPod(lab.Spec("db", "app=db", "tier=")), c.Pod("plain")
		prodAPI, prodDB, bareAPI := far.AddPod(lab.Spec("prod/api", "app=api")), c.Pod("prod/db", "app=db"), c.Pod("bare/api", "app=api")
		outside := c.outside("198.51.100.7")
		type peers = []lab.Peer
		pods := peers{api, db, plain, prodAPI, prodDB, bareAPI}
		everyone := append(peers{outside, far}, pods...)

		for _, form := range []struct {
			peers   string
			matches peers
		}{
			{``, everyone},
			{`{podSelector: {}}`, peers{api, db, plain}},
			{`{podSelector: {matchLabels: {app: api}}}`, peers{api}},
			{`{podSelector: {matchLabels: {app: db, tier: front}}}`, nil},
			{`{podSelector: {matchLabels: {tier: ''}}}`, peers{db}},
			{`{podSelector: {matchExpressions: [{key: app, operator: In, values: [api, db]}]}}`, peers{api, db}},
			{`{podSelector: {matchExpressions: [{key: app, operator: NotIn, values: [api]}]}}`, peers{db, plain}},
			{`{podSelector: {matchExpressions: [{key: tier, operator: Exists}]}}`, peers{api, db}},
			{`{podSelector: {matchExpressions: [{key: tier, operator: DoesNotExist}]}}`, peers{plain}},
			{`{podSelector: {matchLabels: {app: db}, matchExpressions: [{key: tier, operator: Exists}]}}`, peers{db}},
			{`{namespaceSelector: {}}`, pods},
			{`{namespaceSelector: {matchLabels: {env: prod}}}`, peers{prodAPI, prodDB}},
			{`{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: bare}}}`, peers{bareAPI}},
			{`{namespaceSelector: {matchExpressions: [{key: env, operator: NotIn, values: [dev]}]}}`, peers{prodAPI, prodDB, bareAPI}},
			{`{namespaceSelector: {}, podSelector: {matchLabels: {app: api}}}`, peers{api, prodAPI, bareAPI}},
			{`{namespaceSelector: {matchLabels: {env: prod}}, podSelector: {matchLabels: {app: api}}}`, peers{prodAPI}},
			{`{namespaceSelector: {matchLabels: {env: prod}}}, {podSelector: {matchLabels: {app: api}}}`, peers{api, prodAPI, prodDB}},
		} {
			w.policy("p", rule{peers: form.peers})
			var all []lab.Expectation
			for _, peer := range everyone {
				if slices.Contains(form.matches, peer) {
					all = append(all, w.allow(peer, web))
				} else {
					all = append(all, w.deny(peer, web))
				}
			}
			if err := lab.Verify(all...); err != nil {
				c.T.Errorf("with the peers [%s]:\n%v", form.peers, err)
			}
		}
	})
}

func TestPeerAndPortMustMatchInOneRule(t *testing.T) {
	eachWay(t, lab.NodeConfig{}, func(c *cluster, w way) {
		a, b := c.Pod("a", "app=a"), c.Pod("b", "app=b")
		w.policy("p", rule{`{podSelector: {matchLabels: {app: a}}}`, `{port: 80}`}, rule{`{podSelector: {matchLabels: {app: b}}}`, `{port: 81}`})
		c.Expect(w.allow(a, tcp(80)), w.deny(a, tcp(81)), w.deny(b, tcp(80)), w.allow(b, tcp(81)))
	})
}

func TestPolicyTypesDecideWhatIsIsolated(t *testing.T) {
	eachPrimary(t, func(t *testing.T, c *cluster) {
		pod, neighbour, outside := c.Pod("pod"), c.Pod("other/neighbour"), c.outside("198.51.100.7")
		for _, form := range []struct {
			body    string
			in, out lab.Outcome
		}{
			{``, lab.Dropped, lab.Allowed},
			{`egress: []`, lab.Dropped, lab.Allowed},
			{`egress: [{ports: [{port: 1}]}]`, lab.Dropped, lab.Dropped},
			{`ingress: [{}], egress: [{}]`, lab.Allowed, lab.Allowed},
			{`policyTypes: [Egress]`, lab.Allowed, lab.Dropped},
			{`policyTypes: [Ingress, Egress], ingress: [{}]`, lab.Allowed, lab.Dropped},
			{`policyTypes: [Ingress], egress: [{ports: [{port: 1}]}]`, lab.Dropped, lab.Allowed},
		} {
			c.Policy("p", "podSelector: {}, "+form.body)
			var all []lab.Expectation
			for _, peer := range []*lab.Host{neighbour.Host, outside} {
				all = append(all,
					lab.Expectation{From: peer, To: pod.Host, Ports: everyProtocol, Want: form.in},
					lab.Expectation{From: pod.Host, To: peer, Ports: everyProtocol, Want: form.out})
			}
			if err := lab.Verify(append(all, allow(outside, neighbour, web))...); err != nil {
				t.Errorf("with {%s}:\n%v", form.body, err)
			}
		}
	})
}

func TestBothEndsMustAllow(t *testing.T) {
	eachPrimary(t, func(_ *testing.T, c *cluster) {
		client, near, far := c.Pod("client", "app=client"), c.Pod("near", "app=server"), c.SecondNode().AddPod(lab.Spec("far", "app=server"))
		c.Policy("client", `podSelector: {matchLabels: {app: client}}, egress: [{ports: [{port: 80}, {port: 81}]}]`)
		c.Policy("server", `podSelector: {matchLabels: {app: server}}, policyTypes: [Ingress, Egress], ingress: [{ports: [{port: 80}, {port: 82}]}]`)
		c.Expect(
			allow(client, near, tcp(80)), deny(client, near, tcp(81), tcp(82)),
			allow(client, far, tcp(80)), deny(client, far, tcp(81), tcp(82)))
	})
}

func TestHostNetworkPodCountsAsItsNode(t *testing.T) {
	eachPrimary(t, func(t *testing.T, c *cluster) {
		far := c.SecondNode()
		for _, node := range []*lab.Node{c.Node, far} {
			agent := node.NewPod(lab.Spec("agent-"+node.Name, "app=agent"))
			agent.Addrs = node.Addrs
			agent.Object.Spec.HostNetwork = true
			must.NoError(t, agent.Publish())
		}
		pod, agent, free := c.Pod("pod", "app=pod"), far.AddPod(lab.Spec("agent", "app=agent")), c.Pod("free")
		outside := c.outside("198.51.100.7")
		const agents = `{podSelector: {matchLabels: {app: agent}}}`
		c.Policy("pod", `podSelector: {matchLabels: {app: pod}}, ingress: [{from: [`+agents+`]}], egress: [{to: [`+agents+`]}]`)
		c.Expect(
			allow(agent, pod, web), allow(pod, agent, web),
			deny(far, pod, web), deny(pod, far, web), deny(pod, c.Node, web),
			allow(c.Node, pod, web))

		c.Policy("agents", `podSelector: {matchLabels: {app: agent}}, policyTypes: [Ingress, Egress]`)
		c.Expect(
			deny(free, agent, web),
			allow(free, c.Node, web), allow(free, far, web), allow(outside, far, web), allow(far, free, web), allow(far, outside, web))

		c.Policy("nodes", `podSelector: {matchLabels: {app: pod}}, ingress: [{from: [`+blocks(far.Addrs)+`]}], egress: [{to: [`+blocks(c.Node.Addrs)+`]}]`)
		c.Expect(allow(far, pod, web), allow(pod, c.Node, web), deny(pod, far, web))
	})
}

func TestNodeWithOneFamily(t *testing.T) {
	t.Parallel()
	for _, family := range lab.Families {
		t.Run(family.String(), func(t *testing.T) {
			c := newCluster(t, lab.NodeConfig{Families: []lab.Family{family}})
			server, client, other := c.Pod("server", "app=server"), c.Pod("client", "app=client"), c.Pod("other")
			c.Policy("p", `podSelector: {matchLabels: {app: server}}, ingress: [{from: [{podSelector: {matchLabels: {app: client}}}]}]`)
			c.Expect(allow(client, server, everyProtocol...), deny(other, server, everyProtocol...))
		})
	}
}
