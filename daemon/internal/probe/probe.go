// Package probe serves metrics and probes, on a port that pods may be able to reach.
package probe

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/time/rate"
)

const maxHeaders = 16 << 10

// NewMux returns a handler of /metrics, and of a probe for each path in checks.
func NewMux(metrics prometheus.Gatherer, checks map[string]func() error) *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", throttled(promhttp.HandlerFor(metrics, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})))
	for path, check := range checks {
		mux.Handle("GET "+path, probe(check))
	}
	return mux
}

// Serve offers mux on a TCP address until ctx ends.
func Serve(ctx context.Context, address string, mux *http.ServeMux) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return fmt.Errorf("serve metrics: %w", err)
	}
	server := &http.Server{
		Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute,
		MaxHeaderBytes: maxHeaders, ConnState: (&connections{from: map[net.Conn]netip.Addr{}}).track,
	}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve metrics: %w", err)
	}
	return nil
}

func probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		// The reason can name objects, and anyone may ask here.
		if check() != nil {
			http.Error(w, "not ready: latchctl status or the log says why", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}

const scrapesPerSecond = 10

// throttled serves requests in the order in which they came, so a pod that asks without pause cannot keep Prometheus out.
func throttled(next http.Handler) http.HandlerFunc {
	limiter := rate.NewLimiter(scrapesPerSecond, scrapesPerSecond)
	return func(w http.ResponseWriter, r *http.Request) {
		if limiter.Wait(r.Context()) == nil {
			next.ServeHTTP(w, r)
		}
	}
}

const (
	maxConnections        = 256
	maxConnectionsPerAddr = 8
)

// connections bounds how many pods can hold. Those over loopback do
// not count, so that the kubelet's probes always get in.
type connections struct {
	mu   sync.Mutex
	from map[net.Conn]netip.Addr
}

func (c *connections) track(conn net.Conn, state http.ConnState) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if state == http.StateClosed {
		delete(c.from, conn)
	}
	addr := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()
	if state != http.StateNew || addr.IsLoopback() {
		return
	}
	same := 0
	for _, other := range c.from {
		if other == addr {
			same++
		}
	}
	if len(c.from) < maxConnections && same < maxConnectionsPerAddr {
		c.from[conn] = addr
	} else {
		conn.Close()
	}
}
