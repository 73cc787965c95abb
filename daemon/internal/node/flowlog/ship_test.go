package flowlog

import (
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

func TestTheLogSurvivesFaultsAndStaysBounded(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "logs")
	file := File{Path: filepath.Join(dir, "flows"), MaxBytes: 40}
	denials, err := NewFilter(&adminv1.FlowFilter{Verdicts: []string{"deny"}})
	if err != nil {
		t.Fatal(err)
	}
	h := NewHistory(2)
	s := NewShipper(h, denials, file, slog.New(slog.DiscardHandler))

	add(h, "d1 d2 d3 a1", 100)
	s.ship()
	if s.Lost() != 3 {
		t.Errorf("one record was overtaken and two had nowhere to go, but %d count as lost", s.Lost())
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	for _, words := range []string{"d4 a2", "d5\u009b", "d6"} {
		add(h, words, 0)
		s.ship()
	}
	for path, want := range map[string]string{
		file.Path + ".1": `{"node":"d4","verdict":"deny"} {"node":"d5\u009b","verdict":"deny"}`,
		file.Path:        `{"node":"d6","verdict":"deny"}`,
	} {
		text, err := os.ReadFile(path)
		if got := strings.ReplaceAll(strings.TrimSpace(string(text)), "\n", " "); err != nil || got != want {
			t.Errorf("%s holds %s (%v), want %s", path, got, err, want)
		}
	}
}

func TestAStuckOutputHoldsNothingUp(t *testing.T) {
	everything, err := NewFilter(nil)
	if err != nil {
		t.Fatal(err)
	}
	collector, out := io.Pipe()
	defer collector.Close()
	h := NewHistory(2)
	stop := NewShipper(h, everything, out, slog.New(slog.DiscardHandler)).Start()
	add(h, "d1", 0)
	if _, err := collector.Read(make([]byte, 1)); err != nil {
		t.Fatal(err)
	}
	// The shipper is now in the middle of a write that never ends.
	add(h, "d2 d3 d4", 0)
	mustRead(t, h.Reader(), "d3 d4", Losses{})
	stop()
}
