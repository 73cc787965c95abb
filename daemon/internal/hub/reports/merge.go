package reports

import (
	"cmp"
	"slices"
	"time"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

const (
	// maxUnwritten bounds the entries of one side of a namespace, and the hashes that it keeps.
	maxUnwritten = 2000
	// sameAttempt is how far apart the two ends' nodes may date what is one run of attempts.
	sameAttempt = 10 * time.Minute
	// clockSkew is how far apart they may date one packet.
	clockSkew = 5 * time.Second
)

// unwritten keeps the senders' and the receivers' summaries apart, since a connection between two pods is in both.
type unwritten struct {
	sides [2]*traffic.Set // by direction
	loss  v1alpha1.Loss
	// fresh has the hashes of the summaries that were new.
	fresh map[uint64]bool
}

func (u *unwritten) add(namespace string, side model.Direction, c v1alpha1.Connection) {
	if u.sides[side] == nil {
		u.sides[side] = traffic.NewSet(namespace)
	}
	u.sides[side].Record(c)
	if u.sides[side].Len() > maxUnwritten {
		u.loss.Evicted += int64(u.sides[side].Shrink(maxUnwritten * 3 / 4))
	}
}

func (u *unwritten) noteNew(hash uint64) {
	if u.fresh == nil {
		u.fresh = map[uint64]bool{}
	}
	if len(u.fresh) < maxUnwritten {
		u.fresh[hash] = true
	}
}

func (u *unwritten) list(side model.Direction) []v1alpha1.Connection {
	if u.sides[side] == nil {
		return nil
	}
	return u.sides[side].List()
}

// putBack adds what a failed write had taken.
func (u *unwritten) putBack(namespace string, taken unwritten) {
	for _, side := range []model.Direction{model.Ingress, model.Egress} {
		for _, c := range taken.list(side) {
			u.add(namespace, side, c)
		}
	}
	for hash := range taken.fresh {
		u.noteNew(hash)
	}
	u.loss.Records, u.loss.Evicted = u.loss.Records+taken.loss.Records, u.loss.Evicted+taken.loss.Evicted
}

// mergeInto adds each connection to a report's entries once.
func (u *unwritten) mergeInto(report *traffic.Set) {
	// left has the connections that their senders' policies let out.
	left := map[traffic.Edge][]v1alpha1.Connection{}
	for _, c := range u.list(model.Egress) {
		if c.Verdict.Stops() {
			record(report, c)
		} else {
			left[traffic.KeyOf(c).Edge] = append(left[traffic.KeyOf(c).Edge], c)
		}
	}
	arrivals := u.list(model.Ingress)
	// The last to pass is the one that the sender's latest summary belongs to.
	slices.SortStableFunc(arrivals, func(a, b v1alpha1.Connection) int { return b.LastSeen.Compare(a.LastSeen.Time) })
	arrived := map[traffic.Edge]bool{}
	for _, c := range arrivals {
		edge := traffic.KeyOf(c).Edge
		if sent := left[edge]; sent != nil {
			latest := slices.MaxFunc(sent, func(a, b v1alpha1.Connection) int { return a.LastSeen.Compare(b.LastSeen.Time) })
			c.Egress, c.Service, c.Domain = latest.Egress, latest.Service, latest.Domain
			if c.Verdict == v1alpha1.VerdictAllow {
				c.Verdict = latest.Verdict
			}
		}
		arrived[edge] = true
		record(report, joinEarlier(report, c))
	}
	for edge, sent := range left {
		for _, c := range sent {
			// The receiver's node counts, if it reports at all. Its summary may have been in an earlier write.
			if !arrived[edge] && !joinLater(report, c) && !stoppedOnArrival(report, c) {
				if old, found := report.Get(traffic.KeyOf(c)); found && c.To.IsPod() && old.Ingress != nil {
					c.Count = 0
				}
				record(report, c)
			}
		}
	}
}

// joinEarlier takes over an entry that an earlier write has made of the sender's summary alone.
func joinEarlier(report *traffic.Set, arrival v1alpha1.Connection) v1alpha1.Connection {
	for _, verdict := range []v1alpha1.Verdict{v1alpha1.VerdictAllow, v1alpha1.VerdictAudit} {
		key := traffic.Key{Edge: traffic.KeyOf(arrival).Edge, Verdict: verdict}
		sent, found := report.Get(key)
		if !found || sent.Ingress != nil || sent.Egress == nil || arrival.FirstSeen.Sub(sent.FirstSeen.Time) > clockSkew {
			continue
		}
		report.Delete(key)
		arrival.Egress, arrival.Service, arrival.Domain = cmp.Or(arrival.Egress, sent.Egress), cmp.Or(arrival.Service, sent.Service), cmp.Or(arrival.Domain, sent.Domain)
		arrival.Count = max(arrival.Count, sent.Count)
		if arrival.Verdict == v1alpha1.VerdictAllow {
			arrival.Verdict = verdict
		}
	}
	return arrival
}

// joinLater completes an entry that an earlier write has made of the receiver's summary alone, if there is one.
func joinLater(report *traffic.Set, sent v1alpha1.Connection) bool {
	for _, verdict := range []v1alpha1.Verdict{v1alpha1.VerdictAllow, v1alpha1.VerdictAudit, v1alpha1.VerdictDeny} {
		key := traffic.Key{Edge: traffic.KeyOf(sent).Edge, Verdict: verdict}
		c, found := report.Get(key)
		if !found || c.Egress != nil || sent.LastSeen.Sub(c.LastSeen.Time) > sameAttempt {
			continue
		}
		report.Delete(key)
		c.Egress, c.Service, c.Domain = sent.Egress, sent.Service, sent.Domain
		if verdict == v1alpha1.VerdictAllow {
			c.Verdict = sent.Verdict
		}
		report.Add(c)
		return true
	}
	return false
}

// stoppedOnArrival reports whether the receiver was denying such connections at the time, or auditing them.
func stoppedOnArrival(report *traffic.Set, sent v1alpha1.Connection) bool {
	scan := traffic.KeyOf(sent).Edge
	scan.Port = traffic.ManyPorts
	for _, edge := range []traffic.Edge{traffic.KeyOf(sent).Edge, scan} {
		for _, verdict := range []v1alpha1.Verdict{v1alpha1.VerdictDeny, v1alpha1.VerdictAudit} {
			c, found := report.Get(traffic.Key{Edge: edge, Verdict: verdict})
			if found && c.Ingress != nil && c.Ingress.Verdict == verdict && sent.LastSeen.Sub(c.LastSeen.Time) < sameAttempt {
				return true
			}
		}
	}
	return false
}

func record(report *traffic.Set, c v1alpha1.Connection) {
	// The flow table does not say whether an open connection passed only thanks to audit mode.
	if own := cmp.Or(c.Egress, c.Ingress); c.Count == 0 && c.Verdict == v1alpha1.VerdictAllow && (own == nil || own.Policy == "") {
		_, allowed := report.Get(traffic.KeyOf(c))
		if _, audited := report.Get(traffic.Key{Edge: traffic.KeyOf(c).Edge, Verdict: v1alpha1.VerdictAudit}); audited && !allowed {
			c.Verdict, c.Egress, c.Ingress = v1alpha1.VerdictAudit, nil, nil
		} else if allowed {
			c.Egress, c.Ingress = nil, nil
		}
	}
	if _, found := report.Get(traffic.KeyOf(c)); !found {
		c.Count = max(c.Count, 1)
	}
	report.Record(c)
}
