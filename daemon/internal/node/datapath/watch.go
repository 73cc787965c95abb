package datapath

import (
	"context"
	"errors"

	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// WatchInterfaces calls changed when an interface, its qdiscs or its filters change. It always ends in an error, at the latest when ctx ends.
// Events can be lost under load.
func WatchInterfaces(ctx context.Context, changed func(ifindex int)) error {
	conn, err := mdnetlink.Dial(unix.NETLINK_ROUTE, &mdnetlink.Config{Groups: unix.RTMGRP_TC | unix.RTMGRP_LINK})
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	for {
		messages, err := conn.Receive()
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return err
		}
		for _, m := range messages {
			if len(m.Data) >= nl.SizeofTcMsg { // a link's message has the index in the same place
				changed(int(nl.DeserializeTcMsg(m.Data).Ifindex))
			}
		}
	}
}

// TCXRevision returns a number that rises when an interface gains or loses a tcx program,
// of which the kernel sends no event. It is zero if it cannot be read.
func TCXRevision(ifindex int) (revision uint64) {
	for _, fromPod := range []bool{true, false} {
		attached, _ := queryTCX(ifindex, fromPod)
		revision += attached.Revision
	}
	return revision
}
