package endpoint

import (
	"slices"
	"testing"
	"time"
)

func TestRepairsBackOffAndStartOver(t *testing.T) {
	var b backoff
	now := time.Now()
	repairAndWait := func() time.Duration {
		b.repaired("fought over", now)
		start := now
		for b.waiting("fought over", now) {
			if b.waiting("another", now) {
				t.Fatal("another sandbox waits too")
			}
			now = now.Add(firstBackoff)
		}
		return now.Sub(start)
	}
	var seconds []float64
	for range 8 {
		seconds = append(seconds, repairAndWait().Seconds())
	}
	if want := []float64{0, 1, 2, 4, 8, 16, 30, 30}; !slices.Equal(seconds, want) {
		t.Errorf("the waits were %v, want %v", seconds, want)
	}
	now = now.Add(time.Minute)
	if wait := repairAndWait(); wait != 0 {
		t.Errorf("after a quiet minute the wait was %s", wait)
	}
}
