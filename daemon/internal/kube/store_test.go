package kube

import (
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"strconv"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

// Events, lists and direct reads arrive late and in any order. Each namespace
// must be exactly as it was at the highest version that has arrived for it.
func TestAStoreKeepsTheNewestOfWatchesListsAndReads(t *testing.T) {
	kube := must.Get(New(&rest.Config{Host: "unused.invalid"}, "node1", nil, slog.New(slog.DiscardHandler)))
	policy := func(key model.Key, version int) *networkingv1.NetworkPolicy {
		text := strconv.Itoa(version)
		return &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name, UID: types.UID(text), ResourceVersion: text}}
	}
	for seed := range uint64(100) {
		random, s := rand.New(rand.NewPCG(seed, 0)), newStore(kube, model.KindNetworkPolicy)
		// history has the objects' versions at each version of the cluster, and changed the key that made it.
		history, changed := []map[model.Key]int{{}, {}}, []model.Key{{}, {}}
		watched, newest := 1, map[string]int{"0": 1, "1": 1}
		// Each request in flight has the version that it will return.
		listing, reading := 0, map[string]int{}
		for step := range 200 {
			now, namespace := len(history)-1, fmt.Sprint(random.IntN(2))
			switch action := random.IntN(10); {
			case action < 4:
				key, next := model.Key{Namespace: namespace, Name: fmt.Sprint(random.IntN(3))}, maps.Clone(history[now])
				next[key] = now + 1
				if action == 0 {
					delete(next, key)
				}
				history, changed = append(history, next), append(changed, key)
			case action < 6 && listing == 0 && watched < now:
				watched++
				deliver := s.Update
				if history[watched][changed[watched]] == 0 {
					deliver = s.Delete
				}
				must.NoError(t, deliver(policy(changed[watched], watched)))
			case action == 6 && listing == 0 && step%4 == 0:
				s.beginList()
				listing = now
			case action == 7 && listing != 0:
				var objects []any
				for key, version := range history[listing] {
					objects = append(objects, policy(key, version))
				}
				must.NoError(t, s.Replace(objects, strconv.Itoa(listing)))
				watched, listing = listing, 0
			case action > 7 && reading[namespace] == 0:
				reading[namespace] = now
			case action > 7:
				read, sc := reading[namespace], scope{model.KindNetworkPolicy, namespace}
				if !s.merge(sc, listingAt(history[read], read, sc, func(key model.Key, version int) *entry { return newEntry(policy(key, version)) })) {
					s.merge(sc, listingAt(history[read], read, sc, func(key model.Key, version int) *entry { return s.convert(policy(key, version)) }))
				}
				newest[namespace], reading[namespace] = max(newest[namespace], read), 0
			}

			got, want := map[model.Key]int{}, map[model.Key]int{}
			for key, object := range s.objects.all() {
				got[key] = must.Get(strconv.Atoi(object.Policy.UID))
			}
			for namespace, read := range newest {
				for key, version := range history[max(read, watched)] {
					if key.Namespace == namespace {
						want[key] = version
					}
				}
				if read <= watched && s.readAt[scope{model.KindNetworkPolicy, namespace}] != "" && watched > 1 {
					t.Fatalf("seed %d, step %d: the watch is at %d, yet %v is kept", seed, step, watched, s.readAt)
				}
			}
			if !maps.Equal(got, want) || len(s.versions) != len(got) {
				t.Fatalf("seed %d, step %d: got %v with the versions %v, want %v", seed, step, got, s.versions, want)
			}
		}
	}
}

func listingAt(objects map[model.Key]int, version int, sc scope, entryOf func(model.Key, int) *entry) listing {
	l := listing{version: strconv.Itoa(version), entries: map[model.Key]*entry{}}
	for key, version := range objects {
		if sc.contains(key) {
			l.entries[key] = entryOf(key, version)
		}
	}
	return l
}
