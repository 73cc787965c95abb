package trust

import (
	"container/list"
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

// docs/dev/hub.md states these.
const (
	// A connection is anonymous until it shows a daemon's token.
	maxAnonymous      = 2048
	maxAnonymousBytes = 32 << 10
	anonymousTimeout  = 10 * time.Second

	maxConnectionsPerNode = 4
	maxStreams            = 8
	messagesPerSecond     = 100
)

// connections limits what callers can hold. Past a limit the oldest connection
// goes, since a daemon's own is new: it shows its token at once, or has just restarted.
type connections struct {
	mu        sync.Mutex
	anonymous list.List // of *conn, oldest first
	byNode    map[string][]*conn
}

// conn is a caller's TCP connection.
type conn struct {
	net.Conn
	all      *connections
	messages *rate.Limiter
	// closed ends with the connection.
	closed     context.Context
	markClosed context.CancelFunc
	caller     atomic.Pointer[caller]
	bytesRead  int
	place      *list.Element // in all.anonymous
}

// caller is the last token that a connection showed and that was accepted.
type caller struct{ node, token string }

// connAddr is how a call finds its connection.
type connAddr struct {
	net.Addr
	conn *conn
}

func (c *conn) RemoteAddr() net.Addr { return connAddr{c.Conn.RemoteAddr(), c} }

func (c *conn) Read(p []byte) (int, error) {
	if c.caller.Load() != nil {
		return c.Conn.Read(p)
	}
	if c.bytesRead > maxAnonymousBytes {
		return 0, errors.New("too much data before a valid token")
	}
	n, err := c.Conn.Read(p)
	c.bytesRead += n
	return n, err
}

func (c *conn) Close() error {
	c.all.mu.Lock()
	defer c.all.mu.Unlock()
	return c.all.drop(c)
}

// drop closes a connection. The caller holds all.mu.
func (all *connections) drop(c *conn) error {
	c.markClosed()
	all.anonymous.Remove(c.place)
	if who := c.caller.Load(); who != nil {
		all.byNode[who.node] = slices.DeleteFunc(all.byNode[who.node], func(other *conn) bool { return other == c })
		if len(all.byNode[who.node]) == 0 {
			delete(all.byNode, who.node)
		}
	}
	return c.Conn.Close()
}

func (all *connections) add(raw net.Conn) *conn {
	c := &conn{Conn: raw, all: all, messages: rate.NewLimiter(messagesPerSecond, 2*messagesPerSecond)}
	c.closed, c.markClosed = context.WithCancel(context.Background())
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.anonymous.Len() >= maxAnonymous {
		_ = all.drop(all.anonymous.Front().Value.(*conn))
	}
	c.place = all.anonymous.PushBack(c)
	timeout := time.AfterFunc(anonymousTimeout, func() {
		if c.caller.Load() == nil {
			c.Close()
		}
	})
	context.AfterFunc(c.closed, func() { timeout.Stop() })
	return c
}

// identify records whose connection c is, and reports whether it was anonymous until now.
func (all *connections) identify(c *conn, who *caller) (first bool, _ error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	before := c.caller.Load()
	switch {
	case c.closed.Err() != nil:
		return false, refuse("the connection is closed")
	case before != nil && before.node != who.node:
		return false, refuse("the connection belongs to another node")
	}
	c.caller.Store(who)
	if before != nil {
		return false, nil
	}
	all.anonymous.Remove(c.place)
	if held := all.byNode[who.node]; len(held) >= maxConnectionsPerNode {
		_ = all.drop(held[0])
	}
	all.byNode[who.node] = append(all.byNode[who.node], c)
	return true, nil
}

func (all *connections) count() (nodes, anonymous int) {
	all.mu.Lock()
	defer all.mu.Unlock()
	return len(all.byNode), all.anonymous.Len()
}

type listener struct {
	net.Listener
	all *connections
}

func (l listener) Accept() (net.Conn, error) {
	raw, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return l.all.add(raw), nil
}
