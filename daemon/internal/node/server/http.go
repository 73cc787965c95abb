package server

import (
	"context"

	"github.com/latch-policy/latch/daemon/internal/probe"
)

// Serve offers /metrics and the probes on a TCP address until ctx ends.
func (m *Metrics) Serve(ctx context.Context, address string) error {
	defer m.stop()
	h := m.admin.Health
	return probe.Serve(ctx, address, probe.NewMux(m.registry, map[string]func() error{"/healthz": h.Live, "/livez": h.WantsRestart, "/readyz": h.Ready}))
}
