package main

import (
	"math/rand/v2"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// A contender does a fixed amount of work inside a host.
type contender struct {
	in   *lab.Host
	work func() error
}

// race returns each contender's CPU nanoseconds in each round. Within a round
// they take turns in a new order, so that drift and noise fall on all alike.
func race(t lab.T, contenders ...contender) []sample {
	samples := make([]sample, len(contenders))
	order := rand.New(rand.NewPCG(1, 1))
	const warmUp = 2
	for round := range warmUp + size(61, 1) {
		for _, i := range order.Perm(len(contenders)) {
			must.NoError(t, contenders[i].in.Do(func() error {
				took, err := cpuTime(contenders[i].work)
				if round >= warmUp {
					samples[i] = append(samples[i], float64(took))
				}
				return err
			}))
		}
	}
	return samples
}

// times returns work that takes a step again and again.
func times(count int, step func(i int) error) func() error {
	return func() error {
		for i := range count {
			if err := step(i); err != nil {
				return err
			}
		}
		return nil
	}
}
