package server

import (
	"context"
	"path"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/flowlog"
	"github.com/latch-policy/latch/daemon/internal/node/podstate"
)

// mapsMaxAge spares the node: counting a map's entries reads them all.
const mapsMaxAge = 30 * time.Second

// Metrics is what Prometheus is told. No label holds a name that a tenant chooses.
type Metrics struct {
	// Shipper is the flow log's, if there is one. Set it before Serve.
	Shipper *flowlog.Shipper

	admin    Admin
	registry *prometheus.Registry
	records  *prometheus.CounterVec
	cni      *prometheus.HistogramVec

	mu       sync.Mutex // held through a scrape
	stopped  bool
	maps     []datapath.MapInfo
	mapsRead time.Time
}

// NewMetrics returns the metrics of a daemon.
func NewMetrics(a Admin) *Metrics {
	m := &Metrics{
		admin: a, registry: prometheus.NewRegistry(),
		records: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "latch_flow_records_total", Help: "Flow records made. audit_verdict is empty unless ending audit mode would change the verdict.",
		}, []string{"direction", "verdict", "audit_verdict"}),
		cni: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "latch_cni_duration_seconds", Help: "How long the plugin's calls to the daemon take.", Buckets: prometheus.ExponentialBuckets(0.001, 3, 10),
		}, []string{"method", "code"}),
	}
	// Series start at zero, so that a rate sees their first step.
	for _, direction := range []string{adminv1.DirectionIngress, adminv1.DirectionEgress} {
		for verdict, other := range map[string]string{adminv1.VerdictAllow: adminv1.VerdictDeny, adminv1.VerdictDeny: adminv1.VerdictAllow, adminv1.VerdictCut: adminv1.VerdictAllow} {
			m.records.WithLabelValues(direction, verdict, "")
			m.records.WithLabelValues(direction, verdict, other)
		}
	}
	m.registry.MustRegister(m.records, m.cni, scraped{m}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

// CountFlow counts a flow record.
func (m *Metrics) CountFlow(f *adminv1.Flow) {
	m.records.WithLabelValues(f.Direction, f.Verdict, f.Audit.GetVerdict()).Inc()
}

// timeCNI is an interceptor for the CNI service.
func (m *Metrics) timeCNI(ctx context.Context, req any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	began := time.Now()
	resp, err := handle(ctx, req)
	m.cni.WithLabelValues(path.Base(info.FullMethod), status.Code(err).String()).Observe(time.Since(began).Seconds())
	return resp, err
}

// stop waits for scrapes to leave the datapath, which is about to be closed, and keeps them out.
func (m *Metrics) stop() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stopped = true
}

// scraped collects the metrics that are read when Prometheus asks.
type scraped struct{ *Metrics }

func (scraped) Describe(chan<- *prometheus.Desc) {}

func (m scraped) Collect(out chan<- prometheus.Metric) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.stopped {
		return
	}
	for _, collect := range []func(sink) error{m.collectStatus, m.collectEndpoints, m.collectMaps} {
		if err := collect(out); err != nil {
			out <- prometheus.NewInvalidMetric(prometheus.NewInvalidDesc(err), err)
		}
	}
}

func (m scraped) collectStatus(out sink) error {
	s, err := m.admin.status(m.admin.Loop.Snapshot())
	if err != nil {
		return err
	}
	var stale time.Duration
	if s.Source.StaleSince != nil {
		stale = time.Since(s.Source.StaleSince.AsTime())
	}
	out.gauge("latch_info", "Always 1.", 1, labels{"node": s.Node, "version": s.Version, "tc_hook": s.TcHook, "verdict_hook": s.VerdictHook})
	out.gauge("latch_ready", "1 while new pods can be served.", one(s.Ready), nil)
	out.gauge("latch_disabled", "1 while enforcement is turned off.", one(s.Disabled), nil)
	out.gauge("latch_source_stale_seconds", "How long the model has not followed its source, or 0.", stale.Seconds(), nil)
	if m.admin.Survey != nil {
		out.gauge("latch_source_from_hub", "1 while the hub feeds the daemon. Absent without --hub.", one(s.Source.Hub != ""), nil)
	}
	out.gauge("latch_problems", "How many problems latchctl status lists.", float64(len(s.Problems)+len(s.Source.Problems)), nil)
	out.counter("latch_hook_repairs_total", "Lost hooks and pins that were put back.", uint64(s.Repairs), nil)
	for state, n := range s.PodStates {
		out.gauge("latch_pods", "Pods of this node in each state, less those on the host's network.", float64(n), labels{"state": state})
	}
	var outside float64
	for _, pod := range s.Pods {
		if pod.Reason == podstate.OutsidePolicy {
			outside++
		}
	}
	out.gauge("latch_pods_outside_policy", "Unenforced pods whose only way round Latch is a network in --networks-outside-policy.", outside, nil)
	for outcome, n := range s.Counters {
		out.counter("latch_outcomes_total", "The kernel's counters, which no rate limit touches.", n, labels{"outcome": outcome})
	}
	lost := map[string]uint64{"kernel": s.Counters[datapath.EventsLost.String()]}
	if m.Shipper != nil {
		lost["log"] = m.Shipper.Lost()
	}
	for stage, n := range lost {
		out.counter("latch_flow_records_lost_total", "Flow records lost in the kernel, or on the way to the log.", n, labels{"stage": stage})
	}
	return nil
}

func (m scraped) collectEndpoints(out sink) error {
	var all, adopted, ingress, egress float64
	for _, e := range m.admin.endpoints(m.admin.Loop.Snapshot()).Endpoints {
		all, adopted, ingress, egress = all+1, adopted+one(e.Adopted), ingress+one(e.IngressIsolated), egress+one(e.EgressIsolated)
	}
	out.gauge("latch_endpoints", "Sandboxes that Latch has.", all, nil)
	out.gauge("latch_endpoints_adopted", "Sandboxes that started without Latch.", adopted, nil)
	for direction, n := range map[string]float64{adminv1.DirectionIngress: ingress, adminv1.DirectionEgress: egress} {
		out.gauge("latch_endpoints_isolated", "Sandboxes that are isolated.", n, labels{"direction": direction})
	}
	return nil
}

func (m scraped) collectMaps(out sink) (err error) {
	if time.Since(m.mapsRead) > mapsMaxAge {
		m.maps, err = m.admin.Datapath.Maps()
		if err != nil {
			return err
		}
		m.mapsRead = time.Now()
	}
	for _, info := range m.maps {
		out.gauge("latch_map_entries", "Entries in a kernel map.", float64(info.Entries), labels{"map": info.Name})
		out.gauge("latch_map_capacity", "The most entries that a kernel map holds.", float64(info.Capacity), labels{"map": info.Name})
	}
	return nil
}

type (
	sink   chan<- prometheus.Metric
	labels = prometheus.Labels
)

func (s sink) gauge(name, help string, value float64, l labels) {
	s <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, l), prometheus.GaugeValue, value)
}

func (s sink) counter(name, help string, value uint64, l labels) {
	s <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, l), prometheus.CounterValue, float64(value))
}

func one(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
