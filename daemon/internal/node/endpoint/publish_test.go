package endpoint

import (
	"context"
	"log/slog"
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// slowSource takes publications only as fast as a test reads them.
type slowSource struct {
	model.Source
	published chan []netip.Addr
}

func (s slowSource) Publish(_ context.Context, _ *model.Pod, _ model.PodStatus, addrs []netip.Addr) error {
	s.published <- addrs
	return nil
}

// ADD publishes, and so does the job that catches up, which can come by meanwhile.
func TestAddressesArePublishedOnceByCallsThatOverlap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := slowSource{published: make(chan []netip.Addr)}
		m := &Manager{
			source: src, store: store(t.TempDir()), log: slog.Default(), state: model.NewState(),
			records: map[string]*record{}, telling: map[string]bool{},
		}
		addrs := []netip.Addr{netip.MustParseAddr("10.0.0.1")}
		m.put(&record{ID: "a", Veths: []veth{{Index: 2, Addrs: addrs}}, Publish: addrs}, &model.Pod{Key: model.Key{Namespace: "shop", Name: "web"}})
		publish := func() {
			go func() { _ = m.publish(t.Context(), "a") }()
			synctest.Wait()
		}
		publish()
		publish()
		<-src.published
		synctest.Wait()
		publish()
		select {
		case again := <-src.published:
			t.Errorf("%s was published again", again)
		default:
		}
	})
}
