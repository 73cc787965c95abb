package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// Serve offers /metrics, /healthz and /readyz on a TCP address until ctx ends.
func (m *Metrics) Serve(ctx context.Context, address string) error {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", oneEach(promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		// This takes the manager's lock, so a daemon that is wedged does not answer.
		m.admin.Manager.Status()
		fmt.Fprintln(w, "ok")
	})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		// The reason can name objects, and anyone may ask here.
		if m.admin.Manager.Ready() != nil {
			http.Error(w, "not ready: latchctl status says why", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return fmt.Errorf("serve metrics: %w", err)
	}
	server := &http.Server{
		Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute,
		MaxHeaderBytes: maxHeaders, ConnState: (&visitors{from: map[net.Conn]netip.Addr{}}).track,
	}
	defer m.retire()
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve metrics: %w", err)
	}
	return nil
}

// oneEach gives an address one place in the queue, so that no pod can keep Prometheus out.
func oneEach(next http.Handler) http.Handler {
	var busy sync.Map
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		host, _, _ := net.SplitHostPort(r.RemoteAddr)
		if _, waiting := busy.LoadOrStore(host, true); waiting {
			http.Error(w, "this address has a scrape under way", http.StatusServiceUnavailable)
			return
		}
		defer busy.Delete(host)
		next.ServeHTTP(w, r)
	})
}

const (
	maxVisitors        = 256
	maxVisitorsPerAddr = 8
)

// visitors bounds the connections that pods can hold. Those over loopback do
// not count, so that the kubelet's probes always get in.
type visitors struct {
	mu   sync.Mutex
	from map[net.Conn]netip.Addr
}

func (v *visitors) track(conn net.Conn, state http.ConnState) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if state == http.StateClosed {
		delete(v.from, conn)
	}
	addr := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()
	if state != http.StateNew || addr.IsLoopback() {
		return
	}
	same := 0
	for _, other := range v.from {
		if other == addr {
			same++
		}
	}
	if len(v.from) < maxVisitors && same < maxVisitorsPerAddr {
		v.from[conn] = addr
	} else {
		conn.Close()
	}
}
