package standin

import (
	"errors"
	"net"
	"net/netip"
	"time"
)

// beacon takes PORT SOURCE-PORT ADDRESS:PORT... It serves as echo does, and from
// its start sends ten datagrams a second from the source port to each address.
func beacon(args []string) error {
	if len(args) < 3 {
		return errors.New("give a port to serve, a source port and some addresses")
	}
	var targets []*net.UDPAddr
	for _, arg := range args[2:] {
		target, err := netip.ParseAddrPort(arg)
		if err != nil {
			return err
		}
		targets = append(targets, net.UDPAddrFromAddrPort(target))
	}
	conn, err := net.ListenPacket("udp", ":"+args[1])
	if err != nil {
		return err
	}
	go func() {
		for {
			for _, target := range targets {
				_, _ = conn.WriteTo([]byte("x"), target)
			}
			time.Sleep(100 * time.Millisecond)
		}
	}()
	return echo(args[:1])
}
