//go:build e2e

package apiserver

import (
	"bytes"
	"cmp"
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
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const (
	pods            = "pods"
	namespaces      = "namespaces"
	networkPolicies = "networkpolicies"
	clusterPolicies = "clusternetworkpolicies"
)

// proxy stands between a node's latchd and the API server, and can hold back
// what each resource's watch delivers, or the daemon's lists and writes.
type proxy struct {
	watches       map[string]*sync.RWMutex
	reads, writes sync.RWMutex
	// heldReads counts the lists that wait for the gate.
	heldReads atomic.Int32
	server    *httptest.Server
	severed   atomic.Bool

	mu        sync.Mutex
	exchanges []exchange
}

type exchange struct {
	method, resource, accept, contentType string
	query                                 url.Values
	status                                int
}

func interpose(t *testing.T, node *lab.Node) (p *proxy) {
	t.Helper()
	p, node.Kubeconfig = newProxy(t, node.Host, daemonUser)
	return p
}

func newProxy(t *testing.T, on *lab.Host, user string) (_ *proxy, kubeconfig string) {
	t.Helper()
	cfg, err := plane.Config(user)
	must.NoError(t, err)
	target, err := url.Parse(plane.URL)
	must.NoError(t, err)
	p := &proxy{watches: map[string]*sync.RWMutex{pods: {}, namespaces: {}, networkPolicies: {}, clusterPolicies: {}, "latchnetworkpolicies": {}, "services": {}}}
	forward := httputil.NewSingleHostReverseProxy(target)
	forward.Transport, err = rest.TransportFor(cfg)
	must.NoError(t, err)
	forward.FlushInterval, forward.ModifyResponse, forward.ErrorLog = -1, p.observe, log.New(io.Discard, "", 0)

	server := &httptest.Server{Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("limit") {
			p.heldReads.Add(1)
			pass(&p.reads)
			p.heldReads.Add(-1)
		}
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
	must.NoError(t, on.Do(func() (err error) {
		server.Listener, err = net.Listen("tcp", "127.0.0.1:0")
		return err
	}))
	p.server = server
	server.Start()
	t.Cleanup(func() { _ = server.Config.Close() })

	kubeconfig = filepath.Join(t.TempDir(), "proxy.kubeconfig")
	must.NoError(t, os.WriteFile(kubeconfig, []byte(`{apiVersion: v1, kind: Config, current-context: c,
  contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: "`+server.URL+`"}}]}`), 0o600))
	return p, kubeconfig
}

// cut breaks every connection, and each new one until restore is called.
func (p *proxy) cut() (restore func()) {
	p.severed.Store(true)
	p.server.CloseClientConnections()
	return func() { p.severed.Store(false) }
}

func (p *proxy) observe(r *http.Response) error {
	e := exchange{r.Request.Method, path.Base(r.Request.URL.Path), r.Request.Header.Get("Accept"), r.Header.Get("Content-Type"), r.Request.URL.Query(), r.StatusCode}
	if gate, ok := p.watches[e.resource]; ok && e.query.Has("watch") {
		r.Body = &heldBody{ReadCloser: r.Body, gate: gate}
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

// holdWatches holds back the events of these resources, or else of all that it can.
func (p *proxy) holdWatches(t *testing.T, resources ...string) (release func()) {
	var releases []func()
	for resource, gate := range p.watches {
		if len(resources) == 0 || slices.Contains(resources, resource) {
			releases = append(releases, hold(t, gate))
		}
	}
	return func() {
		for _, release := range releases {
			release()
		}
	}
}

// lists returns the requests for Namespaces and policies that are not watches.
func (p *proxy) lists() []exchange {
	all := slices.Concat(p.seen(namespaces), p.seen(networkPolicies), p.seen(clusterPolicies))
	return slices.DeleteFunc(all, func(e exchange) bool { return e.query.Has("watch") })
}

func pass(gate *sync.RWMutex) {
	gate.RLock()
	defer gate.RUnlock()
}

// stallMark stalls a watch for good, at the first event that contains it.
const stallMark = "stall-the-watch-here"

type heldBody struct {
	io.ReadCloser
	gate    *sync.RWMutex
	stalled bool
}

func (b *heldBody) Read(data []byte) (int, error) {
	if b.stalled {
		_, err := io.Copy(io.Discard, b.ReadCloser)
		return 0, cmp.Or(err, io.EOF)
	}
	n, err := b.ReadCloser.Read(data)
	pass(b.gate)
	before, _, found := bytes.Cut(data[:n], []byte(stallMark))
	b.stalled = found
	return len(before), err
}
