package standin

import (
	"bufio"
	"fmt"
	"log"
	"net"
	"os"
)

var hostname, _ = os.Hostname()

// echo serves TCP and UDP on each port in args. It answers every line or
// datagram with its host name, a space and what it got, and prints
// "PROTOCOL PEER" for every connection and datagram.
func echo(ports []string) error {
	for _, port := range ports {
		err := serveUDP(":"+port, func(from net.Addr, request []byte) []byte {
			fmt.Println("udp", from)
			return fmt.Appendf(nil, "%s %s", hostname, request)
		})
		if err != nil {
			return err
		}
		err = serveTCP(":"+port, func(conn net.Conn) {
			fmt.Println("tcp", conn.RemoteAddr())
			for lines := bufio.NewScanner(conn); lines.Scan(); {
				fmt.Fprintln(conn, hostname, lines.Text())
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func serveTCP(address string, handle func(net.Conn)) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	go acceptAll(listener, handle)
	return nil
}

func acceptAll(listener net.Listener, handle func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			log.Fatal(err)
		}
		go func() {
			defer conn.Close()
			handle(conn)
		}()
	}
}

func serveUDP(address string, reply func(from net.Addr, request []byte) []byte) error {
	conn, err := net.ListenPacket("udp", address)
	if err != nil {
		return err
	}
	go replyToAll(conn, reply)
	return nil
}

// replyToAll answers each packet for which reply does not return nil.
func replyToAll(conn net.PacketConn, reply func(from net.Addr, request []byte) []byte) {
	buffer := make([]byte, 2048)
	for {
		n, from, err := conn.ReadFrom(buffer)
		if err != nil {
			log.Fatal(err)
		}
		if answer := reply(from, buffer[:n]); answer != nil {
			if _, err := conn.WriteTo(answer, from); err != nil {
				log.Print(err)
			}
		}
	}
}
