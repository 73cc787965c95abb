package packets

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

// A network is a way in which a primary CNI wires pods and nodes.
type network struct {
	name string
	// bridged puts the pods on a bridge, whose frames pass netfilter unless it is unfiltered.
	bridged, unfiltered bool
	// tunnelled carries pod traffic between nodes in VXLAN.
	tunnelled bool
}

var (
	routed           = network{name: "routed"}
	bridged          = network{name: "bridge", bridged: true}
	unfilteredBridge = network{name: "bridge without br_netfilter", bridged: true, unfiltered: true}
	overlay          = network{name: "bridge and VXLAN", bridged: true, tunnelled: true}
)

// onEach runs a test on several networks, under each hook set.
func onEach(t *testing.T, networks []network, test func(*testing.T, *site, network)) {
	t.Parallel()
	for _, n := range networks {
		t.Run(n.name, func(t *testing.T) {
			underEachHookSet(t, func(t *testing.T, s *site) { test(t, s, n) })
		})
	}
}

func (n network) primary(t *testing.T) lab.Primary {
	if !n.bridged {
		return lab.PTP
	}
	return func(node *lab.Node) []lab.Plugin {
		filter := 1
		if n.unfiltered {
			filter = 0
		}
		must.NoError(t, node.Sysctl(
			fmt.Sprint("net/bridge/bridge-nf-call-iptables=", filter),
			fmt.Sprint("net/bridge/bridge-nf-call-ip6tables=", filter)))
		return lab.Bridge(node)
	}
}

// join lays the tunnel between two nodes, if the network has one.
func (n network) join(t *testing.T, nodes ...*lab.Node) {
	t.Helper()
	if !n.tunnelled {
		return
	}
	inner := func(f lab.Family, i int) netip.Prefix {
		if f == lab.IPv4 {
			return netip.MustParsePrefix(fmt.Sprintf("10.255.0.%d/24", i+1))
		}
		return netip.MustParsePrefix(fmt.Sprintf("fd00:255::%d/64", i+1))
	}
	for i, node := range nodes {
		other := nodes[1-i]
		tunnel := &netlink.Vxlan{
			LinkAttrs: netlink.NewLinkAttrs(), VxlanId: 1, Port: 8472,
			SrcAddr: node.Addr(lab.IPv4).AsSlice(), Group: other.Addr(lab.IPv4).AsSlice(),
		}
		tunnel.Name, tunnel.MTU = "vxlan1", 1450
		must.NoError(t, node.Do(func() error { return errors.Join(netlink.LinkAdd(tunnel), netlink.LinkSetUp(tunnel)) }))
		for _, cidr := range other.PodCIDRs {
			f := lab.FamilyOf(cidr.Addr())
			must.NoError(t, node.AddAddr(tunnel.Name, inner(f, i)))
			must.NoError(t, node.AddRoute(cidr, inner(f, 1-i).Addr()))
		}
	}
}

// A kubeProxy keeps one node's Services.
type kubeProxy struct {
	node     *lab.Node
	mode     proxy.Mode
	services []*service
}

// A service has a frontend in each family, for both TCP and UDP.
type service struct {
	// addrs default to fresh cluster IPs, port to a fresh one, and targetPort to openPort.
	addrs            []netip.Addr
	port, targetPort uint16
	backends         []*lab.Host
	masquerade       bool
	hostPort         bool
}

func backedBy(backends ...*lab.Host) service { return service{backends: backends} }

// add fills in a service's defaults. It takes effect at the next sync.
func (k *kubeProxy) add(s service) *service {
	number := freshPort()
	if s.addrs == nil {
		s.addrs = []netip.Addr{
			netip.AddrFrom4([4]byte{10, 96, byte(number >> 8), byte(number)}),
			netip.MustParseAddr(fmt.Sprintf("fd00:96::%x", number)),
		}
	}
	if s.port == 0 {
		s.port = number - 20000 // clear of the ports that the node gives its own sockets
	}
	if s.targetPort == 0 {
		s.targetPort = openPort
	}
	k.services = append(k.services, &s)
	return &s
}

var serviceCIDRs = []string{"10.96.0.0/16", "fd00:96::/112"}

func (k *kubeProxy) sync(t *testing.T) {
	t.Helper()
	var all []proxy.Service
	for _, s := range k.services {
		var backends []netip.AddrPort
		for _, backend := range s.backends {
			backends = append(backends, lab.At(s.targetPort, backend.Addrs...)...)
		}
		for _, one := range proxy.TCPAndUDP(lab.At(s.port, s.addrs...), backends) {
			one.Masquerade, one.HostPort = s.masquerade, s.hostPort
			all = append(all, one)
		}
	}
	must.NoError(t, k.node.Do(func() error { return proxy.Sync(k.mode, all) }))
}

// serve gives a node a kube-proxy with one Service. That also starts conntrack there.
func serve(t *testing.T, node *lab.Node, s service) *service {
	t.Helper()
	k := kubeProxy{node: node, mode: proxy.IPTables}
	defer k.sync(t)
	return k.add(s)
}

func (s *service) frontend(f lab.Family) netip.AddrPort {
	return at(&lab.Host{Addrs: s.addrs}, f, s.port)
}

// expect says what becomes of TCP and UDP from a client to the service's first backend.
func (s *service) expect(from *lab.Host, want lab.Outcome) lab.Expectation {
	return lab.Expectation{
		From: from, To: s.backends[0], Ports: []lab.Port{lab.TCP(s.targetPort), lab.UDP(s.targetPort)},
		Addrs: s.addrs, DialPort: s.port, Want: want,
	}
}

// holdVia is hold through a service whose target port is heldPort.
func (s *site) holdVia(from *lab.Host, svc *service) lab.Pairs {
	s.t.Helper()
	return lab.ConnectAll(s.t, from, svc.backends[0], heldPort, lab.At(svc.port, svc.addrs...)...)
}

func flushConntrack(t *testing.T, node *lab.Node) {
	t.Helper()
	must.NoError(t, node.Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) }))
}

// forgetNeighbours empties the hosts' ARP and neighbour discovery caches.
func forgetNeighbours(t *testing.T, hosts ...*lab.Host) {
	t.Helper()
	for _, host := range hosts {
		must.NoError(t, host.Do(func() error {
			neighbours, err := netlink.NeighList(0, netlink.FAMILY_ALL)
			for _, n := range neighbours {
				if n.State != netlink.NUD_NOARP {
					_ = netlink.NeighDel(&n) // it may have gone by itself
				}
			}
			return err
		}))
	}
}

// addLaterClassifier puts another party's tc filter behind Latch's on what each
// pod sends. The filter erases tc_index. The function returned counts its packets.
func addLaterClassifier(t *testing.T, pods ...*lab.Pod) func() uint64 {
	t.Helper()
	var veths []string
	for _, pod := range pods {
		veths = append(veths, pod.HostVeth().Attrs().Name)
	}
	return eraseTags(t, pods[0].Node.Host, veths...)
}

// eraseTags does that to what a host receives by some of its interfaces.
func eraseTags(t *testing.T, host *lab.Host, interfaces ...string) func() uint64 {
	t.Helper()
	const tcIndex = 44 // in struct __sk_buff
	packets, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	must.NoError(t, err)
	t.Cleanup(func() { packets.Close() })
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "bystander", Type: ebpf.SchedCLS, Instructions: asm.Instructions{
		asm.Mov.Imm(asm.R0, int32(netlink.TC_ACT_OK)),
		asm.StoreMem(asm.R1, tcIndex, asm.R0, asm.Word),
		asm.LoadMapValue(asm.R1, packets.FD(), 0),
		asm.Mov.Imm(asm.R2, 1),
		asm.StoreXAdd(asm.R1, asm.R2, asm.DWord),
		asm.Return(),
	}})
	must.NoError(t, err)
	defer program.Close()

	for _, name := range interfaces {
		must.NoError(t, host.Link(name, func(link netlink.Link) error {
			index := link.Attrs().Index
			if err := netlink.QdiscAdd(clsact(index)); err != nil && !errors.Is(err, unix.EEXIST) {
				return err
			}
			return netlink.FilterAdd(&netlink.BpfFilter{
				FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Parent: netlink.HANDLE_MIN_INGRESS, Priority: 60000, Protocol: unix.ETH_P_ALL},
				Fd:          program.FD(), Name: "bystander", DirectAction: true,
			})
		}))
	}
	return func() (n uint64) {
		must.NoError(t, packets.Lookup(uint32(0), &n))
		return n
	}
}

// addClsact gives a pod's veth a clsact qdisc if it has none, and returns the veth's index.
func addClsact(t *testing.T, pod *lab.Pod) int {
	t.Helper()
	index := pod.HostVeth().Attrs().Index
	if err := pod.Node.Do(func() error { return netlink.QdiscAdd(clsact(index)) }); !errors.Is(err, unix.EEXIST) {
		must.NoError(t, err)
	}
	return index
}

func clsact(ifindex int) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: ifindex, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT}}
}
