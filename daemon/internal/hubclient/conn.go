package hubclient

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/wait"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/internal/printable"
)

const (
	helloTimeout = 5 * time.Second
	// The kubelet replaces the shortest token that it issues two minutes before it expires.
	helloInterval = 50 * time.Second
	pingInterval  = 10 * time.Second
	pingTimeout   = 10 * time.Second
	maxResponse   = 64 << 20
)

// Conn is one caller's use of the connection to a replica.
type Conn struct {
	grpc.ClientConnInterface
	// Address is the replica's HOST:PORT.
	Address string

	hello   *hubv1.HelloResponse
	release func()
}

// Close ends this use. The caller's streams end only with their contexts, since others may share the connection.
func (c *Conn) Close() { c.release() }

// link is a connection, which closes when its last user leaves.
type link struct {
	*grpc.ClientConn
	users      int
	stopHellos context.CancelFunc
}

func (c *Client) connect(ctx context.Context, address string) (*Conn, error) {
	l, err := c.acquire(address)
	if err != nil {
		return nil, fmt.Errorf("hub at %s: %w", address, err)
	}
	conn := &Conn{ClientConnInterface: l, Address: address, release: sync.OnceFunc(func() { c.release(address, l) })}
	conn.hello, err = l.sayHello(ctx)
	if err != nil {
		// The next caller starts afresh, with the certificates of that time.
		c.mu.Lock()
		c.forget(address, l)
		c.mu.Unlock()
		conn.Close()
		return nil, fmt.Errorf("hub at %s: %s", address, printable.Text(status.Convert(err).Message()))
	}
	return conn, nil
}

func (l *link) sayHello(ctx context.Context) (*hubv1.HelloResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, helloTimeout)
	defer cancel()
	return hubv1.NewHubServiceClient(l).Hello(ctx, &hubv1.HelloRequest{})
}

func (c *Client) acquire(address string) (*link, error) {
	roots := c.directory.roots.Load()
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.links[address]
	if l == nil {
		conn, err := grpc.NewClient("passthrough:///"+address,
			grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return c.dial(ctx, "tcp", address) }),
			grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{RootCAs: roots, ServerName: hubv1.Name, MinVersion: tls.VersionTLS13})),
			grpc.WithPerRPCCredentials(c.token),
			grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingInterval, Timeout: pingTimeout}),
			grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxResponse), grpc.MaxCallSendMsgSize(hubv1.MaxRequest)))
		if err != nil {
			return nil, err
		}
		ctx, stop := context.WithCancel(context.Background())
		l = &link{ClientConn: conn, stopHellos: stop}
		c.links[address] = l
		go l.repeatHello(ctx)
	}
	l.users++
	return l, nil
}

// repeatHello shows the hub each new token. The hub closes a connection whose last token has expired.
func (l *link) repeatHello(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait.Jitter(helloInterval, 0.2)):
			_, _ = l.sayHello(ctx) // a fault shows in the callers' streams
		}
	}
}

func (c *Client) release(address string, l *link) {
	c.mu.Lock()
	l.users--
	unused := l.users == 0
	if unused {
		c.forget(address, l)
	}
	c.mu.Unlock()
	if unused {
		l.stopHellos()
		l.Close()
	}
}

// forget keeps further callers from l. The caller holds c.mu.
func (c *Client) forget(address string, l *link) {
	if c.links[address] == l {
		delete(c.links, address)
	}
}
