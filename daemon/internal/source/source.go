// Package source feeds the model, from the Kubernetes API or a folder of manifests.
package source

import (
	"context"
	"net/netip"
	"time"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// Source is where the cluster's objects come from.
type Source interface {
	// Run calls apply, never concurrently, until ctx ends. The first call
	// holds the whole cluster, even if that is empty; until the whole can be
	// had there is no call. Later calls hold what changed.
	Run(ctx context.Context, apply func(cluster.Update)) error
	// Flush returns once every change that has reached this machine is applied.
	Flush(ctx context.Context) error
	// Fetch reads a pod and its namespace past any cache. The pod is nil if
	// there is none, and the namespace if the source does not describe it.
	Fetch(ctx context.Context, key cluster.Key) (*cluster.Pod, *cluster.Namespace, error)
	// Publish tells other nodes a pod's addresses, if the source has a way to.
	Publish(ctx context.Context, pod *cluster.Pod, addrs []netip.Addr) error
	// Warn tells a policy's author that it is not enforced as written, if the
	// source has a way to. It does not block.
	Warn(policy *cluster.Policy, message string)
	// Status says how far the model can be trusted.
	Status() Status
}

// Status describes a source's health.
type Status struct {
	// Name is the API server's address or the folder's path.
	Name string
	// Synced is set once the whole cluster has been applied.
	Synced bool
	// StaleSince is when the model stopped following the source, or zero.
	StaleSince time.Time
	// Problems are the reasons for that, and objects that are not enforced as written.
	Problems []string
}
