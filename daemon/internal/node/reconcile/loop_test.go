package reconcile

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/daemon/internal/sandboxed"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) { sandboxed.Main(m) }

type noNames struct{}

func (noNames) Prepare(map[model.PodID]*compile.Domains) {}
func (noNames) Commit()                                  {}

func startLoop(t *testing.T) (*Loop, *datapath.Datapath) {
	config, log := datapath.DefaultConfig(), slog.New(slog.DiscardHandler)
	config.Dir = sandboxed.BPFDir(t)
	dp, err := datapath.Open(config, log)
	must.NoError(t, err)
	t.Cleanup(dp.Close)
	l := New(Config{Node: here, CheckInterval: time.Hour}, dp, noNames{}, func(model.Event) {}, health.New(log), log)
	var running sync.WaitGroup
	running.Go(func() { l.Run(t.Context()) })
	t.Cleanup(running.Wait)
	return l, dp
}

func TestNothingIsWrittenBeforeOpenAndNoSnapshotChanges(t *testing.T) {
	l, dp := startLoop(t)
	web := pod("shop", "web", here, "web", "10.0.0.1")
	l.Restore([]*Sandbox{sandboxOf(web, 7)})
	l.Submit(updateOf(model.Object{Pod: web}))
	loaded, epoch := must.Get(l.Sync(t.Context())), dp.Epoch()
	if written := must.Get(dp.Read()); loaded.Stage != Loaded || written.Len() > 0 {
		t.Fatalf("at stage %d the kernel has %+v", loaded.Stage, written)
	}

	must.NoError(t, l.Open(t.Context(), nil))
	first := l.Snapshot()
	want := first.Tables()
	l.Submit(updateOf(policyIn("shop"), model.Object{Pod: pod("shop", "web", here, "other", "10.0.0.1")}))
	must.NoError(t, l.Add(t.Context(), sandboxOf(pod("shop", "successor", here, "db"), 7)))
	second := l.Snapshot()
	if diff := tables.Diff(must.Get(dp.Read()), second.Tables()); diff.Len() > 0 || second.Epoch <= epoch || second.Number <= first.Number {
		t.Errorf("snapshot %d of epoch %d differs from the kernel by %+v", second.Number, second.Epoch, diff)
	}
	if len(second.Sandboxes) != 1 || second.Sandboxes[0].ID != "successor" {
		t.Errorf("the veth is in the sandboxes %+v", second.Sandboxes)
	}
	if first.Model.Pod(web.Key) != web || first.Sandboxes[0].Pod != web || tables.Diff(first.Tables(), want).Len() > 0 {
		t.Error("an earlier snapshot has changed")
	}
}

// startInterval returns a loop after a costly commit. The test ends the interval by closing over, so that no clock decides its outcome.
func startInterval(t *testing.T) (l *Loop, over chan time.Time) {
	l, _ = startLoop(t)
	l.Submit(model.NewUpdate())
	must.NoError(t, l.Open(t.Context(), nil))
	many := model.NewUpdate()
	for n := range 40_000 {
		p := pod("large", fmt.Sprint(n), "there", "a", netip.AddrFrom4([4]byte{10, 1, byte(n >> 8), byte(n)}).String())
		many.Pods[p.Key] = p
	}
	l.Submit(many)
	must.Get(l.Sync(t.Context()))

	over = make(chan time.Time)
	must.NoError(t, l.Edit(t.Context(), func(*Editor) {
		if l.interval.over == nil {
			t.Error("a costly commit started no interval")
		}
		l.interval.over, l.interval.held = over, model.NewUpdate()
	}))
	return l, over
}

func TestANamespaceSkipsTheIntervalForOneCostlyCommitOnly(t *testing.T) {
	l, over := startInterval(t)
	broad := policyIn("noisy")
	peer := model.Peer{Pods: &model.PodSelector{Namespaces: labels.Everything(), Pods: labels.SelectorFromSet(labels.Set{"app": "a"})}}
	broad.Policy.Sides[model.Ingress] = model.Side{Isolates: true, Rules: []model.Rule{{Action: model.Accept, AnyPort: true, Peers: []model.Peer{peer}}}}
	l.Submit(updateOf(broad))
	must.NoError(t, l.Add(t.Context(), sandboxOf(pod("noisy", "first", here, "web"), 7)))

	second := sandboxOf(pod("noisy", "second", here, "web"), 8)
	waiting, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	err := l.Add(waiting, second)
	must.NoError(t, l.Add(t.Context(), sandboxOf(pod("shop", "web", here, "web"), 9)))
	if err == nil || l.Snapshot().Sandboxes.Get(second.ID) != nil {
		t.Errorf("the namespace's second ADD was served during the interval, with %v", err)
	}
	close(over)
	must.NoError(t, l.Add(t.Context(), second))
}

func TestReadersNeitherEndTheIntervalNorWaitForIt(t *testing.T) {
	l, over := startInterval(t)
	held := policyIn("noisy")
	l.Submit(updateOf(held, policyIn("shop")))
	must.NoError(t, l.Add(t.Context(), sandboxOf(pod("shop", "web", here, "web"), 7)))
	waiting, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := l.Sync(waiting)
	s, behind := l.Recent(t.Context())
	if err == nil || !behind || s.Model.Policy(held.Policy.ObjectID()) != nil || s.Model.Policy(policyIn("shop").Policy.ObjectID()) == nil {
		t.Errorf("during the interval Sync returns %v, behind is %t, and the policies are %v", err, behind, slices.Collect(s.Model.Policies()))
	}
	close(over)
	if must.Get(l.Sync(t.Context())).Model.Policy(held.Policy.ObjectID()) == nil {
		t.Error("Sync returned without the change that was held")
	}
}
