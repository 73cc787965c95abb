package datapath

import (
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/nldump"
)

// ReserveMAC ties a pod's MAC address to its port of a bridge, until the port goes. The
// bridge would otherwise send the pod's frames to whoever last sent from that address.
// Checking each frame's source would cost every packet a lookup, and stop a virtual machine in a pod.
func ReserveMAC(ifindex int, mac net.HardwareAddr) error {
	err := netlink.NeighSet(stickyEntry(ifindex, mac))
	// The veth may have gone, or have left its bridge on the way.
	if err == nil || errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil
	}
	return fmt.Errorf("reserve %s for interface %d on its bridge: %w", mac, ifindex, err)
}

// stickyEntry is `bridge fdb replace MAC dev PORT master static sticky`.
func stickyEntry(ifindex int, mac net.HardwareAddr) *netlink.Neigh {
	return &netlink.Neigh{
		LinkIndex: ifindex, Family: unix.AF_BRIDGE, HardwareAddr: mac,
		State: netlink.NUD_NOARP, Flags: netlink.NTF_MASTER | netlink.NTF_STICKY,
	}
}

func releaseMACs(ifindex int) error {
	entries, err := nldump.Whole(func() ([]netlink.Neigh, error) { return netlink.NeighList(ifindex, unix.AF_BRIDGE) })
	if err != nil {
		return fmt.Errorf("list the bridge's entries for interface %d: %w", ifindex, err)
	}
	for _, entry := range entries {
		if entry.Flags&netlink.NTF_STICKY == 0 {
			continue
		}
		err := netlink.NeighDel(stickyEntry(ifindex, entry.HardwareAddr))
		if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("remove the bridge's entry for %s: %w", entry.HardwareAddr, err)
		}
	}
	return nil
}
