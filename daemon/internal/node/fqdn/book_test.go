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
	bothPods = map[model.PodID][]model.Peer{web: {{Domain: "*.a.test"}, {Domain: "*.b.test"}}, db: nil}
)

func podID(name string) model.PodID {
	return model.PodID{Key: model.Key{Namespace: "shop", Name: name}, UID: "uid-" + name}
}

func at(seconds int) time.Time { return start.Add(time.Duration(seconds) * time.Second) }

func addr(n int) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)}) }

// expectChanges takes the book's changes, each written as "pod address fresh expired".
func expectChanges(t *testing.T, b *book, want ...string) {
	t.Helper()
	var got []string
	for r, names := range b.takeChanges() {
		text := "gone"
		if names != nil {
			text = fmt.Sprint(slices.Sorted(slices.Values(names.Fresh)), slices.Sorted(slices.Values(names.Expired)))
		}
		got = append(got, fmt.Sprint(r.Pod.Name, " ", r.Addr, " ", text))
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		t.Errorf("changes: got %q, want %q", got, want)
	}
}

func TestAPairIsFreshThenExpiredThenGone(t *testing.T) {
	b, learned := newBook(), pair{addr(1), "x.a.test"}
	b.put(web, learned, at(10))
	expectChanges(t, b, "web 198.18.0.1 [x.a.test] []")
	if b.put(web, learned, at(5)) || !b.put(web, learned, at(20)) {
		t.Error("only a later expiry should make a pair last longer")
	}
	b.expire(at(19))
	b.trim(bothPods, nil)
	expectChanges(t, b)

	b.expire(at(20))
	expectChanges(t, b, "web 198.18.0.1 [] [x.a.test]")
	b.put(web, learned, at(30))
	expectChanges(t, b, "web 198.18.0.1 [x.a.test] []")
	b.expire(at(30))
	b.trim(bothPods, map[model.Resolution]bool{{Pod: web, Addr: addr(1)}: true})
	expectChanges(t, b, "web 198.18.0.1 [] [x.a.test]")

	b.trim(bothPods, map[model.Resolution]bool{{Pod: db, Addr: addr(1)}: true})
	expectChanges(t, b, "web 198.18.0.1 gone")
	if b.size != 0 || len(b.pods) != 0 {
		t.Errorf("an empty book holds %d pairs of %d pods", b.size, len(b.pods))
	}
}

func TestAPodsPairsGoWithIt(t *testing.T) {
	b := newBook()
	b.put(db, pair{addr(1), "x.test"}, at(10))
	b.put(podID("left"), pair{addr(1), "x.test"}, at(10))
	b.trim(bothPods, nil)
	expectChanges(t, b, "db 198.18.0.1 [x.test] []", "left 198.18.0.1 gone")
}

// fill returns how many new pairs the pod had room for.
func fill(b *book, pod model.PodID) (n int) {
	for ; n <= podLimit && b.hasRoom(pod, pair{addr(n), "x.a.test"}); n++ {
		b.put(pod, pair{addr(n), "x.a.test"}, at(1e6-n))
	}
	return n
}

func TestACrowdedPodKeepsWhatItHeardLastWhateverTheTTL(t *testing.T) {
	b := newBook()
	if n := fill(b, web); n != podLimit || !b.hasRoom(web, pair{addr(0), "x.a.test"}) || !b.hasRoom(db, pair{addr(0), "y.test"}) {
		t.Fatalf("there was room for %d, or none to renew, or none for another pod", n)
	}
	b.put(web, pair{addr(0), "x.a.test"}, at(1))
	b.expire(start)
	b.trim(bothPods, map[model.Resolution]bool{{Pod: web, Addr: addr(1)}: true})
	changes := b.takeChanges()
	for n := range podLimit {
		names := changes[model.Resolution{Pod: web, Addr: addr(n)}]
		fresh := n == 0 || n > podLimit/2
		if (names != nil) != (fresh || n == 1) || names != nil && (names.Fresh != nil) != fresh {
			t.Fatalf("address %d has the names %+v", n, names)
		}
	}
}

func TestAnAddressInUseKeepsANameForEachRule(t *testing.T) {
	b := newBook()
	b.put(web, pair{addr(1), "old.b.test"}, at(1))
	for n := range podLimit - 1 {
		b.put(web, pair{addr(1), fmt.Sprintf("n%d.a.test", n)}, at(1))
	}
	b.expire(at(1))
	b.trim(bothPods, map[model.Resolution]bool{{Pod: web, Addr: addr(1)}: true})
	expectChanges(t, b, "web 198.18.0.1 [] [n4094.a.test old.b.test]")
}

func TestPodsShareTheNodesLimit(t *testing.T) {
	const pods = 32
	b, rules := newBook(), map[model.PodID][]model.Peer{}
	for n := range pods {
		rules[podID(fmt.Sprint(n))] = nil
		b.put(podID(fmt.Sprint(n)), pair{addr(0), "x.a.test"}, at(1))
	}
	for pod := range rules {
		if n := fill(b, pod); n != nodeLimit/pods {
			t.Fatalf("%s had room for %d", pod.Name, n)
		}
	}
	if b.hasRoom(web, pair{addr(0), "x.a.test"}) {
		t.Error("a full node has room")
	}
	b.expire(start)
	if b.trim(rules, nil); b.size != nodeLimit/2 {
		t.Errorf("a trim left %d pairs", b.size)
	}
}

func TestTheJournalSurvivesATornLine(t *testing.T) {
	j := journal(filepath.Join(t.TempDir(), "names.jsonl"))
	load := func() *book {
		b := newBook()
		must.NoError(t, j.load(b))
		b.expire(at(15))
		return b
	}
	expectChanges(t, load())

	must.NoError(t, j.add([]line{lineOf(web, pair{addr(1), "old.test"}, at(10)), lineOf(web, pair{addr(1), `\027.test`}, at(10))}))
	must.NoError(t, j.add([]line{lineOf(web, pair{addr(1), `\027.test`}, at(20)), lineOf(web, pair{addr(2), "torn.test"}, at(20))}))
	file, err := os.Stat(string(j))
	must.NoError(t, err)
	must.NoError(t, os.Truncate(string(j), file.Size()-10))
	must.NoError(t, j.add([]line{lineOf(db, pair{addr(3), "after.test"}, at(20))}))
	want := []string{"db 198.18.0.3 [after.test] []", `web 198.18.0.1 [\027.test] [old.test]`}
	b := load()
	expectChanges(t, b, want...)

	must.NoError(t, j.rewrite(b))
	text, err := os.ReadFile(string(j))
	must.NoError(t, err)
	if lines := strings.Fields(string(text)); len(lines) != 3 {
		t.Errorf("the rewritten journal has the lines %q", lines)
	}
	if b = load(); b.pods[web] == nil {
		t.Error("the pod lost its UID")
	}
	expectChanges(t, b, want...)
}

func TestAJournalThatCannotBeReadIsAnError(t *testing.T) {
	if err := journal(t.TempDir()).load(newBook()); err == nil {
		t.Error("a folder passed for a journal")
	}
}
