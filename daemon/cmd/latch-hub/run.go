package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/hub/feed"
	"github.com/latch-policy/latch/daemon/internal/hub/fleet"
	"github.com/latch-policy/latch/daemon/internal/hub/leader"
	"github.com/latch-policy/latch/daemon/internal/hub/reports"
	"github.com/latch-policy/latch/daemon/internal/hub/status"
	"github.com/latch-policy/latch/daemon/internal/hub/taint"
	"github.com/latch-policy/latch/daemon/internal/hub/trust"
	"github.com/latch-policy/latch/daemon/internal/kube"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/probe"
)

// replica is one hub process.
type replica struct {
	*options
	config *rest.Config
	client kubernetes.Interface
	log    *slog.Logger
	// source is the replica's one set of watches.
	source    *kube.Source
	feed      *feed.Server
	status    *status.Tracker
	collector *reports.Collector
	// updates queues changes for status and collector. tracking is set once both have had the first.
	updates  *model.Mailbox
	tracking atomic.Bool
	// tainter is nil if the hub sets no taints.
	tainter *taint.Tainter
	metrics *prometheus.Registry

	certificate *trust.Certificate
	reviewer    *trust.Reviewer
	server      *trust.Server
	elector     *leader.Elector
	listening   atomic.Bool
}

// run serves until ctx ends or a part fails.
func run(ctx context.Context, o *options) error {
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: o.logLevel}))
	klog.SetSlogLogger(log)
	r, err := newReplica(o, log)
	if err != nil {
		return err
	}
	log.Info("starting", "version", version, "source", r.config.Host)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return r.source.Run(ctx, r.apply) })
	group.Go(func() error { return r.feed.Run(ctx) })
	group.Go(func() error { r.track(ctx); return nil })
	if o.metricsAddress != "" {
		mux := probe.NewMux(r.metrics, map[string]func() error{"/healthz": r.live, "/readyz": r.ready})
		group.Go(func() error { return probe.Serve(ctx, o.metricsAddress, mux) })
	}
	group.Go(func() error { return r.serve(ctx, group) })
	err = group.Wait()
	if r.tainter != nil && err == nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), exitTimeout)
		defer cancel()
		err = r.tainter.Exit(ctx)
	}
	return err
}

// exitTimeout is within the pod's grace period.
const exitTimeout = 20 * time.Second

func newReplica(o *options, log *slog.Logger) (*replica, error) {
	config, err := kube.Config(o.kubeconfig, "--kubeconfig")
	if err != nil {
		return nil, err
	}
	// Each part limits its own requests, and none may delay a review or the Lease.
	config.QPS = -1
	protobuf := rest.CopyConfig(config)
	protobuf.ContentType = runtime.ContentTypeProtobuf
	client, err := kubernetes.NewForConfig(protobuf)
	if err != nil {
		return nil, err
	}
	r := &replica{
		options: o, config: config, client: client, log: log, metrics: prometheus.NewRegistry(), updates: model.NewMailbox(),
		certificate: &trust.Certificate{ConfigMaps: client.CoreV1().ConfigMaps(o.namespace), Lifetime: o.certificateLifetime, Log: log},
		reviewer:    trust.NewReviewer(client, o.namespace, o.tokenRecheck, log),
		elector:     &leader.Elector{Leases: client.CoordinationV1(), Namespace: o.namespace, Log: log},
	}
	r.source, err = kube.New(config, "", nil, log)
	if err != nil {
		return nil, err
	}
	r.feed = feed.New(feed.Config{Stale: r.stale, Rebalance: o.rebalance}, r.metrics)
	r.status, err = status.New(config, o.namespace, r.metrics, log)
	if err != nil {
		return nil, err
	}
	o.reports.ServiceAt = r.source.ServiceAt
	r.collector, err = reports.New(o.reports, config, r.metrics, log)
	if err != nil {
		return nil, err
	}
	if o.taint.After > 0 {
		o.taint.Namespace = o.namespace
		r.tainter, err = taint.New(o.taint, config, r.metrics, log)
		if err != nil {
			return nil, err
		}
	}
	r.server = trust.NewServer(r.certificate, r.reviewer, r.metrics)
	hubv1.RegisterHubServiceServer(r.server, r.elector)
	hubv1.RegisterFeedServiceServer(r.server, r.feed)
	hubv1.RegisterStatusServiceServer(r.elector.Only(r.server), r.status)
	hubv1.RegisterReportServiceServer(r.elector.Only(r.server), r.collector)
	r.registerMetrics()
	return r, nil
}

func (r *replica) apply(u model.Update) {
	r.feed.Apply(u)
	r.updates.Put(u)
}

// track keeps the leader's parts up to date. They can be busy for a while, which must not delay the feed.
func (r *replica) track(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.updates.Filled:
			if u := r.updates.Take(); u != nil {
				r.status.Apply(*u)
				r.collector.Apply(*u)
				r.tracking.Store(true)
			}
		}
	}
}

// lead lasts for one term.
func (r *replica) lead(term context.Context) {
	nodes := fleet.Watch(term, r.client, r.namespace)
	if nodes == nil {
		return
	}
	var parts sync.WaitGroup
	parts.Go(func() { r.status.Lead(term, nodes.Members) })
	parts.Go(func() { r.collector.Lead(term) })
	if r.tainter != nil {
		parts.Go(func() { r.tainter.Lead(term, nodes) })
	}
	parts.Wait()
}

// serve takes daemons and stands for election, once the parts have the whole cluster and the certificate is published.
func (r *replica) serve(ctx context.Context, group *errgroup.Group) error {
	if !await(ctx, r.tracking.Load) {
		return nil
	}
	var owners []metav1.OwnerReference
	if !await(ctx, func() (known bool) { owners, known = r.findOwners(ctx); return known }) {
		return nil
	}
	r.reviewer.ReadKeys(ctx)
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", r.listen)
	if err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	defer listener.Close()
	address, err := r.advertisedAddress(listener.Addr().(*net.TCPAddr))
	if err != nil {
		return err
	}
	r.certificate.Address, r.certificate.Owners = address, owners
	r.elector.Address, r.elector.Owners = address, owners
	group.Go(func() error { r.certificate.Run(ctx); return nil })
	if !await(ctx, func() bool { return !r.certificate.Expiry().IsZero() }) {
		return nil
	}
	group.Go(func() error { return r.elector.Run(ctx, r.lead) })
	r.log.Info("serving daemons", "address", address)
	r.listening.Store(true)
	return r.server.Serve(ctx, listener)
}

// await returns false if ctx ends first.
func await(ctx context.Context, holds func() bool) bool {
	return wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(context.Context) (bool, error) { return holds(), nil }) == nil
}

// findOwners returns the hub's service account, with which an uninstall deletes the Lease
// and the ConfigMap. A hub that is run by hand may have none.
func (r *replica) findOwners(ctx context.Context) (_ []metav1.OwnerReference, known bool) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	account, err := r.client.CoreV1().ServiceAccounts(r.namespace).Get(ctx, hubv1.Name, metav1.GetOptions{})
	if err != nil {
		return nil, apierrors.IsNotFound(err) || apierrors.IsForbidden(err)
	}
	return []metav1.OwnerReference{{APIVersion: "v1", Kind: "ServiceAccount", Name: account.Name, UID: account.UID}}, true
}

func (r *replica) advertisedAddress(bound *net.TCPAddr) (string, error) {
	host := cmp.Or(r.advertise, bound.IP.String())
	if r.advertise == "" && bound.IP.IsUnspecified() {
		server, _, err := rest.DefaultServerUrlFor(r.config)
		if err == nil {
			host, err = sourceAddress(server)
		}
		if err != nil {
			return "", fmt.Errorf("cannot tell this replica's address, so give --advertise-host: %w", err)
		}
	}
	return net.JoinHostPort(host, fmt.Sprint(bound.Port)), nil
}

// sourceAddress returns the address from which this host reaches a server. It sends nothing to it.
func sourceAddress(server *url.URL) (string, error) {
	conn, err := net.Dial("udp", net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), "443")))
	if err != nil {
		return "", err
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).IP.String(), nil
}

// live hangs, and so fails, if the source has deadlocked. A restart would not bring the API server back.
func (r *replica) live() error {
	r.source.Status()
	return nil
}

// stale returns for how long the source has not followed the API server, or zero.
func (r *replica) stale() time.Duration {
	if since := r.source.Status().StaleSince; !since.IsZero() {
		return time.Since(since)
	}
	return 0
}

func (r *replica) ready() error {
	if !r.listening.Load() {
		return errors.New("starting")
	}
	if r.stale() > hubv1.MaxLag {
		return errors.New("stale")
	}
	return nil
}

func (r *replica) registerMetrics() {
	r.metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	gauge := func(name, help string, value func() float64) {
		promauto.With(r.metrics).NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, value)
	}
	number := map[bool]float64{true: 1}
	gauge("latch_hub_ready", "1 if this replica takes daemons.", func() float64 { return number[r.ready() == nil] })
	gauge("latch_hub_leader", "1 if this replica is the leader.", func() float64 { return number[r.elector.Elected()] })
	gauge("latch_hub_source_stale_seconds", "How long this replica has not followed the API server.", func() float64 { return r.stale().Seconds() })
}
