package podnet

import (
	"errors"
	"fmt"
	"net/netip"

	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/nldump"
)

const skipStats = 1 << 3 // RTEXT_FILTER_SKIP_STATS

// dump lists something of another namespace by its number, which needs neither its path nor a thread inside it.
func dump(netnsID int, request mdnetlink.HeaderType, headerSize int, target uint16) ([]mdnetlink.Message, error) {
	conn, err := mdnetlink.Dial(unix.NETLINK_ROUTE, &mdnetlink.Config{Strict: true})
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	data := append(make([]byte, headerSize), nl.NewRtAttr(int(target), nl.Uint32Attr(uint32(netnsID))).Serialize()...)
	if request == unix.RTM_GETLINK {
		// With any filter, the kernel sizes its buffers for the largest interface.
		data = append(data, nl.NewRtAttr(unix.IFLA_EXT_MASK, nl.Uint32Attr(skipStats)).Serialize()...)
	}
	messages, err := nldump.Whole(func() ([]mdnetlink.Message, error) {
		messages, err := conn.Execute(mdnetlink.Message{Header: mdnetlink.Header{Type: request, Flags: mdnetlink.Request | mdnetlink.Dump}, Data: data})
		for _, m := range messages {
			if m.Header.Flags&mdnetlink.DumpInterrupted != 0 {
				return nil, netlink.ErrDumpInterrupted
			}
		}
		return messages, err
	})
	if errors.Is(err, unix.EINVAL) {
		return nil, fmt.Errorf("%w: it has gone", ErrNoNamespace)
	}
	return messages, err
}

// linksIn returns a namespace's interfaces. Their NetNsIDs are the node's numbers.
func linksIn(netnsID int) ([]netlink.Link, error) {
	messages, err := dump(netnsID, unix.RTM_GETLINK, unix.SizeofIfInfomsg, unix.IFLA_TARGET_NETNSID)
	if err != nil {
		return nil, fmt.Errorf("list the interfaces: %w", err)
	}
	links := make([]netlink.Link, len(messages))
	for i, m := range messages {
		links[i], err = netlink.LinkDeserialize(nil, m.Data)
		if err != nil {
			return nil, fmt.Errorf("list the interfaces: %w", err)
		}
	}
	return links, nil
}

// addressesIn returns a namespace's addresses by interface, less IPv6's link-local ones.
func addressesIn(netnsID int) (map[int][]netip.Addr, error) {
	messages, err := dump(netnsID, unix.RTM_GETADDR, unix.SizeofIfAddrmsg, unix.IFA_TARGET_NETNSID)
	if err != nil {
		return nil, fmt.Errorf("list the addresses: %w", err)
	}
	byIndex := map[int][]netip.Addr{}
	for _, m := range messages {
		attributes, err := nl.ParseRouteAttrAsMap(m.Data[unix.SizeofIfAddrmsg:])
		if err != nil {
			return nil, fmt.Errorf("list the addresses: %w", err)
		}
		// IFA_ADDRESS is the far end's on a point-to-point link, and IFA_LOCAL is then there too.
		own, has := attributes[unix.IFA_LOCAL]
		if !has {
			own = attributes[unix.IFA_ADDRESS]
		}
		index, addr := int(nl.DeserializeIfAddrmsg(m.Data).Index), addrOf(own.Value)
		if addr.Is4() || addr.Is6() && !addr.IsLinkLocalUnicast() {
			byIndex[index] = append(byIndex[index], addr)
		}
	}
	return byIndex, nil
}
