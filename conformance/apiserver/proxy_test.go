//go:build e2e

package apiserver

import (
	"bytes"
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// proxy stands between a node's latchd and the API server, and can hold back
// what the watches of pods and namespaces deliver, or the daemon's writes.
type proxy struct {
	watches, writes sync.RWMutex
	server          *httptest.Server
	severed         atomic.Bool

	mu        sync.Mutex
	exchanges []exchange
}

type exchange struct {
	method, resource, contentType string
	query                         url.Values
	status                        int
}

func interpose(t *testing.T, node *lab.Node) *proxy {
	t.Helper()
	cfg, err := plane.Config(daemonUser)
	must.NoError(t, err)
	target, err := url.Parse(plane.URL)
	must.NoError(t, err)
	p, forward := &proxy{}, httputil.NewSingleHostReverseProxy(target)
	forward.Transport, err = rest.TransportFor(cfg)
	must.NoError(t, err)
	forward.FlushInterval, forward.ModifyResponse, forward.ErrorLog = -1, p.observe, log.New(io.Discard, "", 0)

	server := &httptest.Server{Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if p.severed.Load() {
			panic(http.ErrAbortHandler)
		}
		if r.Method != http.MethodGet {
			// A write that is under way arrives even if its sender gives up.
			body, _ := io.ReadAll(r.Body)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			r = r.WithContext(ctx)
			r.Body = io.NopCloser(bytes.NewReader(body))
			pass(&p.writes)
		}
		forward.ServeHTTP(w, r)
	})}}
	must.NoError(t, node.Do(func() (err error) {
		server.Listener, err = net.Listen("tcp", "127.0.0.1:0")
		return err
	}))
	p.server = server
	server.Start()
	t.Cleanup(func() { _ = server.Config.Close() })

	node.Kubeconfig = filepath.Join(node.Dir, "proxy.kubeconfig")
	must.NoError(t, os.WriteFile(node.Kubeconfig, []byte(`{apiVersion: v1, kind: Config, current-context: c,
  contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: "`+server.URL+`"}}]}`), 0o600))
	return p
}

// cut breaks every connection, and each new one until mend is called.
func (p *proxy) cut() (mend func()) {
	p.severed.Store(true)
	p.server.CloseClientConnections()
	return func() { p.severed.Store(false) }
}

func (p *proxy) observe(r *http.Response) error {
	e := exchange{r.Request.Method, path.Base(r.Request.URL.Path), r.Header.Get("Content-Type"), r.Request.URL.Query(), r.StatusCode}
	if e.query.Has("watch") && (e.resource == "pods" || e.resource == "namespaces") {
		r.Body = heldBody{r.Body, &p.watches}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.exchanges = append(p.exchanges, e)
	return nil
}

func (p *proxy) seen(resource string) (found []exchange) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, e := range p.exchanges {
		if e.resource == resource {
			found = append(found, e)
		}
	}
	return found
}

// hold shuts a gate until release is called or the test ends.
func hold(t *testing.T, gate *sync.RWMutex) (release func()) {
	gate.Lock()
	release = sync.OnceFunc(gate.Unlock)
	t.Cleanup(release)
	return release
}

func pass(gate *sync.RWMutex) {
	gate.RLock()
	defer gate.RUnlock()
}

type heldBody struct {
	io.ReadCloser
	gate *sync.RWMutex
}

func (b heldBody) Read(data []byte) (int, error) {
	defer pass(b.gate)
	return b.ReadCloser.Read(data)
}
