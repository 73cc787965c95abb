package lab

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/must"
)

// Family is a version of IP.
type Family int

// The families.
const (
	IPv4 Family = 4
	IPv6 Family = 6
)

// Families are both of them.
var Families = []Family{IPv4, IPv6}

func (f Family) String() string { return fmt.Sprintf("IPv%d", int(f)) }

// FamilyOf returns an address's family.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// Host is a network namespace: a node, a pod, the router or an outside host.
type Host struct {
	Name string
	// NetNS is the path of the namespace.
	NetNS string
	// Addrs are the addresses by which others reach the host.
	Addrs []netip.Addr
	// Uplink names the router's end of the link to a node's or outside host's eth0.
	Uplink string

	mu        sync.Mutex
	servers   map[Port]*Server
	listeners map[uint16]*net.TCPListener
	sockets   []io.Closer
}

// Peer is a Host, Node or Pod.
type Peer interface{ host() *Host }

func (h *Host) host() *Host { return h }

// HostOf returns the host behind a peer.
func HostOf(p Peer) *Host { return p.host() }

// NewHost makes a host that has only a loopback interface.
func (l *Lab) NewHost(name string) *Host {
	l.t.Helper()
	h, err := l.newHost(name, l.Dir)
	must.NoError(l.t, err)
	return h
}

func (l *Lab) newHost(name, dir string) (*Host, error) {
	file, err := os.CreateTemp(dir, "netns-")
	if err != nil {
		return nil, err
	}
	file.Close()
	h := &Host{Name: name, NetNS: file.Name(), servers: map[Port]*Server{}, listeners: map[uint16]*net.TCPListener{}}
	l.t.Cleanup(h.Destroy)
	err = onMovedThread(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() error {
		if err := unix.Mount("/proc/thread-self/ns/net", h.NetNS, "", unix.MS_BIND, ""); err != nil {
			return err
		}
		return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}})
	})
	if err != nil {
		return nil, fmt.Errorf("make a namespace for %s: %w", name, err)
	}
	// Addresses work at once, and no filter or rate limit of the kernel's can pass for a verdict.
	return h, h.Sysctl(
		"net/ipv6/conf/all/accept_dad=0", "net/ipv6/conf/default/accept_dad=0",
		"net/ipv6/conf/default/router_solicitations=0",
		"net/ipv4/conf/all/rp_filter=0", "net/ipv4/conf/default/rp_filter=0",
		"net/ipv4/icmp_ratemask=0", "net/ipv6/icmp/ratelimit=0")
}

// Destroy closes the host's servers and connections and lets its namespace go.
func (h *Host) Destroy() {
	h.mu.Lock()
	sockets := h.sockets
	h.sockets = nil
	h.mu.Unlock()
	for _, s := range sockets {
		s.Close()
	}
	_ = unix.Unmount(h.NetNS, unix.MNT_DETACH)
	_ = os.Remove(h.NetNS)
}

// own has Destroy close a socket, which would keep the namespace alive.
func (h *Host) own(socket io.Closer) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sockets = append(h.sockets, socket)
}

// Addr returns the host's first address of a family, or the zero address.
func (h *Host) Addr(f Family) netip.Addr {
	for _, addr := range h.Addrs {
		if FamilyOf(addr) == f {
			return addr
		}
	}
	return netip.Addr{}
}

// Do calls f inside the host. Sockets that f opens and programs that it starts
// stay there; goroutines that it starts are outside.
func (h *Host) Do(f func() error) error {
	return onMovedThread(func() error {
		ns, err := netns.GetFromPath(h.NetNS)
		if err != nil {
			return fmt.Errorf("enter %s: %w", h.Name, err)
		}
		defer ns.Close()
		return netns.Set(ns)
	}, f)
}

// onMovedThread calls f on a thread that move has taken to another network namespace.
func onMovedThread(move, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.Get()
	if err != nil {
		return err
	}
	defer home.Close()
	if err := move(); err != nil {
		return err
	}
	defer func() {
		if err := netns.Set(home); err != nil {
			panic(fmt.Sprintf("lab: a thread cannot return to its namespace: %v", err))
		}
	}()
	return f()
}

// Sysctl sets values of the host's own, each written as "net/ipv4/ip_forward=1".
func (h *Host) Sysctl(settings ...string) error {
	return h.Do(func() error {
		var errs []error
		for _, setting := range settings {
			key, value, _ := strings.Cut(setting, "=")
			if !strings.HasPrefix(key, "net/") {
				return fmt.Errorf("sysctl %s would change the whole machine", key)
			}
			errs = append(errs, os.WriteFile(filepath.Join("/proc/sys", key), []byte(value), 0))
		}
		return errors.Join(errs...)
	})
}

func (h *Host) forward() error {
	return h.Sysctl("net/ipv4/ip_forward=1", "net/ipv6/conf/all/forwarding=1")
}
