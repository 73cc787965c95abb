package summary

import (
	"fmt"
	"maps"
	"time"

	"golang.org/x/time/rate"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

// docs/traffic.md states the pauses and the rates.
const (
	// A denial that goes on gets another Event after a pause that grows to the longest.
	firstPause, longestPause = time.Minute, 30 * time.Minute
	// A node records a burst of Events for a namespace, and for all, and then one in each interval.
	namespaceBurst, namespaceInterval = 20, 30 * time.Second
	nodeBurst, nodeInterval           = 100, 5 * time.Second
	// eventsPerTick for one pod lets a scan be folded before it has cost many.
	eventsPerTick = 4
	maxDenials    = 64 // for one pod
)

// events has the denials of each pod.
type events struct {
	Config
	pods       map[model.Key]*denials
	namespaces map[string]*rate.Limiter
	node       *rate.Limiter
}

type denials struct {
	*traffic.Set
	said map[traffic.Key]said
	// uid tells the pod from a later one of the same name. It is empty until the model has the pod.
	uid string
}

// said is the last Event about one entry.
type said struct {
	count int64
	at    time.Time
	pause time.Duration
}

func newEvents(config Config) events {
	return events{config, map[model.Key]*denials{}, map[string]*rate.Limiter{}, rate.NewLimiter(rate.Every(nodeInterval), nodeBurst)}
}

func (e events) add(pod *model.Pod, c v1alpha1.Connection) {
	d := e.pods[pod.Key]
	if d == nil || d.uid != pod.UID {
		d = &denials{traffic.NewSet(pod.Namespace), map[traffic.Key]said{}, pod.UID}
		e.pods[pod.Key] = d
	}
	d.Record(e.Peers.For(pod.Namespace, c))
	if d.Len() > 2*maxDenials {
		d.Shrink(maxDenials)
	}
}

// record makes the Events that are due.
func (e events) record(now time.Time, state *model.State) {
	inUse := map[string]bool{}
	for key, d := range e.pods {
		d.Expire(now.Add(-2 * longestPause))
		pod := state.Pod(key)
		if pod == nil || d.uid != "" && d.uid != pod.UID || d.Len() == 0 {
			delete(e.pods, key)
			continue
		}
		d.uid = pod.UID
		if e.namespaces[key.Namespace] == nil {
			e.namespaces[key.Namespace] = rate.NewLimiter(rate.Every(namespaceInterval), namespaceBurst)
		}
		inUse[key.Namespace] = true
		e.recordFor(now, pod, d)
	}
	maps.DeleteFunc(e.namespaces, func(name string, limit *rate.Limiter) bool {
		return !inUse[name] && limit.TokensAt(now) >= namespaceBurst
	})
}

func (e events) recordFor(now time.Time, pod *model.Pod, d *denials) {
	maps.DeleteFunc(d.said, func(k traffic.Key, _ said) bool { _, kept := d.Get(k); return !kept })
	limit, left := e.namespaces[pod.Namespace], eventsPerTick
	for _, c := range d.List() {
		k := traffic.KeyOf(c)
		last := d.said[k]
		if c.Count == last.count || now.Sub(last.at) < last.pause {
			continue
		}
		if left == 0 || e.node.TokensAt(now) < 1 || !limit.AllowN(now, 1) {
			return
		}
		left--
		e.node.AllowN(now, 1)
		d.said[k] = said{c.Count, now, min(max(4*last.pause, firstPause), longestPause)}
		e.Record(eventOf(pod, c))
	}
}

func eventOf(pod *model.Pod, c v1alpha1.Connection) model.Event {
	event := model.Event{Object: model.ObjectID{Kind: model.KindPod, Key: pod.Key}, UID: pod.UID, Reason: "TrafficDenied"}
	verb, what := "Denied", "ingress from "+traffic.EndText(c.From)
	switch c.Verdict {
	case v1alpha1.VerdictAudit:
		verb, event.Reason = "Audit mode: passed, but would deny", "TrafficAudited"
	case v1alpha1.VerdictCut:
		verb = "Cut"
	default:
	}
	if c.Egress != nil {
		what = "egress to " + traffic.EndText(c.To)
	}
	if c.Domain != "" {
		what += " (" + c.Domain + ")"
	}
	count := fmt.Sprintf("%d connections", c.Count)
	if c.Count == 1 {
		count = "1 connection"
	}
	event.Message = fmt.Sprintf("%s %s on %s, %s", verb, what, traffic.PortText(c), count)
	if because := traffic.DecisionText(decisionOf(c)); because != "" {
		event.Message += ": " + because
	}
	return event
}
