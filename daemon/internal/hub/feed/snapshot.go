package feed

import (
	"slices"
	"sync"
	"time"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// maxSnapshotAge bounds how much of the log a daemon reads after a snapshot.
const maxSnapshotAge = 30 * time.Second

// snapshot is a whole kind at one version. The daemons that need it share one encoding.
type snapshot struct {
	version uint64
	taken   time.Time
	batches func() ([][]byte, error)
}

// whole returns a snapshot from which the log leads on. The caller holds the Server's lock for writing.
func (k *kind) whole(name string) *snapshot {
	// A daemon cannot tell an older version of the Services, so it gets the latest.
	if s := k.snapshot; s != nil && (s.version == k.version || name != model.KindService && s.version >= k.oldest && time.Since(s.taken) < maxSnapshotAge) {
		return s
	}
	objects, version := k.objects.Clone(), k.version
	k.snapshot = &snapshot{version: version, taken: time.Now(), batches: sync.OnceValues(func() (batches [][]byte, _ error) {
		for keys := slices.SortedFunc(objects.Keys(), model.Key.Compare); batches == nil || len(keys) > 0; {
			n := min(len(keys), objectsPerMessage)
			section := &hubv1.Section{Kind: name, Version: version, Whole: true, More: n < len(keys), Objects: encodeAll(&objects, keys[:n])}
			batch, err := (&hubv1.Batch{Sections: []*hubv1.Section{section}}).Compress()
			if err != nil {
				return nil, err
			}
			batches, keys = append(batches, batch), keys[n:]
		}
		return batches, nil
	})}
	return k.snapshot
}

// resume returns the kinds that a daemon needs whole, and the number of the first record that it needs.
// The caller holds s.mu for writing.
func (s *Server) resume(held map[string]uint64) (whole map[string]*snapshot, next int) {
	inGap := map[string]bool{}
	for _, r := range s.log {
		for _, section := range r.sections {
			if have := held[section.Kind]; section.Gap && section.After < have && have < section.Version {
				inGap[section.Kind] = true
			}
		}
	}
	whole, from := map[string]*snapshot{}, map[string]uint64{}
	for name, k := range s.kinds {
		from[name] = held[name]
		if name == model.KindService || held[name] == 0 || held[name] < k.oldest || inGap[name] {
			whole[name] = k.whole(name)
			from[name] = whole[name].version
		}
	}
	for i, r := range s.log {
		if slices.ContainsFunc(r.sections, func(section *hubv1.Section) bool { return section.Version > from[section.Kind] }) {
			return whole, s.first + i
		}
	}
	return whole, s.first + len(s.log) - 1 // the last record tells the daemon that it is current
}
