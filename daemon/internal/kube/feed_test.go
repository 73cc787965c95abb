package kube

import (
	"log/slog"
	"slices"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

// newFeed makes no connection. Its replica serves the given kinds.
func newFeed(k *Source, kinds ...string) *feed {
	f := &feed{source: k, reached: map[string]uint64{}, awaited: map[string]change{}}
	for _, kind := range kinds {
		f.reached[kind] = 1
	}
	return f
}

func unconnectedSource() *Source {
	return must.Get(New(&rest.Config{Host: "https://unused.invalid"}, "here", nil, slog.New(slog.DiscardHandler)))
}

func (f *feed) give(t *testing.T, current bool, sections ...*hubv1.Section) {
	t.Helper()
	must.NoError(t, f.take(&hubv1.FollowResponse{Batch: must.Get((&hubv1.Batch{Sections: sections}).Compress()), Current: current}))
}

func TestAHubOfAnotherRelease(t *testing.T) {
	k := unconnectedSource()
	older := newFeed(k, slices.DeleteFunc(slices.Clone(model.WatchedKinds), func(kind string) bool { return kind == model.KindAdminPolicy })...)
	if got := older.unserved(); !slices.Equal(got, []string{model.KindAdminPolicy}) {
		t.Errorf("beside an older hub, the daemon watches %v", got)
	}

	const policy = `{"metadata": {"namespace": "shop", "name": "db"}, "spec": {"ingress": [{"from": [{"laterPeer": {}}]}]}}`
	objects := []*hubv1.Object{{Content: &hubv1.Object_Policy{Policy: []byte(policy)}}}
	newFeed(k, model.WatchedKinds...).give(t, true,
		&hubv1.Section{Kind: "LaterKind", Version: 1, Whole: true, Objects: objects},
		&hubv1.Section{Kind: model.KindLatchPolicy, Version: 1, Whole: true, Objects: objects})
	p := k.stores[model.KindLatchPolicy].objects.get(model.Key{Namespace: "shop", Name: "db"}).Policy
	if rule := p.Sides[model.Ingress].Rules[0]; rule.AnyPeer || len(rule.Peers) > 0 || !strings.Contains(p.Fault, "laterPeer") {
		t.Errorf("a newer hub's policy does not fail closed: %+v", p)
	}
}

func TestAServiceOutlastsAReconnectUntilThePoliciesHaveCaughtUp(t *testing.T) {
	k, key := unconnectedSource(), model.Key{Namespace: "shop", Name: "db"}
	services := k.stores[model.KindService]
	service := wire.ToFeed(key, model.Object{Service: &model.Service{Key: key}}, model.Stored{})
	newFeed(k, model.KindService).give(t, true, &hubv1.Section{Kind: model.KindService, Version: 1, Whole: true, Objects: []*hubv1.Object{service}})

	next := newFeed(k, model.KindService)
	services.watched = ""
	next.give(t, false, &hubv1.Section{Kind: model.KindService, Version: 1, Whole: true})
	if services.objects.get(key).Service == nil {
		t.Error("the Service went before the policy that names it")
	}
	next.give(t, true)
	if services.objects.len() > 0 {
		t.Error("the Service stays for good")
	}
}
