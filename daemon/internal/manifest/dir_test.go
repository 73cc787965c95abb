package manifest

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/model/modeltest"
	"github.com/latch-policy/latch/internal/must"
)

func policyNamed(name string, port int) string {
	return fmt.Sprintf("---\napiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: %s}\nspec: {ingress: [ports: [port: %d]]}\n", name, port)
}

const noObjects = "# Nothing.\n"

func podNamed(name string) string {
	return fmt.Sprintf("---\n{apiVersion: v1, kind: Pod, metadata: {name: %s}}\n", name)
}

func newDir(dir string) *Dir { return NewDir(dir, slog.New(slog.DiscardHandler)) }

func TestDirSendsEverythingFirstAndThenOnlyChanges(t *testing.T) {
	dir := t.TempDir()
	r := modeltest.Record(t, newDir(dir))
	r.Flushed("[]")
	write(t, dir+"/a.yaml", policyNamed("a", 80)+policyNamed("b", 80))
	r.Next("[policy default/a, policy default/b]")
	write(t, dir+"/a.yaml", "# A comment.\n"+policyNamed("a", 80)+policyNamed("b", 81))
	r.Flushed("[policy default/b]")
	write(t, dir+"/new/nested/pod.yaml", podNamed("web"))
	r.Next("[pod default/web]")
	for _, name := range []string{".a.yaml.swp", "a.yaml~", "#a.yaml#", ".#a.yaml", "a.yaml.tmp", "4913", ".git/a.yaml"} {
		write(t, filepath.Join(dir, name), "not: [a manifest")
	}
	must.NoError(t, os.Symlink(dir, dir+"/new/loop"))
	r.Flushed("")
	must.NoError(t, os.RemoveAll(dir+"/new"))
	r.Flushed("[-pod default/web]")
	must.NoError(t, os.Remove(dir+"/a.yaml"))
	r.Flushed("[-policy default/a, -policy default/b]")
	if !r.Healthy() {
		t.Errorf("status = %+v", r.Status())
	}
}

func TestFlushSeesEveryRewriteOfTheSameSize(t *testing.T) {
	dir := t.TempDir()
	r := modeltest.Record(t, newDir(dir))
	r.Flushed("[]")
	for port := 100; port < 200; port++ {
		write(t, dir+"/a.yaml", policyNamed("a", port))
		must.NoError(t, os.Chtimes(dir+"/a.yaml", time.Unix(1, 0), time.Unix(1, 0)))
		r.Flushed("[policy default/a]")
	}
}

func TestABrokenEditKeepsItsFilesLastGoodObjects(t *testing.T) {
	dir := t.TempDir()
	write(t, dir+"/a.yaml", policyNamed("a", 80)+policyNamed("b", 80))
	var log strings.Builder
	r := modeltest.Record(t, NewDir(dir, slog.New(slog.NewTextHandler(&log, nil))))
	r.Flushed("[policy default/a, policy default/b]")

	write(t, dir+"/a.yaml", policyNamed("a", 81)+policyNamed("b", 70000))
	write(t, dir+"/c.yaml", policyNamed("c", 80))
	r.Flushed("[policy default/c]")
	r.Flushed("")
	want := dir + "/a.yaml: NetworkPolicy default/b: spec.ingress[0].ports[0].port: Invalid value: 70000"
	if !r.HasProblem(want) || r.Status().StaleSince.IsZero() || strings.Count(log.String(), want) != 1 {
		t.Errorf("status = %+v, log = %s, want once in each: %s", r.Status(), &log, want)
	}

	write(t, dir+"/a.yaml", policyNamed("a", 81)+policyNamed("b", 80))
	r.Flushed("[policy default/a]")
	if !r.Healthy() {
		t.Errorf("status = %+v", r.Status())
	}
}

func TestNothingIsAppliedUntilEveryFileHasBeenGood(t *testing.T) {
	dir := t.TempDir() + "/manifests"
	r := modeltest.Record(t, newDir(dir))
	r.Flushed("")
	if !r.HasProblem("no such file or directory") {
		t.Errorf("status = %+v", r.Status())
	}
	write(t, dir+".new/a.yaml", podNamed("web"))
	write(t, dir+".new/b.yaml", policyNamed("b", 0))
	must.NoError(t, os.Symlink("nowhere", dir+".new/c.yaml"))
	must.NoError(t, os.Rename(dir+".new", dir))
	r.Flushed("")
	_, err := r.Fetch(t.Context(), model.PodID{Key: model.Key{Namespace: "default", Name: "web"}})
	if err == nil || r.Status().Synced || !r.HasProblem("b.yaml") || !r.HasProblem("c.yaml") {
		t.Errorf("Fetch = %v, status = %+v", err, r.Status())
	}
	write(t, dir+"/b.yaml", policyNamed("b", 80))
	must.NoError(t, os.Remove(dir+"/c.yaml"))
	r.Flushed("[pod default/web, policy default/b]")

	must.NoError(t, os.Rename(dir, dir+".old"))
	r.Flushed("")
	if r.Status().StaleSince.IsZero() {
		t.Errorf("without its directory, status = %+v", r.Status())
	}
}

func TestADuplicateIsRefusedUntilTheOriginalGoes(t *testing.T) {
	dir := t.TempDir()
	write(t, dir+"/z.yaml", policyNamed("a", 80))
	r := modeltest.Record(t, newDir(dir))
	r.Flushed("[policy default/a]")
	write(t, dir+"/b.yaml", policyNamed("a", 81)+policyNamed("b", 80))
	r.Flushed("")
	if want := "b.yaml: NetworkPolicy default/a: also defined in " + dir + "/z.yaml"; !r.HasProblem(want) {
		t.Errorf("status = %+v, want %s", r.Status(), want)
	}
	must.NoError(t, os.Remove(dir+"/z.yaml"))
	r.Flushed("[policy default/a, policy default/b]")
}

// stepper scans a directory by a clock of the test's own.
type stepper struct {
	*Dir
	t   *testing.T
	now time.Time
}

func newStepper(t *testing.T, files map[string]string) *stepper {
	s := &stepper{Dir: newDir(t.TempDir()), t: t, now: time.Now()}
	for name, text := range files {
		s.write(name, text)
	}
	s.sync(s.now, false, func(model.Update) {})
	return s
}

func (s *stepper) path(name string) string { return filepath.Join(s.dir, name) }
func (s *stepper) write(name, text string) { write(s.t, s.path(name), text) }

func (s *stepper) after(pause time.Duration, want string) {
	s.t.Helper()
	s.now = s.now.Add(pause)
	var got string
	s.sync(s.now, false, func(u model.Update) { got += modeltest.Summary(u) })
	if got != want {
		s.t.Fatalf("update = %q, want %q; problems: %q", got, want, s.Status().Problems)
	}
}

func TestAnEditorsSaveDropsNothing(t *testing.T) {
	both := policyNamed("a", 80) + podNamed("web")
	for name, begin := range map[string]func(*stepper){
		"renamed away": func(s *stepper) { must.NoError(s.t, os.Rename(s.path("a.yaml"), s.path("a.yaml~"))) },
		"emptied":      func(s *stepper) { s.write("a.yaml", "") },
		"cut short":    func(s *stepper) { s.write("a.yaml", policyNamed("a", 80)) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newStepper(t, map[string]string{"a.yaml": both})
			for _, saved := range []string{both, both, "broken: ["} {
				begin(s)
				s.after(0, "")
				s.after(settleTime/2, "")
				s.write("a.yaml", saved)
				s.after(0, "")
				s.after(time.Hour, "")
			}
		})
	}
}

func (s *stepper) wantProblem(want string) {
	s.t.Helper()
	if got := strings.Join(s.Status().Problems, "\n"); !strings.Contains(got, want) || want == "" && got != "" {
		s.t.Fatalf("problems = %q, want %q", got, want)
	}
}

func TestAFailedExportKeepsItsFilesLastGoodObjects(t *testing.T) {
	const empty, foreign = "the file is empty", "the file no longer holds Kubernetes objects"
	for text, want := range map[string]string{
		"": empty, " \r\n\t\n": empty, "\ufeff": empty, "\xff\xfe": empty, "\xff\xfe\r\x00\n\x00": empty,
		"null\n": foreign, "{}": foreign, "---\n": foreign, "apiVers": foreign, "error: You must be logged in to the server\n": foreign,
	} {
		s := newStepper(t, map[string]string{"a.yaml": policyNamed("a", 80)})
		s.write("a.yaml", text)
		s.after(0, "")
		s.after(time.Hour, "")
		s.wantProblem("a.yaml: " + want)

		must.NoError(t, os.Rename(s.path("a.yaml"), s.path("b.yaml")))
		s.after(0, "")
		s.after(time.Hour, "")
		s.wantProblem("b.yaml: " + want)

		// A file that has the same text is not the same file.
		s.write("c.yaml", text)
		s.after(0, "")
		must.NoError(t, os.Remove(s.path("b.yaml")))
		s.after(0, "")
		s.after(settleTime, "-policy default/a")
	}
}

func TestCommentsOrAnEmptyListRemoveAFilesObjects(t *testing.T) {
	for _, text := range []string{noObjects, "---\n# Source: a.yaml\n", "{apiVersion: v1, kind: List, items: []}"} {
		s := newStepper(t, map[string]string{"a.yaml": policyNamed("a", 80)})
		s.write("a.yaml", text)
		s.after(0, "")
		s.after(settleTime, "-policy default/a")
		s.wantProblem("")
	}
}

func TestAnEmptyFileHoldsUpTheStartButNoLaterChange(t *testing.T) {
	s := newStepper(t, map[string]string{"a.yaml": "", "pod.yaml": podNamed("web")})
	s.after(time.Hour, "")
	s.wantProblem("a.yaml: the file is empty")
	s.write("a.yaml", noObjects)
	s.after(0, "pod default/web")
	s.write("b.yaml", "")
	s.write("c.yaml", policyNamed("c", 80))
	s.after(0, "policy default/c")
	s.wantProblem("b.yaml: the file is empty")
}

func TestFilesThatAreNoManifestsDoNotHoldUpTheStart(t *testing.T) {
	s := newStepper(t, otherFiles)
	s.wantProblem("")
	s.write("a.yaml", policyNamed("a", 80)+"---\n{apiVersion: v1, kind: Pod, metadata: {generateName: test-}}")
	s.after(0, "policy default/a")
}

func TestSeveralFilesShareANamespace(t *testing.T) {
	s := newStepper(t, map[string]string{"a.yaml": namespaceWith("team: a"), "b.yaml": namespaceWith("team: a, env: prod")})
	wantLabels := func(want string) {
		t.Helper()
		got := s.objects[model.ObjectID{Kind: model.KindNamespace, Key: model.Key{Name: "shop"}}].Namespace.Labels.String()
		got = strings.Replace(got, "kubernetes.io/metadata.name=shop,", "", 1)
		if got != want {
			t.Fatalf("labels = %s, want %s", got, want)
		}
	}
	wantLabels("env=prod,team=a")

	// Only the file that brings a conflict is refused.
	s.write("b.yaml", namespaceWith("team: b, env: test"))
	s.write("a.yaml", namespaceWith("team: a, tier: web"))
	s.after(0, "namespace shop")
	s.wantProblem(`b.yaml: Namespace shop: the label "team" has another value in ` + s.path("a.yaml"))
	wantLabels("env=prod,team=a,tier=web")
	s.write("a.yaml", namespaceWith("team: b"))
	s.after(0, "namespace shop")
	wantLabels("env=test,team=b")

	// A file's labels outlast an editor's save, as its objects do.
	must.NoError(t, os.Remove(s.path("b.yaml")))
	s.after(0, "")
	s.after(settleTime, "namespace shop")
	wantLabels("team=b")
}

func TestAFileIsNotReadWhileItIsBeingWritten(t *testing.T) {
	s := newStepper(t, map[string]string{"a.yaml": cleanPolicy})
	out, err := os.Create(s.path("a.yaml"))
	must.NoError(t, err)
	// The first part alone is a valid policy, which opens every port.
	start, rest, _ := strings.Cut(cleanPolicy, "    ports:")
	_, err = out.WriteString(start)
	must.NoError(t, err)
	s.after(0, "")
	s.after(time.Hour, "")
	if problems := s.Status().Problems; len(problems) != 1 || !strings.HasSuffix(problems[0], "a.yaml: still open for writing") {
		t.Errorf("problems = %q", problems)
	}
	_, err = out.WriteString("    ports:" + rest + podNamed("web"))
	must.NoError(t, err)
	must.NoError(t, out.Close())
	s.after(0, "pod default/web")
}

func TestAnObjectThatMovesBetweenFilesIsNeverAbsent(t *testing.T) {
	s := newStepper(t, map[string]string{"a.yaml": policyNamed("a", 80) + policyNamed("b", 80)})
	s.write("a.yaml", policyNamed("a", 80))
	s.after(0, "")
	s.write("b.yaml", policyNamed("b", 80))
	s.after(settleTime/2, "")
	must.NoError(t, os.Rename(s.path("b.yaml"), s.path("c.yaml")))
	s.after(0, "")
	s.after(time.Hour, "")
	if problems := s.Status().Problems; len(problems) > 0 {
		t.Errorf("problems = %q", problems)
	}
}

func TestABrokenFileKeepsItsObjectsWhenRenamed(t *testing.T) {
	s := newStepper(t, map[string]string{"a.yaml": policyNamed("a", 80)})
	s.write("a.yaml", policyNamed("a", 0))
	s.after(0, "")
	must.NoError(t, os.Rename(s.path("a.yaml"), s.path("b.yaml")))
	s.after(0, "")
	s.after(time.Hour, "")
	s.write("b.yaml", policyNamed("a", 81))
	s.after(0, "policy default/a")
}

func TestEachRemovalWaitsItsOwnTime(t *testing.T) {
	s := newStepper(t, map[string]string{"a.yaml": policyNamed("a", 80), "b.yaml": policyNamed("b", 80)})
	s.write("a.yaml", policyNamed("c", 80))
	s.after(0, "")
	s.write("b.yaml", noObjects)
	s.after(settleTime/2, "")
	s.after(settleTime/2, "-policy default/a, policy default/c")
	s.after(settleTime/2, "-policy default/b")
}

func TestSavesThatOverlapNeitherStarveAChangeNorEndAFlushEarly(t *testing.T) {
	files := map[string]string{"a.yaml": policyNamed("a", 80), "b.yaml": policyNamed("b", 80)}
	s := newStepper(t, files)
	s.write("pod.yaml", podNamed("web"))
	began := s.now
	var applied string
	for turn := 0; applied == ""; turn++ {
		s.write("a.yaml", files["a.yaml"])
		s.write("b.yaml", files["b.yaml"])
		s.write([]string{"a.yaml", "b.yaml"}[turn%2], noObjects)
		now := began.Add(time.Duration(turn) * settleTime / 2)
		unsettled := s.sync(now, true, func(u model.Update) { applied = modeltest.Summary(u) })
		if applied == "" && (!unsettled.Equal(began) || turn > 10) {
			t.Fatalf("at turn %d the pod is still held back, and Flush waits for changes since %s", turn, unsettled)
		}
	}
	if applied != "pod default/web" {
		t.Errorf("update = %q", applied)
	}
}

func TestAMoveThatMustWaitHoldsBackTheFileThatItLeaves(t *testing.T) {
	s := newStepper(t, map[string]string{
		"a.yaml": policyNamed("a", 80) + policyNamed("removed", 80), "b.yaml": policyNamed("b", 80), "due.yaml": policyNamed("due", 80),
	})
	s.write("due.yaml", noObjects)
	s.after(0, "")
	s.write("a.yaml", noObjects)
	s.write("b.yaml", noObjects)
	s.write("both.yaml", policyNamed("a", 80)+policyNamed("b", 80))
	s.after(settleTime, "-policy default/due")
	s.after(settleTime, "-policy default/removed")
}

func TestAConfigMapSwapIsOneUpdate(t *testing.T) {
	s := newStepper(t, map[string]string{
		"..1/a.yaml": policyNamed("a", 80), "..1/sub/b.yaml": policyNamed("b", 80), "..1/sub/c.yaml": policyNamed("c", 80),
		"..2/a.yaml": policyNamed("a", 81), "..2/sub/b.yaml": policyNamed("b", 81),
	})
	for link, target := range map[string]string{"..data": "..1", "..data_tmp": "..2", "a.yaml": "..data/a.yaml", "sub": "..data/sub"} {
		must.NoError(t, os.Symlink(target, s.path(link)))
	}
	s.after(0, "policy default/a, policy default/b, policy default/c")
	must.NoError(t, os.Rename(s.path("..data_tmp"), s.path("..data")))
	must.NoError(t, os.RemoveAll(s.path("..1")))
	s.after(0, "")
	s.after(settleTime, "-policy default/c, policy default/a, policy default/b")
}

// startPods has 20 callers write 200 manifests and fetch each at once.
func startPods(t testing.TB, f *Dir) {
	// A file that is being written holds up the first read, and until then Fetch fails.
	must.NoError(t, f.Flush(t.Context()))
	var callers sync.WaitGroup
	for caller := range 20 {
		callers.Go(func() {
			for i := range 10 {
				name := fmt.Sprintf("pod-%d-%d", caller, i)
				if err := os.WriteFile(filepath.Join(f.dir, name+".yaml"), []byte(podNamed(name)), 0o644); err != nil {
					t.Error(err)
				}
				if pod, err := f.Fetch(t.Context(), model.PodID{Key: model.Key{Namespace: "default", Name: name}}); pod == nil {
					t.Errorf("Fetch(%s) found no pod: %v", name, err)
				}
			}
		})
	}
	callers.Wait()
}

func TestFetchFindsWhatWasJustWritten(t *testing.T) {
	f := newDir(t.TempDir())
	r := modeltest.Record(t, f)
	startPods(t, f)
	r.Take()
	write(t, f.dir+"/ns.yaml", "{apiVersion: v1, kind: Namespace, metadata: {name: default, labels: {a: b}}}")
	pod, err := f.Fetch(t.Context(), model.PodID{Key: model.Key{Namespace: "default", Name: "absent"}})
	if got := r.Take(); pod != nil || got != "[namespace default]" || err != nil {
		t.Errorf("Fetch = %v, %v after %q, want only the namespace", pod, err, got)
	}
}

func BenchmarkDirStarts200Pods(b *testing.B) {
	for b.Loop() {
		f := newDir(b.TempDir())
		modeltest.Record(b, f)
		startPods(b, f)
	}
}

func BenchmarkFlushOf200UnchangedFiles(b *testing.B) {
	f := newDir(b.TempDir())
	modeltest.Record(b, f)
	startPods(b, f)
	for b.Loop() {
		must.NoError(b, f.Flush(b.Context()))
	}
}
