package fqdn

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

var (
	start    = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	web, db  = podID("web"), podID("db")
	bothPods = map[model.PodID]matcher{web: ruledBy("*.a.test", "*.b.test"), db: ruledBy()}
)

func ruledBy(domains ...string) matcher {
	return func(name string) []string {
		return slices.DeleteFunc(slices.Clone(domains), func(domain string) bool { return !model.Peer{Domain: domain}.MatchesDomain(name) })
	}
}

func podID(name string) model.PodID {
	return model.PodID{Key: model.Key{Namespace: "shop", Name: name}, UID: "uid-" + name}
}

func at(seconds int) time.Time { return start.Add(time.Duration(seconds) * time.Second) }

func addr(n int) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)}) }

// expectChanges takes the changes, each written as "pod address fresh expired".
func expectChanges(t *testing.T, es *entries, want ...string) {
	t.Helper()
	var got []string
	for r, names := range es.takeChanges() {
		text := "gone"
		if names != nil {
			text = fmt.Sprint(slices.Sorted(slices.Values(names.Fresh)), slices.Sorted(slices.Values(names.Expired)))
		}
		got = append(got, fmt.Sprint(r.Pod.Name, " ", r.Addr, " ", text))
	}
	slices.Sort(got)
	if !slices.Equal(got, want) {
		t.Errorf("changes: got %q, want %q", got, want)
	}
}

func TestAPairIsFreshThenExpiredThenGone(t *testing.T) {
	es, learned := newEntries(), pair{addr(1), "x.a.test"}
	es.put(web, learned, at(10))
	expectChanges(t, es, "web 198.18.0.1 [x.a.test] []")
	if es.put(web, learned, at(5)) || !es.put(web, learned, at(20)) {
		t.Error("only a later expiry should make a pair last longer")
	}
	es.expire(at(19))
	es.trim(bothPods, nil)
	expectChanges(t, es)

	es.expire(at(20))
	expectChanges(t, es, "web 198.18.0.1 [] [x.a.test]")
	es.put(web, learned, at(30))
	expectChanges(t, es, "web 198.18.0.1 [x.a.test] []")
	es.expire(at(30))
	es.trim(bothPods, map[model.Resolution]bool{{Pod: web, Addr: addr(1)}: true})
	expectChanges(t, es, "web 198.18.0.1 [] [x.a.test]")

	es.trim(bothPods, map[model.Resolution]bool{{Pod: db, Addr: addr(1)}: true})
	expectChanges(t, es, "web 198.18.0.1 gone")
	if es.size != 0 || len(es.pods) != 0 {
		t.Errorf("an empty cache holds %d pairs of %d pods", es.size, len(es.pods))
	}
}

func TestAPodsPairsGoWithIt(t *testing.T) {
	es := newEntries()
	es.put(db, pair{addr(1), "x.test"}, at(10))
	es.put(podID("left"), pair{addr(1), "x.test"}, at(10))
	es.trim(bothPods, nil)
	expectChanges(t, es, "db 198.18.0.1 [x.test] []", "left 198.18.0.1 gone")
}

// fill returns how many new pairs the pod had room for.
func fill(es *entries, pod model.PodID) (n int) {
	for ; n <= podLimit && es.hasRoom(pod, pair{addr(n), "x.a.test"}); n++ {
		es.put(pod, pair{addr(n), "x.a.test"}, at(1e6-n))
	}
	return n
}

func TestAPodNearItsLimitKeepsWhatItHeardLastWhateverTheTTL(t *testing.T) {
	es := newEntries()
	if n := fill(es, web); n != podLimit || !es.hasRoom(web, pair{addr(0), "x.a.test"}) || !es.hasRoom(db, pair{addr(0), "y.test"}) {
		t.Fatalf("there was room for %d, or none to renew, or none for another pod", n)
	}
	es.put(web, pair{addr(0), "x.a.test"}, at(1))
	es.expire(start)
	es.trim(bothPods, map[model.Resolution]bool{{Pod: web, Addr: addr(1)}: true})
	changes := es.takeChanges()
	for n := range podLimit {
		names := changes[model.Resolution{Pod: web, Addr: addr(n)}]
		fresh := n == 0 || n > podLimit/2
		if (names != nil) != (fresh || n == 1) || names != nil && (names.Fresh != nil) != fresh {
			t.Fatalf("address %d has the names %+v", n, names)
		}
	}
}

func TestAnAddressInUseKeepsANameForEachRule(t *testing.T) {
	es := newEntries()
	es.put(web, pair{addr(1), "old.b.test"}, at(1))
	for n := range podLimit - 1 {
		es.put(web, pair{addr(1), fmt.Sprintf("n%d.a.test", n)}, at(1))
	}
	es.expire(at(1))
	es.trim(bothPods, map[model.Resolution]bool{{Pod: web, Addr: addr(1)}: true})
	expectChanges(t, es, "web 198.18.0.1 [] [n4094.a.test old.b.test]")
}

func TestPodsShareTheNodesLimit(t *testing.T) {
	const pods = 32
	es, rules := newEntries(), map[model.PodID]matcher{}
	for n := range pods {
		rules[podID(fmt.Sprint(n))] = ruledBy()
		es.put(podID(fmt.Sprint(n)), pair{addr(0), "x.a.test"}, at(1))
	}
	for pod := range rules {
		if n := fill(es, pod); n != nodeLimit/pods {
			t.Fatalf("%s had room for %d", pod.Name, n)
		}
	}
	if es.hasRoom(web, pair{addr(0), "x.a.test"}) {
		t.Error("a full node has room")
	}
	es.expire(start)
	es.trim(rules, nil)
	if es.size != nodeLimit/2 {
		t.Errorf("a trim left %d pairs", es.size)
	}
}

func TestTheJournalSurvivesATornLine(t *testing.T) {
	j := &journal{path: filepath.Join(t.TempDir(), "names.jsonl")}
	load := func() *entries {
		es := newEntries()
		must.NoError(t, j.load(es, aliases{}))
		es.expire(at(15))
		return es
	}
	expectChanges(t, load())
	must.NoError(t, j.rewrite(newEntries(), nil))

	must.NoError(t, j.add([]line{lineOf(web, pair{addr(1), "old.test"}, at(10)), lineOf(web, pair{addr(1), `\027.test`}, at(10))}))
	must.NoError(t, j.add([]line{lineOf(web, pair{addr(1), `\027.test`}, at(20)), lineOf(web, pair{addr(2), "torn.test"}, at(20))}))
	file, err := os.Stat(j.path)
	must.NoError(t, err)
	must.NoError(t, os.Truncate(j.path, file.Size()-10))
	must.NoError(t, j.add([]line{lineOf(db, pair{addr(3), "after.test"}, at(20))}))
	want := []string{"db 198.18.0.3 [after.test] []", `web 198.18.0.1 [\027.test] [old.test]`}
	es := load()
	expectChanges(t, es, want...)

	must.NoError(t, j.rewrite(es, nil))
	text, err := os.ReadFile(j.path)
	must.NoError(t, err)
	if lines := strings.Fields(string(text)); len(lines) != 3 {
		t.Errorf("the rewritten journal has the lines %q", lines)
	}
	es = load()
	if es.pods[web] == nil {
		t.Error("the pod lost its UID")
	}
	expectChanges(t, es, want...)
}

func TestAJournalThatCannotBeReadIsAnError(t *testing.T) {
	if err := (&journal{path: t.TempDir()}).load(newEntries(), aliases{}); err == nil {
		t.Error("a directory passed for a journal")
	}
}
