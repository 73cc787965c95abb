package main

import (
	"context"
	"errors"
	"testing"

	"github.com/latch-policy/latch/install/internal/chain"
	"github.com/latch-policy/latch/install/internal/kube"
)

func TestTaintGivesWayOnlyToAMissingPrimary(t *testing.T) {
	down, unchained := errors.New("latchd is down"), errors.New("not chained")
	var daemon, chained error
	ready := readiness(func(context.Context) error { return daemon }, func() error { return chained }, 0)
	for i, step := range []struct{ daemon, chained, want error }{
		{down, chain.ErrNoNetwork, down},
		{down, chain.ErrNoNetwork, down},
		{nil, chain.ErrNoNetwork, chain.ErrNoNetwork},
		{nil, chain.ErrNoNetwork, kube.ErrOnlyAutomatic},
		{nil, unchained, unchained},
		{nil, chain.ErrNoNetwork, chain.ErrNoNetwork},
		{nil, nil, nil},
	} {
		daemon, chained = step.daemon, step.chained
		if got := ready(t.Context()); !errors.Is(got, step.want) {
			t.Errorf("step %d: got %v, want %v", i, got, step.want)
		}
	}
}
