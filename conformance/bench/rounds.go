package main

import (
	"errors"
	"math/rand/v2"
	"time"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// A contender does a fixed amount of work inside a host. Only work is timed; before and after may be nil.
type contender struct {
	in                  *lab.Host
	before, work, after func() error
}

func orNothing(step func() error) error {
	if step == nil {
		return nil
	}
	return step()
}

// race returns each contender's CPU nanoseconds in each round. Within a round
// they take turns in a new order, so that drift and noise fall on all alike.
// One that is very slow drops out early.
func race(t lab.T, rounds int, contenders ...contender) []sample {
	samples := make([]sample, len(contenders))
	spent := make([]time.Duration, len(contenders))
	order := rand.New(rand.NewPCG(1, 1))
	const warmUp = 2
	for round := range warmUp + size(rounds, 1) {
		for _, i := range order.Perm(len(contenders)) {
			c := contenders[i]
			if spent[i] > 2*time.Second && len(samples[i]) > 4 {
				continue
			}
			must.NoError(t, c.in.Do(func() error {
				if err := orNothing(c.before); err != nil {
					return err
				}
				took, err := cpuTime(c.work)
				spent[i] += took
				if round >= warmUp {
					samples[i] = append(samples[i], float64(took))
				}
				return errors.Join(err, orNothing(c.after))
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
