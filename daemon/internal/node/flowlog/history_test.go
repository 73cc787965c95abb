package flowlog

import (
	"strings"
	"testing"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

// add records one flow for each word: a denial if it starts with d.
func add(h *History, words string, lost uint64) {
	var flows []*adminv1.Flow
	for _, word := range strings.Fields(words) {
		flow := &adminv1.Flow{Node: word, Verdict: adminv1.VerdictAllow}
		if word[0] == 'd' {
			flow.Verdict = adminv1.VerdictDeny
		}
		flows = append(flows, flow)
	}
	h.Add(flows, lost)
}

func mustRead(t *testing.T, r *Reader, want string, wantLost Losses) {
	t.Helper()
	flows, lost := r.Read()
	var words []string
	for flow := range flows {
		words = append(words, flow.Node)
	}
	if got := strings.Join(words, " "); got != want || lost != wantLost {
		t.Errorf("read %q and lost %+v, want %q and %+v", got, lost, want, wantLost)
	}
}

func TestAllowedTrafficDoesNotPushOutDenials(t *testing.T) {
	h := NewHistory(2)
	add(h, "a1 d1 a2 a3 a4 d2 a5", 0)
	mustRead(t, h.Reader(), "d1 a4 d2 a5", Losses{})
}

func TestAnOvertakenReaderIsToldWhatItLost(t *testing.T) {
	h := NewHistory(2)
	slow, quick := h.Reader(), h.Reader()
	add(h, "a1 a2", 0)
	mustRead(t, quick, "a1 a2", Losses{})
	add(h, "a3 a4", 10)
	mustRead(t, quick, "a3 a4", Losses{Upstream: 10})
	mustRead(t, slow, "a3 a4", Losses{Upstream: 10, Overtaken: 2})
	mustRead(t, slow, "", Losses{})
}

func TestAReaderIsWokenOnlyByNews(t *testing.T) {
	h := NewHistory(2)
	r := h.Reader()
	for _, words := range []string{"", "a1", ""} {
		r.Read()
		add(h, words, 0)
		woken := false
		select {
		case <-r.Changed():
			woken = true
		default:
		}
		if woken != (words != "") {
			t.Errorf("after %q: woken is %v", words, woken)
		}
	}
}
