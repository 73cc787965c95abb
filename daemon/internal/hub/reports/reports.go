// Package reports gathers the daemons' summaries of connections, and writes each namespace's TrafficReport.
package reports

import (
	"cmp"
	"context"
	"encoding/json"
	"hash/maphash"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/crd"
	"github.com/latch-policy/latch/daemon/internal/hub/trust"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

// Config is what an administrator can choose.
type Config struct {
	Retention time.Duration
	// Interval is how often a report is written if it has no new entry.
	Interval time.Duration
	MaxBytes int
	Peers    traffic.Disclosure
	// ServiceAt returns the Service that has an address.
	ServiceAt func(netip.Addr) (model.Key, bool)
}

// Collector follows where pods run on every replica, and takes summaries on the elected one.
type Collector struct {
	hubv1.UnimplementedReportServiceServer
	Config
	client  crd.Client[v1alpha1.TrafficReport]
	log     *slog.Logger
	writes  *prometheus.CounterVec
	refused prometheus.Counter

	mu         sync.Mutex
	started    time.Time            // when the first update came
	nodeOf     map[model.Key]string // of each pod
	namespaces map[string]*namespace
	// heard has when each node last reported. It is nil unless this replica leads.
	heard map[string]time.Time
	// eager has the namespaces that have a new entry.
	eager map[string]*namespace
}

type namespace struct {
	name  string
	nodes map[string]presence
	// unwritten is what has come since the last write.
	unwritten
	// known has the hashes of what has been through a write. It is nil until the stored report has been read.
	known map[uint64]bool
	// newSince is when the first new entry came, and denial whether any is one.
	newSince        time.Time
	denial          bool
	denials, others *rate.Limiter
	nextWrite       time.Time
	writing         bool
}

// presence counts a namespace's pods on a node.
type presence struct {
	pods int
	left time.Time
}

const (
	// departedFor is how long a node may still report on a namespace whose last pod has left it.
	departedFor = time.Hour
	// lateFor is how long after a replica's start a node may report what it saw before.
	lateFor = 5 * time.Minute
)

// New returns a Collector. It makes no request.
func New(config Config, api *rest.Config, registry prometheus.Registerer, log *slog.Logger) (*Collector, error) {
	with := promauto.With(registry)
	client, err := crd.New[v1alpha1.TrafficReport](api, v1alpha1.TrafficReports)
	c := &Collector{
		Config: config, client: client, log: log, nodeOf: map[model.Key]string{}, namespaces: map[string]*namespace{}, eager: map[string]*namespace{},
		writes: with.NewCounterVec(prometheus.CounterOpts{Name: "latch_hub_report_writes_total", Help: "Writes of a TrafficReport."}, []string{"result"}),
		refused: with.NewCounter(prometheus.CounterOpts{
			Name: "latch_hub_report_refused_total", Help: "Summaries about a namespace that has no pod on the reporting node.",
		}),
	}
	c.writes.WithLabelValues("stored")
	c.writes.WithLabelValues("failed")
	return c, err
}

// Apply takes a change to the cluster.
func (c *Collector) Apply(u model.Update) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.started = cmp.Or(c.started, time.Now())
	for key, pod := range u.Pods {
		c.count(key, -1)
		delete(c.nodeOf, key)
		if pod != nil && pod.Node != "" && !pod.HostNetwork {
			c.nodeOf[key] = pod.Node
			c.count(key, 1)
		}
	}
	for name, ns := range u.Namespaces {
		if ns == nil {
			delete(c.namespaces, name)
			delete(c.eager, name)
		} else {
			c.namespace(name) // its report must expire even if it has no pod
		}
	}
}

func (c *Collector) namespace(name string) *namespace {
	if c.namespaces[name] == nil {
		c.namespaces[name] = &namespace{
			name: name, nodes: map[string]presence{}, nextWrite: time.Now().Add(rand.N(c.Interval)),
			denials: rate.NewLimiter(rate.Every(denialInterval), writeBurst), others: rate.NewLimiter(rate.Every(allowanceInterval), writeBurst),
		}
	}
	return c.namespaces[name]
}

func (c *Collector) count(pod model.Key, change int) {
	node := c.nodeOf[pod]
	if node == "" || c.namespaces[pod.Namespace] == nil && change < 0 {
		return
	}
	n := c.namespace(pod.Namespace)
	n.nodes[node] = presence{n.nodes[node].pods + change, time.Now()}
	if change < 0 && len(n.nodes) > 64 && rand.N(len(n.nodes)) == 0 {
		n.forgetNodes()
	}
}

func (n *namespace) forgetNodes() {
	maps.DeleteFunc(n.nodes, func(_ string, p presence) bool { return p.pods <= 0 && time.Since(p.left) > departedFor })
}

// Report implements hubv1.ReportServiceServer.
func (c *Collector) Report(ctx context.Context, request *hubv1.ReportRequest) (*hubv1.ReportResponse, error) {
	var connections []v1alpha1.Connection
	if err := json.Unmarshal(request.Connections, &connections); err != nil || len(connections) > hubv1.MaxConnections {
		return nil, status.Errorf(codes.InvalidArgument, "want at most %d connections, as JSON", hubv1.MaxConnections)
	}
	for i := range connections {
		c.complete(&connections[i])
	}
	node, response := trust.Node(ctx), &hubv1.ReportResponse{}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.heard == nil {
		return nil, status.Error(codes.Unavailable, "this replica does not lead yet")
	}
	c.heard[node] = time.Now()
	// Of the time before its start, this replica does not know where pods ran.
	runsThere := func(name string, beforeStart bool) *namespace {
		if n := c.namespaces[name]; n != nil && (!n.nodes[node].left.IsZero() || beforeStart) {
			return n
		}
		return nil
	}
	for name, records := range request.Lost {
		if n := runsThere(name, false); n != nil {
			n.loss.Records += int64(records)
		}
	}
	for i, connection := range connections {
		if !valid(connection) {
			continue // a newer daemon may send verdicts that this release does not know
		}
		own, stored := runsThere(traffic.Subject(connection).Namespace, time.Since(c.started) < lateFor && connection.LastSeen.Time.Before(c.started)), false
		if own == nil {
			c.refused.Inc() // or its pod has yet to come by the watch
		} else {
			stored = c.take(own, connection)
			// Only the receiver's node knows whether the connection got in.
			if source := c.namespaces[connection.From.Namespace]; source != nil && source != own {
				stored = c.take(source, connection) && stored
			}
		}
		if !stored {
			response.Waiting = append(response.Waiting, uint32(i))
		}
	}
	return response, nil
}

var verdicts = []v1alpha1.Verdict{v1alpha1.VerdictAllow, v1alpha1.VerdictAudit, v1alpha1.VerdictDeny, v1alpha1.VerdictCut}

func valid(c v1alpha1.Connection) bool {
	d := cmp.Or(c.Egress, c.Ingress)
	return (c.Egress == nil) != (c.Ingress == nil) && slices.Contains(verdicts, c.Verdict) && d.Verdict == c.Verdict && c.Count >= 0
}

// complete names the Service, and bounds what the node has written.
func (c *Collector) complete(in *v1alpha1.Connection) {
	if dialled, err := netip.ParseAddrPort(in.Service); err == nil {
		if key, found := c.ServiceAt(dialled.Addr()); found {
			in.Service = key.String()
		}
	}
	texts := []*string{&in.Service, &in.Domain, &in.Protocol}
	for _, end := range []*v1alpha1.End{&in.From, &in.To} {
		texts = append(texts, &end.Namespace, &end.Workload, &end.Node, &end.Address)
	}
	for _, d := range []*v1alpha1.Decision{in.Egress, in.Ingress} {
		if d != nil {
			d.IsolatedBy, texts = d.IsolatedBy[:min(len(d.IsolatedBy), traffic.MaxIsolating)], append(texts, &d.Policy)
			for i := range d.IsolatedBy {
				texts = append(texts, &d.IsolatedBy[i])
			}
		}
	}
	for _, text := range texts {
		*text = traffic.Name(*text)
	}
	// A node's clock may be ahead, and an entry from the future would never expire.
	now := metav1.Now()
	for _, seen := range []*metav1.Time{&in.FirstSeen, &in.LastSeen} {
		if seen.IsZero() || seen.After(now.Time) {
			*seen = now
		}
	}
	in.Count = min(in.Count, 1<<40)
}

var seed = maphash.MakeSeed()

// hashOf tells the sides apart, since a sender's summary may have gone into the entry of its receiver's denial.
func hashOf(c v1alpha1.Connection, side model.Direction) uint64 {
	return maphash.Comparable(seed, traffic.KeyOf(c)) + uint64(side)
}

// take reports whether the namespace's stored report has had the connection. The caller holds c.mu.
func (c *Collector) take(n *namespace, in v1alpha1.Connection) (stored bool) {
	side := model.Ingress
	if in.Egress != nil {
		side = model.Egress
	}
	in = c.Peers.For(n.name, in)
	n.add(n.name, side, in)
	if n.known[hashOf(in, side)] {
		return true
	}
	if n.newSince.IsZero() {
		n.newSince = time.Now()
	}
	n.denial, c.eager[n.name] = n.denial || in.Verdict != v1alpha1.VerdictAllow, n
	n.noteNew(hashOf(in, side))
	return false
}
