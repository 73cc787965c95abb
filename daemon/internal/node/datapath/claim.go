package datapath

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"

	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/nldump"
)

// claimedGroup is an NFLOG group that nothing logs to. One socket in a network
// namespace can have it, and unlike a lock or a socket's name, only root's.
const claimedGroup = 0x1a7c

// ClaimNode fails if a daemon runs on this node, whatever its directories, and
// keeps others off until release is called.
func ClaimNode() (release func(), _ error) {
	claim, taken := claimGroup()
	if taken {
		return nil, fmt.Errorf("%w with other directories: it has NFLOG group %d", ErrLocked, claimedGroup)
	}
	if claim != nil {
		return func() { claim.Close() }, nil
	}
	// In a kernel without NFLOG, a daemon's tap gives it away.
	links, _ := nldump.Whole(netlink.LinkList) // the directories' locks are the first defence
	for _, l := range links {
		if name := l.Attrs().Name; l.Type() == "tuntap" && strings.HasPrefix(name, tapPrefix) {
			return nil, fmt.Errorf("%w with other directories: it has the device %s", ErrLocked, name)
		}
	}
	return func() {}, nil
}

func claimGroup() (_ io.Closer, taken bool) {
	conn, err := mdnetlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, false
	}
	const configure, command, bind = 1, 1, 1 // as in linux/netfilter/nfnetlink_log.h
	ask := func(group uint16, attributes ...mdnetlink.Attribute) error {
		data, _ := mdnetlink.MarshalAttributes(attributes) // they are well formed
		_, err := conn.Execute(mdnetlink.Message{
			Header: mdnetlink.Header{Type: unix.NFNL_SUBSYS_ULOG<<8 | configure, Flags: mdnetlink.Request | mdnetlink.Acknowledge},
			Data:   append(binary.BigEndian.AppendUint16([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, group), data...),
		})
		return err
	}
	if err = ask(claimedGroup, mdnetlink.Attribute{Type: command, Data: []byte{bind}}); err == nil {
		return conn, false
	}
	defer conn.Close()
	// A process without NET_ADMIN gets the same refusal, for every group.
	return nil, errors.Is(err, unix.EPERM) && !errors.Is(ask(claimedGroup+1), unix.EPERM)
}
