package clusterpolicy_test

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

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

	mu      sync.Mutex
	answers map[dns.Question][]dns.RR
}

const longTTL = 3600

func newInternet(c *cluster) *internet {
	n := &internet{
		cluster: c, world: c.AddOutside("198.51.100.7", "2001:db8::7"),
		unused: map[lab.Family]netip.Addr{}, answers: map[dns.Question][]dns.RR{},
	}
	must.NoError(c.t, n.world.Sysctl("net/ipv6/ip_nonlocal_bind=1"))
	for _, text := range []string{"198.18.0.0/15", "2001:db8:1::/64"} {
		prefix := netip.MustParsePrefix(text)
		f := lab.FamilyOf(prefix.Addr())
		n.unused[f] = prefix.Addr()
		must.NoError(c.t, c.Router.Do(func() error {
			routes, err := netlink.RouteGet(n.world.Addr(f).AsSlice())
			if err != nil {
				return err
			}
			return netlink.RouteAdd(&netlink.Route{Dst: lab.IPNet(prefix), Gw: routes[0].Gw})
		}))
		must.NoError(c.t, n.world.Link("lo", func(lo netlink.Link) error {
			return netlink.RouteAdd(&netlink.Route{
				Dst: lab.IPNet(prefix), LinkIndex: lo.Attrs().Index, Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, Scope: netlink.SCOPE_HOST,
			})
		}))
	}
	lab.Serve(c.t, n.world, https)
	n.replicas = n.clusterDNS(c.node)
	return n
}

// clusterDNS starts two replicas behind the node's Service.
func (n *internet) clusterDNS(node *lab.Node) (replicas []*lab.Pod) {
	for i := range 2 {
		replica := node.AddPod(lab.Spec(fmt.Sprintf("kube-system/dns-%s-%d", node.Name, i), "k8s-app=kube-dns"))
		n.runResolver(replica.Host)
		replicas = append(replicas, replica)
	}
	n.serve(node, 53, replicas...)
	return replicas
}

// runResolver serves the answers on port 53 of a host.
func (n *internet) runResolver(host *lab.Host) {
	for _, addr := range host.Addrs {
		overUDP, overTCP := &dns.Server{Handler: n}, &dns.Server{Handler: n}
		must.NoError(n.t, host.Do(func() (err error) {
			at := netip.AddrPortFrom(addr, 53).String()
			overUDP.PacketConn, err = net.ListenPacket("udp", at)
			if err == nil {
				overTCP.Listener, err = net.Listen("tcp", at)
			}
			return err
		}))
		for _, server := range []*dns.Server{overUDP, overTCP} {
			started := make(chan struct{})
			server.NotifyStartedFunc, server.ReadTimeout, server.IdleTimeout = func() { close(started) }, must.Patience(), must.Patience
			go func() { _ = server.ActivateAndServe() }()
			<-started
			n.t.Cleanup(func() { _ = server.Shutdown() })
		}
	}
}

func (n *internet) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	reply := new(dns.Msg).SetReply(query)
	q := query.Question[0]
	n.mu.Lock()
	reply.Answer, reply.Compress = n.answers[question(q.Name, q.Qtype)], true
	n.mu.Unlock()
	_ = w.WriteMsg(reply)
}

func question(name string, kind uint16) dns.Question {
	return dns.Question{Name: dns.CanonicalName(name), Qtype: kind, Qclass: dns.ClassINET}
}

var addressType = map[lab.Family]uint16{lab.IPv4: dns.TypeA, lab.IPv6: dns.TypeAAAA}

// publish leads a chain of aliases to count addresses of each family that no name has had.
func (n *internet) publish(ttl uint32, count int, chain ...string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	header := func(name string, kind uint16) dns.RR_Header {
		return dns.RR_Header{Name: dns.Fqdn(name), Rrtype: kind, Class: dns.ClassINET, Ttl: ttl}
	}
	for f, kind := range addressType {
		var records []dns.RR
		for i, target := range chain[1:] {
			records = append(records, &dns.CNAME{Hdr: header(chain[i], dns.TypeCNAME), Target: dns.Fqdn(target)})
		}
		for range count {
			n.unused[f] = n.unused[f].Next()
			if h, ip := header(chain[len(chain)-1], kind), n.unused[f].AsSlice(); f == lab.IPv4 {
				records = append(records, &dns.A{Hdr: h, A: ip})
			} else {
				records = append(records, &dns.AAAA{Hdr: h, AAAA: ip})
			}
		}
		n.answers[question(chain[0], kind)] = records
	}
}

// allowNames lets the pods labelled app=client ask any resolver, and reach only these names, on port 443.
func (n *internet) allowNames(names ...string) {
	n.t.Helper()
	n.clusterPolicy("names", `tier: Admin, priority: 10, subject: `+app("client")+`, egress: [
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
	return conn.WriteMsg(new(dns.Msg).SetQuestion(dns.Fqdn(l.name), addressType[l.family]).SetEdns0(dns.MaxMsgSize, false))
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
	n.t.Helper()
	addrs, err := l.run(must.Patience())
	must.NoError(n.t, err)
	return addrs
}

// resolveAt asks each server for the name's addresses of the server's family.
func (n *internet) resolveAt(servers []netip.Addr, from *lab.Pod, network, name string) (addrs []netip.Addr) {
	n.t.Helper()
	for _, server := range servers {
		addrs = append(addrs, n.ask(lookup{from, network, server, lab.FamilyOf(server), name})...)
	}
	return addrs
}

// fresh publishes a chain of names, and has a pod resolve the first through the Service.
func (n *internet) fresh(from *lab.Pod, chain ...string) []netip.Addr {
	n.t.Helper()
	return n.freshAt(clusterIPs, from, "udp", chain...)
}

func (n *internet) freshAt(servers []netip.Addr, from *lab.Pod, network string, chain ...string) []netip.Addr {
	n.t.Helper()
	n.publish(longTTL, 1, chain...)
	return n.resolveAt(servers, from, network, chain[0])
}

func (n *internet) open(from *lab.Pod, addrs ...netip.Addr) lab.Expectation {
	return allow(from, n.world, https).Via(0, addrs...).FirstTime()
}

func (n *internet) shut(from *lab.Pod, addrs ...netip.Addr) lab.Expectation {
	return deny(from, n.world, https).Via(0, addrs...)
}
