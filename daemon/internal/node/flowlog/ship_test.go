package flowlog

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

func expectFile(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s holds %.200q (%v), want %.200q", path, got, err, want)
	}
}

// denials returns the log's lines for records that flows makes.
func denials(words ...string) (lines string) {
	for _, word := range words {
		lines += `{"node":"` + word + `","verdict":"deny"}` + "\n"
	}
	return lines
}

func TestTheLogSurvivesFaultsAndStaysBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := filepath.Join(t.TempDir(), "logs")
		file := File{Path: filepath.Join(dir, "flows"), MaxBytes: 70}
		h := NewHistory(2)
		var problem error
		s := NewShipper(h, must.Get(wire.NewFilter(&adminv1.FlowFilter{Verdicts: []string{"deny"}})), file, func(err error) { problem = err })
		defer s.Start()()
		synctest.Wait()
		if !errors.Is(problem, fs.ErrNotExist) {
			t.Errorf("before any record, the problem is %v", problem)
		}
		add := func(batches ...string) {
			for _, words := range batches {
				h.Add(flows(words), 100)
				synctest.Wait()
			}
		}
		add("d1 d2 d3 a1", "d4 a2")
		if s.Lost() != 2 {
			t.Errorf("d1 was overtaken and d4 could not be written, but %d count as lost", s.Lost())
		}

		must.NoError(t, os.Mkdir(dir, 0o700))
		time.Sleep(retryInterval)
		synctest.Wait()
		must.NoError(t, problem)
		add("d5\u009b", "d6")
		expectFile(t, file.Path+".1", denials("d2", "d3", `d5\u009b`))
		expectFile(t, file.Path, denials("d6"))
	})
}

func TestAPartialLineIsRemovedBeforeWritingOrRotating(t *testing.T) {
	for _, whole := range []string{"", "one\n", strings.Repeat("line\n", 2000)} {
		for _, partial := range []string{"", "{", strings.Repeat("x", 4095), strings.Repeat("x", 4096), strings.Repeat("x", 10000)} {
			file := File{Path: t.TempDir() + "/flows"}
			must.NoError(t, os.WriteFile(file.Path, []byte(whole+partial), 0o600))
			must.Get(file.Write([]byte("two\n")))
			expectFile(t, file.Path, whole+"two\n")

			file.MaxBytes = 1
			must.NoError(t, os.WriteFile(file.Path, []byte(whole+"two\n"+partial), 0o600))
			must.Get(file.Write([]byte("three\n")))
			expectFile(t, file.Path+".1", whole+"two\n")
			expectFile(t, file.Path, "three\n")
		}
	}
}

// A limit on file size cuts a write short, as a full disk does where space cannot be reserved.
func TestAShortWriteLeavesWholeLines(t *testing.T) {
	file := File{Path: t.TempDir() + "/flows"}
	lines := bytes.Repeat([]byte("123456789\n"), 200_000)
	var usual unix.Rlimit
	must.NoError(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &usual))
	must.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 1_000_005, Max: usual.Max}))
	n, err := file.Write(lines)
	must.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &usual))
	if n != 1_000_000 || !errors.Is(err, unix.EFBIG) {
		t.Errorf("wrote %d bytes, with error %v", n, err)
	}
	expectFile(t, file.Path, string(lines[:1_000_000]))
}

// limitedWriter takes a limited number of bytes, like standard output redirected to a disk.
type limitedWriter struct {
	text []byte
	room int
}

func (w *limitedWriter) Write(p []byte) (int, error) {
	n := min(len(p), w.room)
	w.text, w.room = append(w.text, p[:n]...), w.room-n
	if n < len(p) {
		return n, unix.ENOSPC
	}
	return n, nil
}

func TestAPartialLineOnAStreamIsCompleted(t *testing.T) {
	h, out := NewHistory(4), &limitedWriter{room: 40}
	s := NewShipper(h, must.Get(wire.NewFilter(nil)), out, func(error) {})
	for _, words := range []string{"d1 d2", "d3"} {
		h.Add(flows(words), 0)
		s.ship()
	}
	out.room = 1000
	h.Add(flows("d4"), 0)
	s.ship()
	if string(out.text) != denials("d1", "d2", "d4") || s.Lost() != 1 {
		t.Errorf("lost %d records, and wrote:\n%s", s.Lost(), out.text)
	}
}

func TestAStuckOutputDelaysNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		collector, out := io.Pipe()
		defer collector.Close()
		h := NewHistory(2)
		stop := NewShipper(h, must.Get(wire.NewFilter(nil)), out, func(error) {}).Start()
		synctest.Wait()
		h.Add(flows("d1 d2 d3"), 0)
		expectAnswer(t, h, "", "d2 d3", 0)
		stop()
	})
}
