// Package traffic holds what the daemon, the hub and the commands share of
// TrafficReports: merging and folding entries, hiding, storing and printing them.
package traffic

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
)

const (
	// metadataBytes is what a report needs besides its entries, with what the API server adds.
	metadataBytes = 1024
	// plainEntries stay readable in a report whose other entries are compressed.
	plainEntries = 8
	// maxExpandedBytes bounds what a reader decompresses.
	maxExpandedBytes = 64 << 20
)

// Connections returns all of a report's entries, the compressed ones too. The report may be nil.
func Connections(r *v1alpha1.TrafficReport) ([]v1alpha1.Connection, error) {
	if r == nil {
		return nil, nil
	}
	var more []v1alpha1.Connection
	if len(r.Compressed) > 0 {
		expanded, err := gzip.NewReader(bytes.NewReader(r.Compressed))
		if err == nil {
			err = json.NewDecoder(io.LimitReader(expanded, maxExpandedBytes)).Decode(&more)
		}
		if err != nil {
			return nil, fmt.Errorf("TrafficReport %s/%s: read the compressed connections: %w", r.Namespace, r.Name, err)
		}
	}
	return slices.Concat(r.Connections, more), nil
}

// Store puts the set's entries in r. It shrinks the set until r takes at most maxBytes, and notes evictions as loss.
func (s *Set) Store(r *v1alpha1.TrafficReport, maxBytes int) {
	for room := maxBytes - metadataBytes; ; {
		all := s.List()
		r.Connections, r.Compressed = all, nil
		size := len(Encode(all))
		if size > room && len(all) > plainEntries {
			r.Connections, r.Compressed = all[:plainEntries], compress(Encode(all[plainEntries:]))
			size = len(Encode(r.Connections)) + len(r.Compressed)*4/3 // JSON has it in base64
		}
		if size <= room || len(all) == 0 {
			return
		}
		evicted := s.Shrink(min(len(all)-1, len(all)*room/size+len(all)/16))
		AddLoss(&r.Coverage, v1alpha1.Loss{Evicted: int64(evicted), Last: r.Coverage.Until})
	}
}

// Encode returns entries as a JSON array.
func Encode(list []v1alpha1.Connection) []byte {
	data, _ := json.Marshal(list) // no value of the type can fail
	return data
}

func compress(data []byte) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, _ = w.Write(data) // a Buffer takes everything
	_ = w.Close()
	return out.Bytes()
}

// AddLoss adds to the loss that a report states.
func AddLoss(c *v1alpha1.Coverage, more v1alpha1.Loss) {
	if more.Records == 0 && more.Evicted == 0 {
		return
	}
	if old := c.Loss; old != nil {
		more = v1alpha1.Loss{Records: old.Records + more.Records, Evicted: old.Evicted + more.Evicted, Last: later(old.Last, more.Last)}
	}
	c.Loss = &more
}

func later(a, b metav1.Time) metav1.Time {
	if b.After(a.Time) {
		return b
	}
	return a
}
