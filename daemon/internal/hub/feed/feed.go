// Package feed sends the cluster's objects to daemons. Each change is encoded once, into a
// log that all streams share. A stream is only a position in the log, so a slow one costs nothing.
package feed

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/cow"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

const (
	// batchInterval spaces the messages to a daemon. Their number, not their size, is what costs a replica CPU.
	batchInterval = 40 * time.Millisecond
	// The log holds this much. A daemon that is further behind gets kinds whole.
	maxLogBytes, maxLogRecords = 16 << 20, 1 << 14
	// objectsPerMessage keeps a message of a whole kind near gRPC's own buffer in size.
	objectsPerMessage = 1000
)

// Config is what a Server needs of its replica.
type Config struct {
	// Stale returns for how long the replica has not followed the API server, or zero.
	Stale func() time.Duration
	// Rebalance is how long a stream lasts on average.
	Rebalance time.Duration
}

// Server implements hubv1.FeedServiceServer.
type Server struct {
	hubv1.UnimplementedFeedServiceServer
	config  Config
	updates *model.Mailbox
	metrics metrics

	mu    sync.RWMutex
	kinds map[string]*kind
	log   []*record
	// first is the number of log[0].
	first, logBytes int
	// appended is closed, and replaced, with each new record.
	appended chan struct{}
}

// kind is the latest state of one kind.
type kind struct {
	objects cow.Map[model.Key, *object]
	version uint64
	// oldest is the earliest version from which the log has every change.
	oldest   uint64
	snapshot *snapshot
}

type object struct {
	model.Object
	stored model.Stored
}

// record is one message of the log.
type record struct {
	batch []byte
	// sections are the batch's, without their objects.
	sections []*hubv1.Section
	stale    time.Duration
}

type metrics struct {
	streams        prometheus.Gauge
	bytes, dropped prometheus.Counter
	snapshots      *prometheus.CounterVec
}

// New returns a Server that serves nothing until Run has had the first update.
func New(config Config, registry prometheus.Registerer) *Server {
	with := promauto.With(registry)
	return &Server{
		config: config, updates: model.NewMailbox(), appended: make(chan struct{}),
		metrics: metrics{
			streams: with.NewGauge(prometheus.GaugeOpts{Name: "latch_hub_feed_streams", Help: "Daemons that this replica feeds."}),
			bytes:   with.NewCounter(prometheus.CounterOpts{Name: "latch_hub_feed_sent_bytes_total", Help: "Bytes of objects sent to daemons."}),
			dropped: with.NewCounter(prometheus.CounterOpts{Name: "latch_hub_feed_dropped_total", Help: "Daemons that were dropped for reading too slowly."}),
			snapshots: with.NewCounterVec(prometheus.CounterOpts{
				Name: "latch_hub_feed_snapshots_total", Help: "Times that a daemon got a kind whole, since it could not resume.",
			}, []string{"kind"}),
		},
	}
}

// Apply queues a change. The first must hold the whole cluster.
func (s *Server) Apply(u model.Update) { s.updates.Put(u) }

// Run appends to the log until ctx ends. An empty record shows the daemons that the replica is alive.
func (s *Server) Run(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-s.updates.Filled:
		case <-time.After(hubv1.FeedInterval - batchInterval):
		}
		next := time.Now().Add(batchInterval)
		if err := s.publish(s.updates.Take()); err != nil {
			return fmt.Errorf("encode the feed: %w", err)
		}
		time.Sleep(time.Until(next))
	}
}

// publish takes an update, or nil.
func (s *Server) publish(u *model.Update) (err error) {
	r := &record{stale: s.config.Stale()}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case u == nil:
	case s.kinds == nil || s.goesBack(u):
		s.restart(u)
	default:
		r.sections = s.advance(u, true)
		r.batch, err = (&hubv1.Batch{Sections: r.sections}).Compress()
		for _, section := range r.sections {
			section.Objects = nil
		}
	}
	s.log, s.logBytes = append(s.log, r), s.logBytes+len(r.batch)
	for len(s.log) > 1 && (s.logBytes > maxLogBytes || len(s.log) > maxLogRecords) {
		s.dropOldest()
	}
	close(s.appended)
	s.appended = make(chan struct{})
	return err
}

// goesBack reports whether etcd has been restored.
func (s *Server) goesBack(u *model.Update) bool {
	for name, version := range u.Watched {
		if version < s.kinds[name].version {
			return true
		}
	}
	return false
}

// restart takes an update without a record of it, and so ends every stream.
func (s *Server) restart(u *model.Update) {
	if s.kinds == nil {
		s.kinds = map[string]*kind{}
		for _, name := range model.WatchedKinds {
			s.kinds[name] = &kind{}
		}
		s.kinds[model.KindService].version = 1
	}
	s.advance(u, false)
	s.first, s.log, s.logBytes = s.first+len(s.log)+1, nil, 0
	for _, k := range s.kinds {
		k.oldest, k.snapshot = k.version, nil
	}
}

// advance brings the kinds up to date, and returns a section for each that has moved.
func (s *Server) advance(u *model.Update, encode bool) (sections []*hubv1.Section) {
	changed := map[string][]model.Key{}
	for id, o := range u.All() {
		changed[id.Kind] = append(changed[id.Kind], id.Key)
		if o == (model.Object{}) {
			s.kinds[id.Kind].objects.Delete(id.Key)
		} else {
			s.kinds[id.Kind].objects.Set(id.Key, &object{o, u.Stored[id]})
		}
	}
	for _, name := range model.WatchedKinds {
		k := s.kinds[name]
		version, moved := u.Watched[name]
		if name == model.KindService {
			version, moved = k.version+1, changed[name] != nil
		}
		if !moved {
			continue
		}
		section := &hubv1.Section{Kind: name, Version: version, After: k.version, Gap: u.Listed[name]}
		if encode {
			section.Objects = encodeAll(&k.objects, changed[name])
		}
		sections, k.version = append(sections, section), version
		if section.Gap {
			k.snapshot = nil // a daemon that is inside the gap needs a newer one
		}
	}
	return sections
}

// encodeAll orders objects by name, so that the replicas of a workload compress well.
func encodeAll(objects *cow.Map[model.Key, *object], keys []model.Key) []*hubv1.Object {
	slices.SortFunc(keys, model.Key.Compare)
	encoded := make([]*hubv1.Object, len(keys))
	for i, key := range keys {
		var o object
		if found := objects.Get(key); found != nil {
			o = *found
		}
		encoded[i] = wire.ToFeed(key, o.Object, o.stored)
	}
	return encoded
}

func (s *Server) dropOldest() {
	for _, section := range s.log[0].sections {
		s.kinds[section.Kind].oldest = section.Version
	}
	s.logBytes -= len(s.log[0].batch)
	s.log[0] = nil
	s.log, s.first = s.log[1:], s.first+1
}

// versions is called with s.mu held.
func (s *Server) versions() map[string]uint64 {
	versions := map[string]uint64{}
	for name, k := range s.kinds {
		versions[name] = k.version
	}
	return versions
}
