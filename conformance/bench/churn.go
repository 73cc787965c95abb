package main

import (
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/latch-policy/latch/conformance/internal/bigcluster"
)

const changesPerSecond = 500

// meanwhile takes a step at a steady rate for as long as during runs.
func meanwhile(perSecond int, step func(n int), during func()) {
	stop := make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		for steps, began := 0, time.Now(); ; steps++ {
			select {
			case <-stop:
				return
			case <-time.After(time.Until(began.Add(time.Duration(steps) * time.Second / time.Duration(perSecond)))):
				step(steps)
			}
		}
	})
	defer wg.Wait()
	defer close(stop)
	during()
}

// churn replaces remote pods for as long as during runs, and returns how many changes it made.
// Replacements overlap, so that slow writes do not lower the rate.
func churn(perSecond int, cluster *bigcluster.Cluster, write func(object runtime.Object, deleted bool) time.Time, during func()) (changes int) {
	const stepsEach = 5
	var replacing errgroup.Group
	replacing.SetLimit(128)
	meanwhile(perSecond/stepsEach, func(int) {
		steps := cluster.Replace()
		changes += len(steps)
		replacing.Go(func() error {
			for _, step := range steps {
				write(step.Object, step.Deleted)
				time.Sleep(100 * time.Millisecond)
			}
			return nil
		})
	}, during)
	_ = replacing.Wait()
	return changes
}
