package clusterpolicy_test

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/dnszone"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// internet is a cluster with a DNS Service, and an outside host that answers
// on whole networks, so that every name can have addresses of its own.
type internet struct {
	*cluster
	world    *lab.Host
	replicas []*lab.Pod
	unused   map[lab.Family]netip.Addr
	zone     dnszone.Zone
}

const longTTL = 3600

func newInternet(c *cluster) *internet {
	n := &internet{
		cluster: c, world: c.AddOutside("198.51.100.7", "2001:db8::7"),
		unused: map[lab.Family]netip.Addr{},
	}
	must.NoError(c.T, n.world.Sysctl("net/ipv6/ip_nonlocal_bind=1"))
	for _, text := range []string{"198.18.0.0/15", "2001:db8:1::/64"} {
		prefix := netip.MustParsePrefix(text)
		f := lab.FamilyOf(prefix.Addr())
		n.unused[f] = prefix.Addr()
		must.NoError(c.T, c.Router.Do(func() error {
			routes, err := netlink.RouteGet(n.world.Addr(f).AsSlice())
			if err != nil {
				return err
			}
			return netlink.RouteAdd(&netlink.Route{Dst: lab.IPNet(prefix), Gw: routes[0].Gw})
		}))
		must.NoError(c.T, n.world.Link("lo", func(lo netlink.Link) error {
			return netlink.RouteAdd(&netlink.Route{
				Dst: lab.IPNet(prefix), LinkIndex: lo.Attrs().Index, Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, Scope: netlink.SCOPE_HOST,
			})
		}))
	}
	lab.Serve(c.T, n.world, https)
	n.replicas = n.clusterDNS(c.Node)
	return n
}

// clusterDNS starts two replicas behind the node's Service.
func (n *internet) clusterDNS(node *lab.Node) (replicas []*lab.Pod) {
	for i := range 2 {
		replica := node.AddPod(lab.Spec(fmt.Sprintf("kube-system/dns-%s-%d", node.Name, i), "k8s-app=kube-dns"))
		n.zone.Serve(n.T, replica.Host)
		replicas = append(replicas, replica)
	}
	n.serve(node, 53, replicas...)
	return replicas
}

// publish leads a chain of aliases to count addresses of each family that no name has had.
func (n *internet) publish(ttl uint32, count int, chain ...string) {
	var addrs []netip.Addr
	for _, f := range lab.Families {
		for range count {
			n.unused[f] = n.unused[f].Next()
			addrs = append(addrs, n.unused[f])
		}
	}
	n.zone.Publish(ttl, addrs, chain...)
}

// allowNames lets the pods labelled app=client ask any resolver, and reach only these names, on port 443.
func (n *internet) allowNames(names ...string) {
	n.T.Helper()
	n.ClusterPolicy("names", `tier: Admin, priority: 10, subject: `+app("client")+`, egress: [
		{action: Accept, to: [`+everywhere+`], protocols: [{udp: {destinationPort: {number: 53}}}, {tcp: {destinationPort: {number: 53}}}]},
		{name: by-name, action: Accept, to: [{domainNames: ['`+strings.Join(names, "', '")+`']}], `+ports(443)+`},
		{name: the-rest, action: Deny, to: [`+everywhere+`]}]`)
}

const everywhere = "{networks: [0.0.0.0/0, '::/0']}"

// lookup is one query, sent once.
type lookup struct {
	from    *lab.Pod
	network string
	server  netip.Addr
	family  lab.Family
	name    string
}

func (l lookup) dial() (conn *dns.Conn, err error) {
	conn = &dns.Conn{UDPSize: dns.MaxMsgSize}
	return conn, l.from.Do(func() error {
		conn.Conn, err = net.DialTimeout(l.network, netip.AddrPortFrom(l.server, 53).String(), must.Patience())
		return err
	})
}

func (l lookup) send(conn *dns.Conn) error {
	return conn.WriteMsg(dnszone.Query(l.name, l.family))
}

func receive(conn *dns.Conn, wait time.Duration) (addrs []netip.Addr, _ error) {
	if err := conn.SetReadDeadline(time.Now().Add(wait)); err != nil {
		return nil, err
	}
	reply, err := conn.ReadMsg()
	if err != nil {
		return nil, err
	}
	for _, record := range reply.Answer {
		if addr, err := netip.ParseAddr(dns.Field(record, 1)); err == nil {
			addrs = append(addrs, addr)
		}
	}
	if addrs == nil {
		return nil, fmt.Errorf("no address in %v", reply)
	}
	return addrs, nil
}

func (l lookup) run(wait time.Duration) (addrs []netip.Addr, _ error) {
	conn, err := l.dial()
	if err == nil {
		defer conn.Close()
		err = l.send(conn)
	}
	if err == nil {
		addrs, err = receive(conn, wait)
	}
	if err != nil {
		return nil, fmt.Errorf("%s asks %s over %s for %s (%s): %w", l.from.Name, l.server, l.network, l.name, l.family, err)
	}
	return addrs, nil
}

func (n *internet) ask(l lookup) []netip.Addr {
	n.T.Helper()
	addrs, err := l.run(must.Patience())
	must.NoError(n.T, err)
	return addrs
}

// resolveAt asks each server for the name's addresses of the server's family.
func (n *internet) resolveAt(servers []netip.Addr, from *lab.Pod, network, name string) (addrs []netip.Addr) {
	n.T.Helper()
	for _, server := range servers {
		addrs = append(addrs, n.ask(lookup{from, network, server, lab.FamilyOf(server), name})...)
	}
	return addrs
}

// fresh publishes a chain of names, and has a pod resolve the first through the Service.
func (n *internet) fresh(from *lab.Pod, chain ...string) []netip.Addr {
	n.T.Helper()
	return n.freshAt(clusterIPs, from, "udp", chain...)
}

func (n *internet) freshAt(servers []netip.Addr, from *lab.Pod, network string, chain ...string) []netip.Addr {
	n.T.Helper()
	n.publish(longTTL, 1, chain...)
	return n.resolveAt(servers, from, network, chain[0])
}

func (n *internet) open(from *lab.Pod, addrs ...netip.Addr) lab.Expectation {
	return allow(from, n.world, https).Via(0, addrs...).FirstTime()
}

func (n *internet) shut(from *lab.Pod, addrs ...netip.Addr) lab.Expectation {
	return deny(from, n.world, https).Via(0, addrs...)
}
