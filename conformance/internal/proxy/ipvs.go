package proxy

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/nldump"
)

// Commands and attributes of linux/ip_vs.h.
const (
	cmdNewService = 1
	cmdNewDest    = 5
	cmdDelDest    = 7
	cmdGetDest    = 8

	attrService = 1
	attrDest    = 2

	serviceFamily    = 1
	serviceProtocol  = 2
	serviceAddr      = 3
	servicePort      = 4
	serviceScheduler = 6
	serviceFlags     = 7
	serviceTimeout   = 8
	serviceNetmask   = 9

	destAddr           = 1
	destPort           = 2
	destForwardMethod  = 3
	destWeight         = 4
	destUpperThreshold = 5
	destLowerThreshold = 6
)

// syncVirtualServers adds the services that IPVS lacks, and brings each one's
// real servers up to date without disturbing those that stay.
func syncVirtualServers(services []Service) error {
	for _, name := range []string{"conntrack", "expire_nodest_conn", "expire_quiescent_template"} {
		if err := os.WriteFile("/proc/sys/net/ipv4/vs/"+name, []byte("1"), 0); err != nil {
			return err
		}
	}
	family, err := netlink.GenlFamilyGet("IPVS")
	if err != nil {
		return err
	}
	for _, s := range services {
		if err := makeLocal(s.Frontend.Addr()); err != nil {
			return err
		}
		if err := (virtualServer{family.ID, s}).sync(); err != nil {
			return fmt.Errorf("%s: %w", s.Frontend, err)
		}
	}
	return nil
}

// makeLocal gives the node a cluster IP, since IPVS sees only packets for the node itself.
func makeLocal(addr netip.Addr) error {
	held, err := nldump.Addresses(&netlink.Handle{})
	if err != nil || slices.ContainsFunc(held, func(a netlink.Addr) bool { return a.IP.Equal(addr.AsSlice()) }) {
		return err
	}
	dummy := &netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Name: "kube-ipvs0", TxQLen: -1}}
	if err := netlink.LinkAdd(dummy); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	return netlink.AddrAdd(dummy, &netlink.Addr{IPNet: netlink.NewIPNet(net.IP(addr.AsSlice())), Flags: unix.IFA_F_NODAD})
}

type virtualServer struct {
	netlinkFamily uint16
	Service
}

func (v virtualServer) sync() error {
	if _, err := v.call(cmdNewService, unix.NLM_F_ACK); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	present, err := v.realServers()
	if err != nil {
		return err
	}
	for _, backend := range slices.Concat(v.Backends, present) {
		switch {
		case !slices.Contains(present, backend):
			_, err = v.call(cmdNewDest, unix.NLM_F_ACK, realServer(backend))
		case !slices.Contains(v.Backends, backend):
			_, err = v.call(cmdDelDest, unix.NLM_F_ACK, realServer(backend))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (v virtualServer) realServers() ([]netip.AddrPort, error) {
	const headers = nl.SizeofGenlmsg + unix.SizeofRtAttr // the attributes are nested in one attrDest
	messages, err := v.call(cmdGetDest, unix.NLM_F_DUMP)
	if err != nil {
		return nil, err
	}
	var servers []netip.AddrPort
	for _, message := range messages {
		attrs, err := nl.ParseRouteAttrAsMap(message[headers:])
		if err != nil {
			return nil, err
		}
		addr, _ := netip.AddrFromSlice(attrs[destAddr].Value[:v.Frontend.Addr().BitLen()/8])
		servers = append(servers, netip.AddrPortFrom(addr, binary.BigEndian.Uint16(attrs[destPort].Value)))
	}
	return servers, nil
}

func (v virtualServer) call(command uint8, flags int, more ...*nl.RtAttr) ([][]byte, error) {
	family, netmask := uint16(unix.AF_INET6), uint32(128)
	if v.Frontend.Addr().Is4() {
		family, netmask = unix.AF_INET, ^uint32(0)
	}
	service := nl.NewRtAttr(attrService|unix.NLA_F_NESTED, nil)
	service.AddRtAttr(serviceFamily, nl.Uint16Attr(family))
	service.AddRtAttr(serviceProtocol, nl.Uint16Attr(uint16(v.Protocol)))
	service.AddRtAttr(serviceAddr, v.Frontend.Addr().AsSlice())
	service.AddRtAttr(servicePort, nl.BEUint16Attr(v.Frontend.Port()))
	service.AddRtAttr(serviceScheduler, nl.ZeroTerminated("rr"))
	service.AddRtAttr(serviceFlags, make([]byte, 8))
	service.AddRtAttr(serviceTimeout, nl.Uint32Attr(0))
	service.AddRtAttr(serviceNetmask, nl.Uint32Attr(netmask))

	request := nl.NewNetlinkRequest(int(v.netlinkFamily), flags)
	request.AddRawData([]byte{command, 1, 0, 0})
	for _, attr := range append(more, service) {
		request.AddRawData(attr.Serialize())
	}
	return request.Execute(unix.NETLINK_GENERIC, 0)
}

func realServer(backend netip.AddrPort) *nl.RtAttr {
	const byNAT = 0
	dest := nl.NewRtAttr(attrDest|unix.NLA_F_NESTED, nil)
	dest.AddRtAttr(destAddr, backend.Addr().AsSlice())
	dest.AddRtAttr(destPort, nl.BEUint16Attr(backend.Port()))
	dest.AddRtAttr(destForwardMethod, nl.Uint32Attr(byNAT))
	dest.AddRtAttr(destWeight, nl.Uint32Attr(1))
	dest.AddRtAttr(destUpperThreshold, nl.Uint32Attr(0))
	dest.AddRtAttr(destLowerThreshold, nl.Uint32Attr(0))
	return dest
}
