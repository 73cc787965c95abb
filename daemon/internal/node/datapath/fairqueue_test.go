package datapath

import (
	"testing"
	"time"
)

func TestATenantsBacklogDelaysAnotherByOneFrameAtMost(t *testing.T) {
	var q fairQueue
	queued := 0
	for q.push("busy", make([]byte, 1000)) {
		queued++
	}
	if queued != maxQueuedBytes/1000 {
		t.Fatalf("the queue took %d frames", queued)
	}
	for round := range 100 {
		if !q.push("quiet", []byte{1}) {
			t.Fatal("another tenant has no room")
		}
		before := 0
		for served := false; !served; {
			q.serve(func(frame []byte) time.Duration {
				served = len(frame) == 1
				if served {
					return time.Microsecond
				}
				before++
				return time.Millisecond
			})
		}
		if before > 1 {
			t.Fatalf("in round %d, %d of the other's frames came first", round, before)
		}
	}
}
