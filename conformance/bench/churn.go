package main

import (
	"sync"
	"time"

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
func churn(cluster *bigcluster.Cluster, write func(object runtime.Object, deleted bool) time.Time, during func()) (changes int) {
	var steps []bigcluster.Change
	next := func(int) {
		if len(steps) == 0 {
			steps = cluster.Replace()
		}
		write(steps[0].Object, steps[0].Deleted)
		steps, changes = steps[1:], changes+1
	}
	meanwhile(changesPerSecond, next, during)
	for len(steps) > 0 {
		next(0)
	}
	return changes
}
