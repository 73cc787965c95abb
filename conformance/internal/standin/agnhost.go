package standin

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
)

// connect is silent on success. Otherwise its error starts with the word that
// the suites look for: TIMEOUT, REFUSED or OTHER.
func connect(args []string) error {
	flags := pflag.NewFlagSet("connect", pflag.ContinueOnError)
	timeout := flags.Duration("timeout", 10*time.Second, "how long to wait for an answer")
	protocol := flags.String("protocol", "tcp", "tcp, udp or sctp")
	if err := flags.Parse(args); err != nil {
		return err
	}
	to, err := netip.ParseAddrPort(flags.Arg(0))
	if err != nil {
		return fmt.Errorf("OTHER: address %q: %w", flags.Arg(0), err)
	}
	if result := (Probe{Protocol: *protocol, To: to, Timeout: *timeout}).Run(); result.Outcome != Answered {
		return errors.New(result.String())
	}
	return nil
}

func serveHostname(args []string) error {
	flags := pflag.NewFlagSet("serve-hostname", pflag.ContinueOnError)
	tcp := flags.Bool("tcp", false, "serve TCP")
	udp := flags.Bool("udp", false, "serve UDP")
	http := flags.Bool("http", true, "must be false")
	port := flags.String("port", "9376", "the port to serve")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if *http || *tcp == *udp {
		return errors.New("give --http=false and one of --tcp and --udp")
	}
	if *udp {
		return serveUDP(":"+*port, replyHostname)
	}
	return serveTCP(":"+*port, func(conn net.Conn) { fmt.Fprint(conn, hostname) })
}

func netexec(args []string) error {
	flags := pflag.NewFlagSet("netexec", pflag.ContinueOnError)
	flags.String("http-port", "", "ignored: no suite connects to it")
	port := flags.String("udp-port", "8081", "the port to serve")
	hosts := flags.StringSlice("udp-listen-addresses", []string{""}, "the addresses to serve")
	if err := flags.Parse(args); err != nil {
		return err
	}
	for _, host := range *hosts {
		if err := serveUDP(net.JoinHostPort(host, *port), replyHostname); err != nil {
			return err
		}
	}
	return nil
}

// porter serves SCTP on each port N for which SERVE_SCTP_PORT_N is set.
func porter([]string) error {
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		number, ok := strings.CutPrefix(name, "SERVE_SCTP_PORT_")
		if !ok {
			continue
		}
		port, err := strconv.ParseUint(number, 10, 16)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		if err := serveSCTP(uint16(port)); err != nil {
			return err
		}
	}
	return nil
}

func replyHostname(net.Addr, []byte) []byte { return []byte(hostname) }
