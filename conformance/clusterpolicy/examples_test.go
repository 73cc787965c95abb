package clusterpolicy_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// example puts in force the YAML under a heading of the manual.
func (c *cluster) example(heading string) {
	c.T.Helper()
	pages := append(must.Get(os.ReadFile("../../docs/cluster-policy.md")), must.Get(os.ReadFile("../../docs/latch-network-policy.md"))...)
	_, section, _ := strings.Cut(string(pages), "\n### "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n##")
	block := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(section)
	if block == nil {
		c.T.Fatalf("the page has no example under %q", heading)
	}
	c.Apply(strings.ReplaceAll(heading, " ", "-")+".yaml", block[1])
}

func TestTheExampleOfTenantIsolation(t *testing.T) {
	c := onOnePath(t)
	for namespace, tenant := range map[string]string{"red-web": "red", "red-db": "red", "blue": "blue"} {
		c.Namespace(namespace, lab.Labels{"tenant": tenant})
	}
	web, db, blue, shared := c.Pod("red-web/web"), c.Pod("red-db/db"), c.Pod("blue/web"), c.Pod("shared/gateway")
	c.example("Tenant isolation")
	c.Policy("red-web/open", "podSelector: {}, policyTypes: [Ingress, Egress], ingress: [{}], egress: [{}]")
	c.Expect(allow(web, db, https), allow(db, web, https), allow(shared, web, https), allow(web, shared, https),
		deny(blue, web, https, lab.Ping), deny(web, blue, https, lab.Ping))
	c.Policy("red-db/closed", "podSelector: {}")
	c.Expect(deny(web, db, https))
}

func TestTheExampleOfAlwaysAllowingDNSAndMonitoring(t *testing.T) {
	c := onOnePath(t)
	web, dns, other := c.Pod("web"), c.Pod("kube-system/dns", "k8s-app=kube-dns"), c.Pod("kube-system/other")
	scraper := c.Pod("monitoring/scraper", "app.kubernetes.io/name=prometheus")
	dashboard := c.Pod("monitoring/dashboard")
	s := lab.Spec("exporter")
	s.Ports = map[string]lab.Port{"metrics": tcp(9100)}
	exporter := c.Node.AddPod(s)
	for _, namespace := range []string{"default", "kube-system", "monitoring"} {
		c.Policy(namespace+"/closed-"+namespace, "podSelector: {}, policyTypes: [Ingress, Egress]")
	}
	c.Expect(deny(web, dns, udp(53)), deny(scraper, exporter, tcp(9100)))
	c.example("Always allow DNS and monitoring")
	c.Expect(allow(web, dns, udp(53), tcp(53)), deny(web, dns, https), deny(web, other, udp(53)),
		allow(scraper, exporter, tcp(9100)), deny(scraper, exporter, https), deny(scraper, web, tcp(9100)), deny(dashboard, exporter, tcp(9100)))
}

func TestTheExampleOfADefaultDenyBaseline(t *testing.T) {
	c := onOnePath(t)
	web, db, system := c.Pod("web", "app=web"), c.Pod("db", "app=db"), c.Pod("kube-system/agent")
	outside := c.AddOutside("198.51.100.7", "2001:db8::7")
	c.example("Default deny")
	c.Expect(deny(web, db, https), deny(system, web, https), deny(web, outside, https, lab.Ping),
		allow(system, outside, https), allow(c.Node, web, https), allow(outside, web, https))
	c.Policy("web", "podSelector: {matchLabels: {app: web}}, egress: [{to: [{podSelector: {}}]}]")
	c.Policy("db", "podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {}}]}]")
	c.Expect(allow(web, db, https), deny(db, web, https), deny(outside, web, https))
}

func TestTheExampleOfEgressByName(t *testing.T) {
	n := newInternet(onOnePath(t))
	builder, cache := n.Pod("build/builder"), n.Pod("cache")
	n.example("Egress by name")
	n.Policy("build/open", "podSelector: {}, policyTypes: [Egress], egress: [{}]")
	git := n.fresh(builder, "git.example.com")
	n.Expect(n.open(builder, git...), n.open(builder, n.fresh(builder, "eu.packages.example.com")...),
		deny(builder, n.world, tcp(22)).Via(0, git...), n.shut(builder, n.fresh(builder, "www.example.com")...),
		n.shut(builder, n.world.Addrs...), allow(builder, cache, https), n.open(cache, n.world.Addrs...))
}

func TestTheExampleOfADomain(t *testing.T) {
	n := newInternet(onOnePath(t))
	checkout := n.Pod("shop/checkout", "app=checkout")
	n.Apply("dns.yaml", `{apiVersion: v1, kind: Service, metadata: {namespace: kube-system, name: kube-dns},
		spec: {selector: {k8s-app: kube-dns}, ports: [{name: u, port: 53, protocol: UDP}, {name: t, port: 53}]}}`)
	n.example("A domain")
	api := n.fresh(checkout, "api.payments.example")
	n.Expect(n.open(checkout, api...), n.open(checkout, n.fresh(checkout, "eu.cdn.example")...),
		deny(checkout, n.world, tcp(22)).Via(0, api...), n.shut(checkout, n.fresh(checkout, "www.payments.example")...))
	if out := n.Node.Ctl("flows", "--to", api[0].String(), "-o", "json"); !strings.Contains(out.Stdout, "api.payments.example") {
		t.Errorf("the records lack the name: %s", out)
	}

	n.ClusterPolicy("closed", `tier: Admin, priority: 1, subject: {namespaces: {}}, egress: [{action: Deny, to: [{networks: [0.0.0.0/0, "::/0"]}], `+ports(443)+`}]`)
	n.Expect(n.shut(checkout, n.fresh(checkout, "api.payments.example")...))
}

func TestTheExampleOfAServiceAndTheAPIServer(t *testing.T) {
	c := onOnePath(t)
	operator, other := c.Pod("shop/operator", "app=operator"), c.Pod("data/other")
	apiServer := c.AddOutside("198.51.100.7", "2001:db8::7")
	backend := func(name string, port uint16) *lab.Pod {
		s := lab.Spec("data/"+name, "app=db")
		s.Ports = map[string]lab.Port{"sql": tcp(port)}
		return c.Node.AddPod(s)
	}
	db := backend("db-0", 443)
	c.example("A Service, and the API server")
	c.Expect(deny(operator, db, https), deny(operator, apiServer, tcp(6443)))
	must.Become(t, "status reports the missing Service", func() bool { return strings.Contains(c.Node.Ctl("status").Stdout, "there is no Service data/db") })

	c.Apply("services.yaml", `
{apiVersion: v1, kind: Service, metadata: {namespace: data, name: db}, spec: {clusterIP: None, selector: {app: db}, ports: [{port: 5432, targetPort: sql}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: kubernetes}, spec: {ports: [{name: https, port: 443, targetPort: 6443}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}},
 addressType: IPv4, ports: [{name: https, port: 6443}], endpoints: [{addresses: [198.51.100.7]}]}`)
	c.serve(c.Node, 443, db)
	later := backend("db-1", 5433)
	c.Expect(allow(operator, db, https).Via(0, clusterIPs...), allow(operator, db, https), allow(operator, later, tcp(5433)).FirstTime(),
		deny(operator, db, tcp(5432), tcp(5433), udp(443)), deny(operator, later, https), deny(operator, other, https),
		allow(operator, apiServer, tcp(6443)).Over(lab.IPv4), deny(operator, apiServer, https))
	c.explains("allow", operator, later.Addrs[0], tcp(5433), "LatchNetworkPolicy shop/operator")
}

func TestTheExampleOfNodes(t *testing.T) {
	c := onOnePath(t)
	webhook := c.Pod("shop/webhook", "app=webhook")
	plain := lab.NodeConfig{NoLatch: true, NoDaemon: true}
	worker := c.AddNode(plain)
	plain.Labels = lab.Labels{"node-role.kubernetes.io/control-plane": ""}
	control := c.AddNode(plain)
	pod := control.AddPod(lab.Spec("pod"))
	c.example("Nodes")
	c.Expect(allow(control, webhook, tcp(8443)), deny(control, webhook, https), deny(worker, webhook, tcp(8443)), deny(pod, webhook, tcp(8443)))
	// Across an overlay, a node sends from the first address of its pod range.
	tunnel := c.assign(control, "flannel.1", addrs(control.PodCIDRs[0].Addr().String()))[0]
	if got := (lab.Probe{From: control, Source: tunnel, To: webhook.Addr(lab.IPv4), Port: tcp(8443)}).Run(); got.Outcome != lab.Allowed {
		t.Errorf("from the tunnel's address: %+v", got)
	}
}
