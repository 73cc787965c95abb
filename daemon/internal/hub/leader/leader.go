// Package leader elects the replica that takes the daemons' reports.
package leader

import (
	"context"
	"log/slog"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
)

const (
	leaseDuration = 15 * time.Second
	renewDeadline = 10 * time.Second
	retryPeriod   = time.Second
)

// Elector stands for the hub's Lease. The holder's identity is its address, to which other replicas redirect.
type Elector struct {
	hubv1.UnimplementedHubServiceServer

	Leases    coordinationclient.LeasesGetter
	Namespace string
	// Owners go on the Lease, so that it is deleted with them.
	Owners []metav1.OwnerReference
	// Address is this replica's HOST:PORT.
	Address string
	Log     *slog.Logger

	mu sync.Mutex
	// term ends when this replica stops leading. It is nil until it first leads.
	term     context.Context
	election *leaderelection.LeaderElector
}

// Run calls lead for each of this replica's terms, one after another, until ctx ends.
// lead's context ends with the term. At the end Run gives up the Lease, after lead has returned.
func (e *Elector) Run(ctx context.Context, lead func(context.Context)) error {
	for ctx.Err() == nil {
		if err := e.stand(ctx, lead); err != nil {
			return err
		}
	}
	return nil
}

// stand waits to be elected, and returns after that term.
func (e *Elector) stand(ctx context.Context, lead func(context.Context)) error {
	elected := make(chan context.Context, 1)
	lock := &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: e.Namespace, Name: hubv1.Name},
		Client:     ownedLeases{e.Leases.Leases(e.Namespace), e.Owners},
		LockConfig: resourcelock.ResourceLockConfig{Identity: e.Address},
	}
	// ReleaseOnCancel would also release after a failed renewal, and prolong the term while it tries.
	election, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock: lock, LeaseDuration: leaseDuration, RenewDeadline: renewDeadline, RetryPeriod: retryPeriod,
		Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: func(term context.Context) { elected <- term }, OnStoppedLeading: func() {}},
	})
	if err != nil {
		return err
	}
	e.mu.Lock()
	e.election = election
	e.mu.Unlock()
	var running sync.WaitGroup
	running.Go(func() { election.Run(ctx) })
	select {
	case <-ctx.Done():
	case term := <-elected:
		e.mu.Lock()
		e.term = term
		e.mu.Unlock()
		e.Log.Info("this replica is the leader")
		lead(term)
		<-term.Done()
		e.Log.Info("this replica is no longer the leader")
	}
	running.Wait()
	if ctx.Err() != nil && election.IsLeader() {
		e.release(context.WithoutCancel(ctx), lock)
	}
	return nil
}

// release spares the next leader the wait for the Lease to expire.
func (e *Elector) release(ctx context.Context, lock resourcelock.Interface) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	record, _, err := lock.Get(ctx)
	if err == nil && record.HolderIdentity == e.Address {
		record.HolderIdentity = ""
		err = lock.Update(ctx, *record)
	}
	if err != nil {
		e.Log.Warn("cannot release the Lease", "error", err)
	}
}

// currentTerm returns nil unless this replica leads.
func (e *Elector) currentTerm() context.Context {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.term == nil || e.term.Err() != nil {
		return nil
	}
	return e.term
}

// Elected reports whether this replica leads.
func (e *Elector) Elected() bool { return e.currentTerm() != nil }

// Hello implements hubv1.HubServiceServer.
func (e *Elector) Hello(context.Context, *hubv1.HelloRequest) (*hubv1.HelloResponse, error) {
	answer := &hubv1.HelloResponse{Elected: e.Elected()}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.election != nil {
		answer.Leader = e.election.GetLeader()
	}
	return answer, nil
}

// ownedLeases creates a Lease with its owners.
type ownedLeases struct {
	coordinationclient.LeaseInterface
	owners []metav1.OwnerReference
}

func (l ownedLeases) Leases(string) coordinationclient.LeaseInterface { return l }

// Create uses PUT, for which RBAC can limit the right to one name. Without a resource version it replaces nothing.
func (l ownedLeases) Create(ctx context.Context, lease *coordinationv1.Lease, _ metav1.CreateOptions) (*coordinationv1.Lease, error) {
	lease.OwnerReferences = l.owners
	return l.Update(ctx, lease, metav1.UpdateOptions{})
}
