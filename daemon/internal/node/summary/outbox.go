package summary

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/wait"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/node/rundir"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

const (
	sendInterval = 500 * time.Millisecond
	// What the hub has yet to store is sent again after this, for so many times.
	resendAfter, maxResends = 3 * time.Second, 200
	// maxEntries bounds one side of one namespace, and maxStored what is remembered of all.
	maxEntries, maxStored = 1000, 1 << 15
	callTimeout           = 10 * time.Second
)

// Outbox holds summaries until the hub has stored them. A connection that it has stored
// before only adds to a count, which can wait. A nil Outbox takes and saves nothing.
type Outbox struct {
	path string

	mu     sync.Mutex
	sides  map[side]*traffic.Set
	stored map[entry]bool
	// fresh has the entries that are not known to be stored.
	fresh map[entry]resend
	lost  map[string]uint32
	// unsaved is set while the file lacks a fresh entry, or has one that is stored.
	unsaved bool
}

// side is the egress or the ingress of one namespace's pods.
type side struct {
	namespace string
	egress    bool
}

type entry struct {
	side
	traffic.Key
}

type resend struct {
	due   time.Time
	times int
}

func sideOf(c v1alpha1.Connection) side { return side{traffic.Subject(c).Namespace, c.Egress != nil} }

// OpenOutbox returns an Outbox that has what the last daemon saved at path. It is usable even with an error.
func OpenOutbox(path string) (*Outbox, error) {
	o := &Outbox{path: path, sides: map[side]*traffic.Set{}, stored: map[entry]bool{}, fresh: map[entry]resend{}, lost: map[string]uint32{}}
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return o, nil
	}
	var saved []v1alpha1.Connection
	if err == nil {
		err = json.Unmarshal(text, &saved)
	}
	for _, c := range saved {
		o.add(c)
	}
	// Its counts must not be read twice.
	o.unsaved = true
	if err := errors.Join(err, o.SaveFresh()); err != nil {
		return o, fmt.Errorf("read the unsent connections in %s: %w", path, err)
	}
	return o, nil
}

func (o *Outbox) add(c v1alpha1.Connection) {
	if o == nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	at := sideOf(c)
	if o.sides[at] == nil {
		o.sides[at] = traffic.NewSet(at.namespace)
	}
	set := o.sides[at]
	e := entry{at, set.Record(c)}
	if _, fresh := o.fresh[e]; !fresh && !o.stored[e] {
		o.fresh[e], o.unsaved = resend{}, true
	}
	if set.Len() > maxEntries {
		o.lost[at.namespace] += uint32(set.Shrink(maxEntries * 3 / 4))
		o.refresh(at)
	}
}

// refresh follows the entries that folding has made or removed. The caller holds o.mu.
func (o *Outbox) refresh(at side) {
	maps.DeleteFunc(o.fresh, func(e entry, _ resend) bool { _, kept := o.sides[e.side].Get(e.Key); return !kept })
	for _, c := range o.sides[at].List() {
		e := entry{at, traffic.KeyOf(c)}
		if _, fresh := o.fresh[e]; !fresh && !o.stored[e] {
			o.fresh[e] = resend{}
		}
	}
}

func (o *Outbox) addLoss(namespace string, records uint32) {
	if o == nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.lost[namespace] += min(records, 1<<31-o.lost[namespace]/2)
}

// Send reports to the hub's leader until a call fails or ctx ends.
func (o *Outbox) Send(ctx context.Context, conn grpc.ClientConnInterface) error {
	hub := hubv1.NewReportServiceClient(conn)
	for nextAll := time.Now(); ; {
		all := time.Now().After(nextAll)
		if all {
			nextAll = time.Now().Add(wait.Jitter(hubv1.ReportInterval/2, 1))
		}
		if err := o.sendDue(ctx, hub, all); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(sendInterval):
		}
	}
}

func (o *Outbox) sendDue(ctx context.Context, hub hubv1.ReportServiceClient, all bool) error {
	due, lost := o.due(all)
	// Even without a connection, a call shows that the node reports.
	for first := all || len(lost) > 0; first || len(due) > 0; first = false {
		batch := due[:min(len(due), hubv1.MaxConnections/2)]
		o.settle(batch, nil)
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		response, err := hub.Report(ctx, &hubv1.ReportRequest{Connections: traffic.Encode(batch), Lost: lost})
		cancel()
		if err != nil {
			return err
		}
		o.settle(batch, response)
		due, lost = due[len(batch):], nil
	}
	return nil
}

func (o *Outbox) due(all bool) (due []v1alpha1.Connection, lost map[string]uint32) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if all {
		maps.DeleteFunc(o.sides, func(_ side, set *traffic.Set) bool {
			due = append(due, set.List()...)
			return set.Len() == 0
		})
	}
	for e, r := range o.fresh {
		var c v1alpha1.Connection
		kept := o.sides[e.side] != nil
		if kept {
			c, kept = o.sides[e.side].Get(e.Key)
		}
		if !kept {
			delete(o.fresh, e)
		} else if !all && time.Now().After(r.due) {
			due = append(due, c)
		}
	}
	if all || len(due) > 0 {
		lost, o.lost = o.lost, map[string]uint32{}
	}
	return due, lost
}

// settle takes off the counts that are about to be sent, or with a response drops the entries that are stored.
func (o *Outbox) settle(batch []v1alpha1.Connection, response *hubv1.ReportResponse) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.stored) > maxStored {
		clear(o.stored)
	}
	for i, sent := range batch {
		e := entry{sideOf(sent), traffic.KeyOf(sent)}
		set := o.sides[e.side]
		now, kept := set.Get(e.Key)
		switch r := o.fresh[e]; {
		case !kept:
		case response == nil:
			set.Delete(e.Key)
			now.Count = max(now.Count-sent.Count, 0)
			set.Add(now)
		case slices.Contains(response.Waiting, uint32(i)) && r.times < maxResends:
			o.fresh[e] = resend{time.Now().Add(resendAfter), r.times + 1}
		default:
			_, wasFresh := o.fresh[e]
			o.stored[e], o.unsaved = true, o.unsaved || wasFresh
			delete(o.fresh, e)
			if now.Count == 0 {
				set.Delete(e.Key)
			}
		}
	}
}

// SaveFresh writes the entries that only this daemon may know of, without their counts, in case it is killed.
func (o *Outbox) SaveFresh() error { return o.save(false) }

// Close writes all that has not been sent.
func (o *Outbox) Close() error { return o.save(true) }

func (o *Outbox) save(all bool) error {
	if o == nil {
		return nil
	}
	o.mu.Lock()
	var list []v1alpha1.Connection
	needed := all || o.unsaved
	for at, set := range o.sides {
		if !needed {
			break
		}
		for _, c := range set.List() {
			if _, fresh := o.fresh[entry{at, traffic.KeyOf(c)}]; all {
				list = append(list, c)
			} else if fresh {
				c.Count = 0
				list = append(list, c)
			}
		}
	}
	o.unsaved = false
	o.mu.Unlock()
	if !needed {
		return nil
	}
	err := rundir.WriteFile(o.path, traffic.Encode(list))
	if err != nil {
		o.mu.Lock()
		o.unsaved = true
		o.mu.Unlock()
	}
	return err
}
