package clusterpolicy_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// example puts in force the YAML under a heading of the manual's page.
func (c *cluster) example(heading string) {
	c.T.Helper()
	page, err := os.ReadFile("../../docs/cluster-policy.md")
	must.NoError(c.T, err)
	_, section, _ := strings.Cut(string(page), "\n### "+heading+"\n")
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
