package endpoint

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// seeder gives a flow to each connection that opened while no program saw it.
type seeder struct {
	*Node
	paths   sharedRead[map[int]string]
	tracker sharedRead[*podnet.Tracker]
}

// sharedRead gives all who wait at one time a single read, which starts after each of them has asked.
type sharedRead[T any] struct {
	mu    sync.Mutex
	began time.Time
	value T
	err   error
}

func (r *sharedRead[T]) get(read func() (T, error)) (T, error) {
	asked := time.Now()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.began.After(asked) {
		r.began = time.Now()
		r.value, r.err = read()
	}
	return r.value, r.err
}

// forget frees the last read of the conntrack table, unless one is under way.
func (s *seeder) forget() {
	if s.tracker.mu.TryLock() {
		s.tracker.began, s.tracker.value = time.Time{}, nil
		s.tracker.mu.Unlock()
	}
}

// seed adds what it can, and fails if that may not be all.
func (s *seeder) seed(sandbox *reconcile.Sandbox) error {
	sockets, own, socketsErr := s.sockets(sandbox)
	tracker, err := s.tracker.get(podnet.NewTracker)
	if err != nil {
		return err
	}
	connections := tracker.Connections(sockets, own)
	// The others are in a stack that the kernel cannot see into, such as gVisor's.
	for _, addr := range sandbox.Addrs() {
		if !slices.Contains(own, addr) {
			connections = append(connections, tracker.Tracked(addr)...)
		}
	}
	for _, c := range connections {
		if err := s.seedOne(sandbox, c); err != nil {
			return err
		}
	}
	return socketsErr
}

// sockets returns a sandbox's sockets, and those of its addresses that they can have.
func (s *seeder) sockets(sandbox *reconcile.Sandbox) ([]podnet.Socket, []netip.Addr, error) {
	if sandbox.Netns() == podnet.NoNetns {
		return nil, nil, nil
	}
	paths, _ := s.paths.get(func() (map[int]string, error) { return podnet.Locate(s.NetnsDirs), nil })
	path, found := paths[sandbox.Netns()]
	if !found {
		return nil, nil, errors.New("its network namespace is not under --netns-dirs or /proc")
	}
	network, err := podnet.Inspect(sandbox.Netns(), podnet.VethAt)
	if err != nil {
		return nil, nil, err
	}
	sockets, err := podnet.Sockets(path)
	if err != nil {
		return nil, nil, err
	}
	own := slices.DeleteFunc(sandbox.Addrs(), func(addr netip.Addr) bool {
		return !slices.Contains(network.Addrs(), addr) && !slices.ContainsFunc(sockets, func(s podnet.Socket) bool { return s.Local() == addr })
	})
	return sockets, own, nil
}

func (s *seeder) seedOne(sandbox *reconcile.Sandbox, c podnet.Connection) error {
	tuple := datapath.Tuple{Pod: sandbox.Interfaces[0].Index, Local: c.Local, Remote: c.Remote, Protocol: c.Protocol}
	q := datapath.Query{Egress: true, Peer: c.Far.Addr(), Port: c.Far.Port(), Protocol: c.Protocol}
	// The verdict program sees a connection's true ends, and a veth's programs those that the pod sees.
	if i, _ := sandbox.InterfaceWith(c.Local.Addr()); i.ByAddress() {
		tuple.Remote = c.Far
	}
	// A socket shows only the Service's address. A flow that the hooks have just opened has the backend.
	if old, seen := s.Datapath.Query(tuple); seen && c.Guessed && c.Outbound == old.Egress {
		return nil
	}
	if !c.Outbound {
		q.Egress, q.Port = false, c.Local.Port()
		if c.Far.Addr() != tuple.Remote.Addr() {
			q.Masqueraded, q.PeerPort = true, c.Far.Port()
		}
	}
	if slices.Contains(sandbox.Addrs(), c.Far.Addr()) {
		q.Relation = datapath.Self
	} else if c.FromNode {
		q.Relation = datapath.FromNode
	}
	return s.Datapath.Seed(tuple, q)
}
