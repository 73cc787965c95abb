package fqdn

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/daemon/internal/sandboxed"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) { sandboxed.Main(m) }

// fixture is a cache over real maps, under a fake clock.
type fixture struct {
	*Cache
	t    *testing.T
	dp   *datapath.Datapath
	path string
}

func openDatapath(t *testing.T) *datapath.Datapath {
	config := datapath.DefaultConfig()
	config.Dir = sandboxed.BPFDir(t)
	dp, err := datapath.Open(config, slog.New(slog.DiscardHandler))
	must.NoError(t, err)
	t.Cleanup(dp.Close)
	return dp
}

func withCache(t *testing.T, dp *datapath.Datapath, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t, dp: dp, path: filepath.Join(t.TempDir(), "names.jsonl")}
		f.restart()
		test(f)
	})
}

func (f *fixture) restart() {
	cache, err := NewCache(f.path, f.dp)
	must.NoError(f.t, err)
	f.Cache = cache
}

// rule accepts domain names on some TCP ports.
func rule(domains string, ports ...uint16) model.Rule {
	r := model.Rule{Action: model.Accept}
	for domain := range strings.FieldsSeq(domains) {
		r.Peers = append(r.Peers, model.Peer{Domain: domain})
	}
	for _, port := range ports {
		r.Ports = append(r.Ports, model.Port{Protocol: model.TCP, First: port, Last: port})
	}
	return r
}

// compile returns what a pod gets from a cluster policy with these egress rules.
func (f *fixture) compile(rules ...model.Rule) *compile.Domains {
	policy := &model.Policy{Kind: model.KindClusterPolicy, Key: model.Key{Name: "names"}, Subject: model.PodSelector{Namespaces: labels.Everything(), Pods: labels.Everything()}}
	policy.Sides[model.Egress].Rules = rules
	state := model.NewState()
	state.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{policy.ObjectID(): policy}})
	state.SetSandbox("sandbox", &model.Sandbox{Pod: &model.Pod{Key: web.Key, UID: web.UID}})
	compiler := compile.New(f.dp.Salt(), f.dp.RowBudget(), f.dp.AddressRoom())
	compiler.Update(state)
	domains := compiler.Result().Pod(web).Domains
	if domains == nil {
		f.t.Fatalf("the rules were refused: %q", compiler.Result().Problems)
	}
	return domains
}

// enforce gives web and db the rules.
func (f *fixture) enforce(rules ...model.Rule) {
	domains := f.compile(rules...)
	f.Prepare(map[model.PodID]*compile.Domains{web: domains, db: domains})
	f.Commit()
}

// hear gives a pod an answer, whose question is the first record's owner.
func (f *fixture) hear(pod model.PodID, minTTL time.Duration, records ...string) error {
	return f.learn(pod, readAnswer(pack(f.t, answer(f.t, strings.Fields(records[0])[0], records...))), minTTL)
}

// pass lets time pass, with an expiry each second, and returns the last one's error.
func (f *fixture) pass(seconds int) (err error) {
	for range seconds {
		time.Sleep(time.Second)
		_, err = f.expire(time.Now())
	}
	return err
}

func (f *fixture) kernel() tables.Tables {
	have, err := f.dp.ReadNames()
	must.NoError(f.t, err)
	return have
}

// expectOpen wants the kernel to allow new connections by just these, each written as "pod address".
func (f *fixture) expectOpen(want ...string) {
	f.t.Helper()
	salt := compile.Salt(f.dp.Salt())
	pods := map[tables.Owner]string{salt.Owner(web): web.Name, salt.Owner(db): db.Name}
	var got []string
	for key, value := range f.kernel().Names {
		if value.Opening != 0 {
			got = append(got, fmt.Sprint(pods[key.Owner], " ", key.Addr))
		}
	}
	slices.Sort(got)
	if !slices.Equal(got, want) {
		f.t.Errorf("the kernel allows %q, want %q", got, want)
	}
}

func TestAnAddressDeniedForLackOfRowsIsReportedUntilItFits(t *testing.T) {
	withCache(t, openDatapath(t), func(f *fixture) {
		var ports []uint16
		for port := range uint16(tables.MaxLearnedRows / 16) {
			ports = append(ports, 1+2*port)
		}
		// Each set of names has a table of its own, and every table has the first rule's ports.
		rules := []model.Rule{rule("*.test", ports...)}
		for n := range 16 {
			rules = append(rules, rule(fmt.Sprintf("n%d.test", n), 2))
		}
		f.enforce(rules...)
		for n := range 15 {
			must.NoError(f.t, f.hear(db, 0, fmt.Sprintf("n%d.test. 10 A %s", n, addr(n))))
		}
		must.NoError(f.t, f.hear(web, 0, "n15.test. 3600 A 192.0.2.1"))
		if err := f.pass(12); !errors.Is(err, errNoRows) {
			f.t.Errorf("while the address is denied, expiry reports %v", err)
		}
		f.expectOpen()
		if trimmable, _ := f.expire(time.Now()); !trimmable {
			f.t.Error("the lack of rows stops the trim that would free some")
		}
		must.NoError(f.t, f.trim([]model.PodID{web, db}, nil))
		must.NoError(f.t, f.pass(2))
		f.expectOpen("web 192.0.2.1")
	})
}

func TestAJournalThatCannotBeWrittenStopsNeitherLearningNorTrimming(t *testing.T) {
	withCache(t, openDatapath(t), func(f *fixture) {
		f.enforce(rule("a.test", 443))
		must.NoError(f.t, os.Mkdir(f.path, 0o700))
		if err := f.hear(web, 0, "a.test. 60 A 192.0.2.1"); err == nil {
			f.t.Error("an answer hid the failure")
		}
		f.expectOpen("web 192.0.2.1")
		if trimmable, err := f.expire(time.Now()); !trimmable || err == nil {
			f.t.Errorf("expiry returns %t and %v, want a trim and the failure", trimmable, err)
		}
		must.NoError(f.t, os.Remove(f.path))
		must.NoError(f.t, f.pass(1))
		f.restart()
		f.enforce(rule("a.test", 443))
		f.expectOpen("web 192.0.2.1")
	})
}

func TestADeletedJournalComesBackWhole(t *testing.T) {
	dp := openDatapath(t)
	for name, restore := range map[string]func(*fixture) error{
		"at an expiry": func(f *fixture) error { return f.pass(1) },
		"at an answer": func(f *fixture) error { return f.hear(web, 0, "a.test. 90 A 192.0.2.1") },
	} {
		t.Run(name, func(t *testing.T) {
			withCache(t, dp, func(f *fixture) {
				f.enforce(rule("a.test", 443))
				must.NoError(f.t, f.hear(web, 0, "a.test. 60 A 192.0.2.1"))
				must.NoError(f.t, f.hear(db, 0, "a.test. 60 CNAME b.test.", "b.test. 60 A 192.0.2.2"))
				must.NoError(f.t, os.RemoveAll(filepath.Dir(f.path)))
				must.NoError(f.t, restore(f))
				f.restart()
				f.enforce(rule("a.test", 443))
				must.NoError(f.t, f.hear(db, 0, "b.test. 60 A 192.0.2.3"))
				f.expectOpen("db 192.0.2.2", "db 192.0.2.3", "web 192.0.2.1")
			})
		})
	}
}
