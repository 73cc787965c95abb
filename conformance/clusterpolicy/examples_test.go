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
	c.t.Helper()
	page, err := os.ReadFile("../../docs/cluster-policy.md")
	must.NoError(c.t, err)
	_, section, _ := strings.Cut(string(page), "\n### "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n##")
	block := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(section)
	if block == nil {
		c.t.Fatalf("the page has no example under %q", heading)
	}
	c.Apply(strings.ReplaceAll(heading, " ", "-")+".yaml", block[1])
}

func TestTheExampleOfTenantIsolation(t *testing.T) {
	c := onOnePath(t)
	for namespace, tenant := range map[string]string{"red-web": "red", "red-db": "red", "blue": "blue"} {
		c.Namespace(namespace, lab.Labels{"tenant": tenant})
	}
	web, db, blue, shared := c.pod("red-web/web"), c.pod("red-db/db"), c.pod("blue/web"), c.pod("shared/gateway")
	c.example("Tenant isolation")
	c.networkPolicy("red-web/open", "podSelector: {}, policyTypes: [Ingress, Egress], ingress: [{}], egress: [{}]")
	c.expect(allow(web, db, https), allow(db, web, https), allow(shared, web, https), allow(web, shared, https),
		deny(blue, web, https, lab.Ping), deny(web, blue, https, lab.Ping))
	c.networkPolicy("red-db/closed", "podSelector: {}")
	c.expect(deny(web, db, https))
}

func TestTheExampleOfAlwaysAllowingDNSAndMonitoring(t *testing.T) {
	c := onOnePath(t)
	web, dns, other := c.pod("web"), c.pod("kube-system/dns", "k8s-app=kube-dns"), c.pod("kube-system/other")
	scraper := c.pod("monitoring/scraper", "app.kubernetes.io/name=prometheus")
	dashboard := c.pod("monitoring/dashboard")
	s := lab.Spec("exporter")
	s.Ports = map[string]lab.Port{"metrics": tcp(9100)}
	exporter := c.node.AddPod(s)
	for _, namespace := range []string{"default", "kube-system", "monitoring"} {
		c.networkPolicy(namespace+"/closed-"+namespace, "podSelector: {}, policyTypes: [Ingress, Egress]")
	}
	c.expect(deny(web, dns, udp(53)), deny(scraper, exporter, tcp(9100)))
	c.example("Always allow DNS and monitoring")
	c.expect(allow(web, dns, udp(53), tcp(53)), deny(web, dns, https), deny(web, other, udp(53)),
		allow(scraper, exporter, tcp(9100)), deny(scraper, exporter, https), deny(scraper, web, tcp(9100)), deny(dashboard, exporter, tcp(9100)))
}

func TestTheExampleOfADefaultDenyBaseline(t *testing.T) {
	c := onOnePath(t)
	web, db, system := c.pod("web", "app=web"), c.pod("db", "app=db"), c.pod("kube-system/agent")
	outside := c.AddOutside("198.51.100.7", "2001:db8::7")
	c.example("Default deny")
	c.expect(deny(web, db, https), deny(system, web, https), deny(web, outside, https, lab.Ping),
		allow(system, outside, https), allow(c.node, web, https), allow(outside, web, https))
	c.networkPolicy("web", "podSelector: {matchLabels: {app: web}}, egress: [{to: [{podSelector: {}}]}]")
	c.networkPolicy("db", "podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {}}]}]")
	c.expect(allow(web, db, https), deny(db, web, https), deny(outside, web, https))
}

func TestTheExampleOfEgressByName(t *testing.T) {
	n := newInternet(onOnePath(t))
	builder, cache := n.pod("build/builder"), n.pod("cache")
	n.example("Egress by name")
	n.networkPolicy("build/open", "podSelector: {}, policyTypes: [Egress], egress: [{}]")
	git := n.fresh(builder, "git.example.com")
	n.expect(n.open(builder, git...), n.open(builder, n.fresh(builder, "eu.packages.example.com")...),
		deny(builder, n.world, tcp(22)).Via(0, git...), n.shut(builder, n.fresh(builder, "www.example.com")...),
		n.shut(builder, n.world.Addrs...), allow(builder, cache, https), n.open(cache, n.world.Addrs...))
}
