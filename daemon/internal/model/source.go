package model

import (
	"context"
	"net/netip"
	"time"
)

// Source is where the cluster's objects come from: an API server, or a directory of manifests.
type Source interface {
	// Run calls apply, never concurrently, until ctx ends. The first call
	// holds the whole cluster, even if that is empty; until the whole can be
	// had there is no call. Later calls hold what changed. apply keeps the update.
	Run(ctx context.Context, apply func(Update)) error
	// Flush returns once apply has had every change that has reached this machine.
	Flush(ctx context.Context) error
	// Fetch returns the pod that has id's key, or nil if there is none. By then
	// apply has had the pod's Namespace and every policy that can select it, in
	// versions no older than the pod. A cached pod counts only if it has id's UID.
	Fetch(ctx context.Context, id PodID) (*Pod, error)
	// Publish sets a pod's condition, which also tells other nodes its addresses.
	Publish(ctx context.Context, pod *Pod, status PodStatus, addrs []netip.Addr) error
	// ReportAddrs tells other nodes of addresses that this one has, in place of those that it last told them.
	ReportAddrs(ctx context.Context, addrs []netip.Addr) error
	// Record puts an Event on an object. It does not block.
	Record(Event)
	// Status says how far the model can be trusted.
	Status() SourceStatus
}

// SourceStatus describes a source's health.
type SourceStatus struct {
	// Name is the API server's address or the directory's path.
	Name string
	// Hub is the address of the replica that feeds the daemon, if one does.
	Hub string
	// AllServices is set if a source that has any Service is taken to have all, as manifests are.
	AllServices bool
	// Synced is set once the whole cluster has been applied.
	Synced bool
	// StaleSince is when the model stopped following the source, or zero.
	StaleSince time.Time
	// Problems are the reasons for that, and objects that are not enforced as written.
	Problems []string
}

// Event tells an object's owner something, where `kubectl describe` shows it.
type Event struct {
	Object ObjectID
	UID    string
	// Normal is set for good news. Other Events are warnings.
	Normal          bool
	Reason, Message string
}

// Warning returns the Event for a policy that is not enforced as written.
func (p *Policy) Warning(message string) Event {
	return Event{Object: p.ObjectID(), UID: p.UID, Reason: "NotEnforcedAsWritten", Message: message}
}
