package datapath

import "testing"

func TestOnlyTheBusiestPodsPayForAFullEventLog(t *testing.T) {
	const limit = 200
	converge := func(rate uint32, flooded int) uint32 {
		for range 10 {
			const quietPods, theirEvents = 20, 5
			rate = nextEventRate(rate, limit, float64(uint32(flooded)*rate+quietPods*min(theirEvents, rate)))
		}
		return rate
	}
	if rate := converge(limit, 2); rate != limit {
		t.Errorf("two floods lowered the cap to %d", rate)
	}
	shared := converge(limit, 100)
	if shared < 4 || shared > 5 {
		t.Errorf("a hundred floods should share what the quiet pods leave of 600, but each gets %d", shared)
	}
	if rate := converge(shared, 0); rate != limit {
		t.Errorf("after the floods the cap is %d", rate)
	}
	if rate := nextEventRate(0, 0, 0); rate != 0 {
		t.Errorf("events were off, and now the cap is %d", rate)
	}
}
