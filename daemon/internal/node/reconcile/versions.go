package reconcile

import (
	"maps"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Versions has, for Namespace and each kind of policy, a resource version up to which every change is held. It is read-only.
type Versions map[string]uint64

// advanced returns v as it is after an update.
func (v Versions) advanced(update model.Update) Versions {
	if len(update.Watched) == 0 {
		return v
	}
	next := Versions{}
	maps.Copy(next, v)
	maps.Copy(next, update.Watched)
	return next
}

// VersionsChanged is ready after a snapshot whose Versions differ from the last one's. It serves one reader.
func (l *Loop) VersionsChanged() <-chan struct{} { return l.versionsChanged }

// inKernel returns the versions that the kernel holds once next is published.
func (l *Loop) inKernel(last, next *Snapshot) Versions {
	if held := l.interval.held; !next.InForce() || len(held.Policies)+len(held.Namespaces)+len(held.Services) > 0 {
		return last.Versions
	}
	return l.versions
}
