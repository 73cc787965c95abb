// Package summary turns flow records into distinct connections between workloads:
// for Events on the pods, and for the hub's TrafficReports.
package summary

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/lru"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/flowlog"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

const (
	// A denied attempt counts again once it has been quiet for retrySpan. TCP's last SYNs are a minute apart.
	retrySpan, maxRetried = 70 * time.Second, 4096
	// The flow table is read for open connections soon after the start, and then now and then.
	firstWalk, walkInterval = 5 * time.Second, 15 * time.Minute
)

// Config is what a Summarizer needs of the daemon.
type Config struct {
	Node     string
	Loop     *reconcile.Loop
	Datapath *datapath.Datapath
	// Record puts an Event on a pod, and Peers says how much that may tell of another namespace.
	Record func(model.Event)
	Peers  traffic.Disclosure
	// Outbox is nil without a hub.
	Outbox *Outbox
}

// Summarizer is safe for concurrent use.
type Summarizer struct {
	Config
	retried *lru.Cache // of attempt to time.Time

	mu     sync.Mutex
	events events
	// records counts by namespace since the last tick.
	records map[string]int
}

type attempt struct {
	tuple   datapath.Tuple
	outcome datapath.Outcome
}

// New returns a Summarizer that has seen nothing.
func New(config Config) *Summarizer {
	return &Summarizer{Config: config, retried: lru.New(maxRetried), events: newEvents(config), records: map[string]int{}}
}

// Observe takes a record, and the event that it was made of.
func (s *Summarizer) Observe(f *adminv1.Flow, e datapath.Event) {
	own := ownEnd(f.Direction, f.Source, f.Destination)
	// A denial on behalf of another node's hostPort is about a pod that is not here.
	elsewhere := own.Namespace != "" && own.Node != s.Node
	if elsewhere {
		own = f.Source
	}
	// Every record uses up its pod's rate limit, even one that makes no entry.
	s.mu.Lock()
	s.records[own.Namespace]++
	s.mu.Unlock()
	byPolicy := slices.Contains([]string{adminv1.ReasonRule, adminv1.ReasonIsolated, adminv1.ReasonNotIsolated, adminv1.ReasonSelf, adminv1.ReasonUnknown}, f.Reason)
	// The late packet of a connection that has ended is no attempt at one.
	late := e.Outcome == datapath.Denied && e.Tuple.Protocol == uint8(model.TCP) && !e.Packet.IsSYN()
	if !byPolicy || late || own.Namespace == "" {
		return
	}
	c := connectionOf(f)
	if e.Outcome != datapath.Allowed {
		if last, known := s.retried.Get(attempt{e.Tuple, e.Outcome}); known && e.Time.Sub(last.(time.Time)) < retrySpan {
			c.Count = 0
		}
		s.retried.Add(attempt{e.Tuple, e.Outcome}, e.Time)
	}
	if elsewhere {
		c.Egress, c.Ingress = &v1alpha1.Decision{Verdict: c.Verdict}, nil
	}
	s.Outbox.add(c)
	if c.Verdict != v1alpha1.VerdictAllow {
		key := model.Key{Namespace: own.Namespace, Name: own.Pod}
		pod := cmp.Or(s.Loop.Snapshot().Model.Pod(key), &model.Pod{Key: key})
		s.mu.Lock()
		defer s.mu.Unlock()
		s.events.add(pod, c)
	}
}

func ownEnd(direction string, source, destination *adminv1.Party) *adminv1.Party {
	if direction == adminv1.DirectionEgress {
		return source
	}
	return destination
}

func endOf(p *adminv1.Party) v1alpha1.End {
	if p.Kind == adminv1.KindPod {
		return v1alpha1.End{Namespace: p.Namespace, Workload: traffic.Workload(p.Workload, p.Pod)}
	}
	return v1alpha1.End{Node: p.Node, Address: p.Address}
}

func connectionOf(f *adminv1.Flow) v1alpha1.Connection {
	d, rule, isolating := &v1alpha1.Decision{Verdict: v1alpha1.Verdict(f.Verdict)}, f.Rule, f.Isolating
	if f.Verdict == adminv1.VerdictAllow && f.Audit != nil {
		d.Verdict, rule, isolating = v1alpha1.VerdictAudit, f.Audit.Rule, f.Audit.Isolating
	}
	if rule != nil {
		d.Policy, d.Rule = rule.Policy.Kind+"/"+rule.Policy.Name, new(int32(rule.GetIndex()))
	} else if d.Verdict != v1alpha1.VerdictAllow {
		for _, p := range isolating[:min(len(isolating), traffic.MaxIsolating)] {
			d.IsolatedBy = append(d.IsolatedBy, p.Kind+"/"+p.Name)
		}
	}
	seen := metav1.NewTime(f.Time.AsTime())
	c := v1alpha1.Connection{
		From: endOf(f.Source), To: endOf(f.Destination), Service: f.Service, Domain: f.Domain, Protocol: f.Protocol, Port: int32(f.Destination.Port),
		Verdict: d.Verdict, FirstSeen: seen, LastSeen: seen, Count: 1,
	}
	if f.Direction == adminv1.DirectionEgress {
		c.Egress = d
	} else {
		c.Ingress = d
	}
	return c
}

// Run records Events, and notes losses and open connections, until ctx ends.
func (s *Summarizer) Run(ctx context.Context, nameOf flowlog.NameOf) {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	walk, lost := time.After(firstWalk), s.lostRecords()
	for {
		select {
		case <-ctx.Done():
			return
		case <-walk:
			walk = time.After(walkInterval)
			s.noteOpenConnections(nameOf)
		case now := <-tick.C:
			total := max(s.lostRecords(), lost)
			s.mu.Lock()
			s.events.record(now, s.Loop.Snapshot().Model)
			s.shareOut(total - lost)
			s.mu.Unlock()
			lost = total
		}
	}
}

func (s *Summarizer) lostRecords() uint64 {
	counts, _ := s.Datapath.Counters() // the count only grows, so the next read makes up for one that fails
	return counts[datapath.EventsLost]
}

// shareOut puts a loss down to the busiest namespaces, since the kernel limits each pod's records. The caller holds s.mu.
func (s *Summarizer) shareOut(lost uint64) {
	most := 0
	for _, n := range s.records {
		most = max(most, n)
	}
	for namespace, n := range s.records {
		if lost > 0 && 2*n >= most {
			s.Outbox.addLoss(namespace, uint32(min(lost, 1<<30)))
		}
	}
	clear(s.records)
}

func (s *Summarizer) noteOpenConnections(nameOf flowlog.NameOf) {
	if s.Outbox == nil {
		return
	}
	namer, now := flowlog.Namer{Node: s.Node, Loop: s.Loop, NameOf: nameOf}, metav1.Now()
	var open []datapath.Flow
	flush := func() {
		for _, c := range namer.Connections(open) {
			if ownEnd(c.Direction, c.Source, c.Destination).Namespace == "" {
				continue
			}
			seen := connectionOf(&adminv1.Flow{
				Verdict: adminv1.VerdictAllow, Direction: c.Direction, Protocol: c.Protocol, Source: c.Source, Destination: c.Destination, Service: c.Service, Domain: c.Domain,
			})
			seen.FirstSeen, seen.LastSeen, seen.Count = metav1.NewTime(now.Add(-c.Age.AsDuration())), now, 0
			s.Outbox.add(seen)
		}
		open = open[:0]
	}
	// What a failed read leaves out, the next one has.
	_ = s.Datapath.Flows(func(f datapath.Flow) {
		if f.Answered && !f.Cut && f.Query.Relation != datapath.FromNode && (f.Stage == datapath.Established || f.Stage == datapath.Stream) {
			open = append(open, f)
		}
		if len(open) == 1024 {
			flush()
		}
	})
	flush()
}

// decisionOf returns the one decision that a daemon's summary has.
func decisionOf(c v1alpha1.Connection) *v1alpha1.Decision { return cmp.Or(c.Egress, c.Ingress) }
