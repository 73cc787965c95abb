package reports

import (
	"context"
	"maps"
	"sync"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/crd"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

// docs/traffic.md states the rates.
const (
	// gatherTime lets the node at a connection's other end report too.
	gatherTime = 2 * time.Second
	// A namespace gets a burst of writes for new entries, and then one in each interval.
	writeBurst                        = 10
	denialInterval, allowanceInterval = 6 * time.Second, time.Minute
	// So many writes a second are made in all: for new denials, and for everything else.
	denialRate, otherRate = 50, 8

	lookInterval, sweepInterval = 250 * time.Millisecond, 5 * time.Second
	retryAfter                  = 5 * time.Second
	writeTimeout                = 10 * time.Second
	// flushTime is how long a replica that stops spends on the counts that it holds.
	flushTime = 3 * time.Second
	maxWrites = 16 // at once
)

var logFailure = rate.Sometimes{Interval: time.Minute}

// Lead writes the reports until ctx ends.
func (c *Collector) Lead(ctx context.Context) {
	c.mu.Lock()
	c.heard = map[string]time.Time{}
	c.mu.Unlock()
	w := &writer{
		Collector: c, elected: time.Now(), turns: make(chan struct{}, maxWrites),
		denials: rate.NewLimiter(denialRate, denialRate), others: rate.NewLimiter(otherRate, 25*otherRate),
	}
	look := time.NewTicker(lookInterval)
	defer look.Stop()
	for swept := time.Now(); ctx.Err() == nil; <-look.C {
		all := time.Since(swept) > min(sweepInterval, c.Interval)
		if all {
			swept = time.Now()
		}
		w.look(context.WithoutCancel(ctx), all)
	}
	w.tasks.Wait()
	flush, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTime)
	defer cancel()
	w.stepDown(flush)
}

// writer lasts for one term.
type writer struct {
	*Collector
	elected         time.Time
	denials, others *rate.Limiter
	turns           chan struct{}
	tasks           sync.WaitGroup
}

func (w *writer) look(ctx context.Context, all bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	allow := func(own, shared *rate.Limiter) bool {
		return own.TokensAt(now) >= 1 && shared.AllowN(now, 1) && own.AllowN(now, 1)
	}
	for _, n := range w.eager {
		ready := !n.writing && now.Sub(n.newSince) >= gatherTime && len(w.turns) < maxWrites
		if ready && (n.denial && allow(n.denials, w.denials) || !n.denial && allow(n.others, w.others)) {
			w.start(ctx, n, false)
		}
	}
	if !all {
		return
	}
	for _, n := range w.namespaces {
		if !n.writing && now.After(n.nextWrite) && len(w.turns) < maxWrites && w.others.AllowN(now, 1) {
			w.start(ctx, n, true)
		}
	}
}

// stepDown writes what it can. Resource versions keep that safe beside a new leader.
func (w *writer) stepDown(ctx context.Context) {
	w.mu.Lock()
	w.heard = nil
	var held []*namespace
	for _, n := range w.namespaces {
		if n.sides != [2]*traffic.Set{} {
			held = append(held, n)
		}
	}
	w.mu.Unlock()
	for _, n := range held {
		for len(w.turns) == maxWrites {
			time.Sleep(time.Millisecond)
		}
		if w.denials.Wait(ctx) != nil {
			break
		}
		w.mu.Lock()
		w.start(ctx, n, true)
		w.mu.Unlock()
	}
	w.tasks.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	clear(w.eager)
	for _, n := range w.namespaces {
		n.unwritten, n.known, n.newSince, n.denial = unwritten{}, nil, time.Time{}, false
	}
}

// start begins a write. Unless it is periodic, it is left out if the stored report turns out to have every entry. The caller holds w.mu.
func (w *writer) start(ctx context.Context, n *namespace, periodic bool) {
	taken, denial, silent := n.unwritten, n.denial, w.silentNodes(n)
	n.unwritten, n.newSince, n.denial, n.writing = unwritten{}, time.Time{}, false, true
	delete(w.eager, n.name)
	w.turns <- struct{}{}
	w.tasks.Go(func() {
		defer func() { <-w.turns }()
		ctx, cancel := context.WithTimeout(ctx, writeTimeout)
		defer cancel()
		known, written, err := w.write(ctx, n.name, taken, silent, periodic)

		w.mu.Lock()
		defer w.mu.Unlock()
		n.writing = false
		if !written {
			n.putBack(n.name, taken)
		}
		if err != nil {
			w.writes.WithLabelValues("failed").Inc()
			logFailure.Do(func() { w.log.Warn("cannot write a TrafficReport", "namespace", n.name, "error", err) })
			n.newSince, n.denial, n.nextWrite = time.Now().Add(retryAfter), n.denial || denial, time.Now().Add(w.Interval)
			if w.namespaces[n.name] == n {
				w.eager[n.name] = n
			}
			return
		}
		if written {
			w.writes.WithLabelValues("stored").Inc()
		}
		// A namespace that needs no report must not be read at every sweep.
		if written || periodic {
			n.nextWrite = time.Now().Add(w.Interval)
		}
		if n.known == nil || periodic && len(n.known) > 2*len(known) || len(n.known) > 4*maxUnwritten {
			n.known = map[uint64]bool{}
		}
		maps.Copy(n.known, known)
		maps.Copy(n.known, taken.fresh)
		// A daemon may have repeated an entry during the write.
		maps.DeleteFunc(n.fresh, func(hash uint64, _ bool) bool { return n.known[hash] })
		if len(n.fresh) == 0 {
			n.newSince, n.denial = time.Time{}, false
			delete(w.eager, n.name)
		}
	})
}

// silentNodes is called with w.mu held.
func (w *writer) silentNodes(n *namespace) (silent int32) {
	n.forgetNodes()
	for node, p := range n.nodes {
		if p.pods > 0 && w.heard != nil && time.Since(w.heard[node]) > 2*hubv1.ReportInterval && time.Since(w.elected) > time.Minute {
			silent++
		}
	}
	return silent
}

// write returns the hashes of the report's entries.
func (w *writer) write(ctx context.Context, namespace string, u unwritten, silent int32, periodic bool) (known map[uint64]bool, written bool, _ error) {
	now := metav1.Now()
	report, err := w.client.Get(ctx, namespace, v1alpha1.TrafficReportName)
	if apierrors.IsNotFound(err) {
		report, err = &v1alpha1.TrafficReport{
			TypeMeta:   metav1.TypeMeta{APIVersion: v1alpha1.APIVersion, Kind: v1alpha1.TrafficReportKind},
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: v1alpha1.TrafficReportName},
			Coverage:   v1alpha1.Coverage{Since: now},
		}, nil
	}
	if err != nil {
		return nil, false, err
	}
	entries, err := traffic.Connections(report)
	if err != nil {
		entries, report.Coverage.Since = nil, now
	}
	set := traffic.NewSet(namespace)
	for _, c := range entries {
		set.Add(w.Peers.For(namespace, c)) // the level may have changed
	}
	known = hashesOf(set)
	isNew := false
	for hash := range u.fresh {
		isNew = isNew || !known[hash]
	}
	if !periodic && !isNew || report.ResourceVersion == "" && u.sides == [2]*traffic.Set{} && silent == 0 {
		return known, false, nil
	}
	u.mergeInto(set)
	w.date(&report.Coverage, set, now)
	report.Coverage.SilentNodes, report.ManagedFields, u.loss.Last = silent, nil, now
	traffic.AddLoss(&report.Coverage, u.loss)
	set.Store(report, w.MaxBytes)
	if _, err := w.client.Write(ctx, report); err != nil && !crd.NamespaceIsGoing(err) {
		return nil, false, err
	}
	return hashesOf(set), true, nil
}

// date makes a report cover the time up to now, and no more than is kept.
func (w *writer) date(c *v1alpha1.Coverage, set *traffic.Set, now metav1.Time) {
	oldest := metav1.NewTime(now.Add(-w.Retention))
	set.Expire(oldest.Time)
	for _, entry := range set.List() {
		if entry.LastSeen.Before(&c.Since) {
			c.Since = entry.LastSeen
		}
	}
	if c.Since.Before(&oldest) {
		c.Since = oldest
	}
	if c.Loss != nil && c.Loss.Last.Before(&oldest) {
		c.Loss = nil
	}
	c.Until = now
}

func hashesOf(set *traffic.Set) map[uint64]bool {
	hashes := map[uint64]bool{}
	for _, c := range set.List() {
		for side, d := range [...]*v1alpha1.Decision{model.Ingress: c.Ingress, model.Egress: c.Egress} {
			if d != nil {
				hashes[hashOf(c, model.Direction(side))] = true
			}
		}
	}
	return hashes
}
