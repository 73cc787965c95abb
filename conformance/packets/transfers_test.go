//go:build !guest

package packets

import (
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// highPorts are those of the rule in docs/network-policy.md.
func (r rule) highPorts() rule {
	return rule{r.peers, "{protocol: UDP, port: 1024, endPort: 65535}, {protocol: TCP, port: 1024, endPort: 65535}"}
}

// In TFTP and active FTP the server opens a second flow to the client. Conntrack's helpers expect it, and Latch does not.
func TestATransferThatTheServerOpensNeedsARule(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.node(lab.NodeConfig{})
		client, server := s.pod(node, "client").Host, s.pod(node, "server").Host
		svc := serve(t, node, service{backends: []*lab.Host{server}, targetPort: heldPort})
		assignHelpers(t, node, svc.port)

		calls := egress("client", pods("server")) + ingress("server", pods("client"))
		accepts, opens := ingress("client", pods("server").highPorts()), egress("server", pods("client").highPorts())
		for _, c := range []struct {
			name, policies string
			works          bool
		}{
			{"with both rules", accepts + opens, true},
			{"without the client's", ingress("client") + opens, false},
			{"without the server's", accepts + egress("server"), false},
		} {
			s.enforce(calls, c.policies)
			wait := lab.Silence()
			if c.works {
				wait = must.Patience()
			}
			for _, f := range lab.Families {
				for name, transfer := range map[string]func(*site, *lab.Host, *service, lab.Family, time.Duration) netip.Addr{"TFTP": tftp, "FTP": activeFTP} {
					// Only a helper gives the second flow the Service's address.
					if from := transfer(s, client, svc, f, wait); from.IsValid() != c.works || c.works && from != svc.frontend(f).Addr() {
						t.Errorf("%s, %s over %s: the data came from %s", c.name, name, f, from)
					}
				}
			}
		}
	})
}

// tftp returns where the first block of a file came from, if it came.
func tftp(s *site, client *lab.Host, svc *service, f lab.Family, wait time.Duration) netip.Addr {
	listen := func(host *lab.Host, port uint16) (socket *net.UDPConn) {
		must.NoError(s.t, host.Do(func() (err error) {
			socket, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(at(host, f, port)))
			return err
		}))
		return socket
	}
	requests, data, asker := listen(svc.backends[0], heldPort), listen(svc.backends[0], 0), listen(client, 0)
	defer requests.Close()
	defer data.Close()
	defer asker.Close()
	relay := func(from *net.UDPConn, message string, to netip.AddrPort, receiver *net.UDPConn, wait time.Duration) netip.AddrPort {
		_, err := from.WriteToUDPAddrPort([]byte(message), to)
		must.NoError(s.t, err)
		must.NoError(s.t, receiver.SetReadDeadline(time.Now().Add(wait)))
		_, source, _ := receiver.ReadFromUDPAddrPort(make([]byte, 64))
		return source
	}
	caller := relay(asker, "\x00\x01file\x00octet\x00", svc.frontend(f), requests, must.Patience())
	return relay(data, "\x00\x03\x00\x01text", caller, asker, wait).Addr()
}

// activeFTP returns where the data connection came from, if it came.
func activeFTP(s *site, client *lab.Host, svc *service, f lab.Family, wait time.Duration) netip.Addr {
	control, data := s.connectTCP(client, svc.backends[0], svc.frontend(f)), at(client, f, freshPort())
	listener, err := client.Listener(data.Port())
	must.NoError(s.t, err)
	family := map[lab.Family]int{lab.IPv4: 1, lab.IPv6: 2}[f]
	for _, command := range []string{"USER ftp\r\n", fmt.Sprintf("EPRT |%d|%s|%d|\r\n", family, data.Addr(), data.Port())} {
		_, err = control.Client.Write([]byte(command))
		must.NoError(s.t, err)
		must.NoError(s.t, control.Server.SetReadDeadline(time.Now().Add(must.Patience())))
		_, err = control.Server.Read(make([]byte, 100))
		must.NoError(s.t, err)
	}
	var held net.Conn
	err = svc.backends[0].Do(func() (err error) {
		held, err = net.DialTimeout("tcp", data.String(), wait)
		return err
	})
	if err != nil {
		return netip.Addr{}
	}
	defer held.Close()
	accepted, err := listener.AcceptTCP()
	must.NoError(s.t, err)
	defer accepted.Close()
	return accepted.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
}

// assignHelpers has conntrack read a port's datagrams as TFTP, and its connections as FTP.
func assignHelpers(t *testing.T, node *lab.Node, port uint16) {
	t.Helper()
	must.NoError(t, node.Do(func() error {
		var nft nftables.Conn
		table := nft.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "helpers"})
		chain := nft.AddChain(&nftables.Chain{
			Table: table, Name: "prerouting", Type: nftables.ChainTypeFilter,
			Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityMangle,
		})
		for name, protocol := range map[string]uint8{"tftp": unix.IPPROTO_UDP, "ftp": unix.IPPROTO_TCP} {
			nft.AddObj(&nftables.NamedObj{
				Table: table, Name: name, Type: nftables.ObjTypeCtHelper,
				Obj: &expr.CtHelper{Name: name, L3Proto: unix.NFPROTO_INET, L4Proto: protocol},
			})
			assign := &expr.Objref{Type: int(nftables.ObjTypeCtHelper), Name: name}
			nft.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: append(sentTo(protocol, port), assign)})
		}
		return nft.Flush()
	}))
}
