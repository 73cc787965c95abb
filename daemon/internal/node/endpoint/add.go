package endpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// What can go wrong with a CNI call, besides ErrUnenforceable, health.ErrNotReady and podnet.ErrNoNamespace.
var (
	ErrUnknownPod        = errors.New("pod not known")
	ErrTransient         = errors.New("try again")
	ErrUnknownAttachment = errors.New("attachment not known")
)

// fetchInterval is how often an ADD asks again for a pod that is not there.
const fetchInterval = 250 * time.Millisecond

// CNI serves the plugin's calls.
type CNI struct{ *Node }

// Ready returns nil if ADD can be served, or else the reason.
func (c CNI) Ready() error {
	if status := c.Source.Status(); !status.Synced {
		return fmt.Errorf("%w: waiting for %s", health.ErrNotReady, strings.Join(append([]string{status.Name}, status.Problems...), ": "))
	}
	return c.Health.Ready()
}

// Add enforces policy on the sandbox at netns, and returns once its pod's
// policy is in the kernel. It waits for the pod as long as ctx allows.
func (c CNI) Add(ctx context.Context, at reconcile.Attachment, netns string, id model.PodID) error {
	network, err := inspectPath(netns)
	if err != nil {
		return err
	}
	if way := c.bypass(network); way != "" {
		return fmt.Errorf("%w: %s: %s", ErrUnenforceable, netns, way)
	}
	primary := slices.IndexFunc(network.Veths, func(i podnet.Interface) bool { return i.Name == at.Ifname })
	if primary < 0 {
		return fmt.Errorf("%w: %s has no veth %q that leads to the node; latch must come after the primary CNI in the chain", ErrUnenforceable, netns, at.Ifname)
	}
	pod, err := c.awaitPod(ctx, id)
	if err != nil {
		return err
	}
	if err := reserveMACs(network); err != nil {
		return err
	}
	return c.add(ctx, &reconcile.Sandbox{
		ID: at.ContainerID, Pod: pod, Since: time.Now(), Attachments: []reconcile.Attachment{at},
		Interfaces: interfacesOf(network), Publish: network.Veths[primary].Addrs, Phase: reconcile.Attaching,
	})
}

func inspectPath(path string) (*podnet.Network, error) {
	id, err := podnet.NetnsID(path)
	if err != nil {
		return nil, err
	}
	network, err := podnet.Inspect(id, podnet.VethAt)
	if err != nil {
		return nil, fmt.Errorf("inspect %s: %w", path, err)
	}
	return network, nil
}

// awaitPod returns the pod, once the loop has been given every policy that is older than it.
func (c CNI) awaitPod(ctx context.Context, id model.PodID) (*model.Pod, error) {
	if _, err := c.Loop.Await(ctx, func(s *reconcile.Snapshot) bool { return s.Stage == reconcile.Writing }); err != nil {
		return nil, cmp.Or(c.Ready(), health.ErrNotReady)
	}
	var cause error
	for cause == nil || ctx.Err() == nil {
		pod, err := c.Source.Fetch(ctx, id)
		switch {
		case err != nil && ctx.Err() != nil && cause != nil: // the last cause says more
		case err != nil:
			cause = err
		case pod == nil:
			cause = errors.New("it has no such pod")
		case pod.UID != id.UID && pod.UID != "" && id.UID != "": // a manifest need not have a UID, nor a runtime give one
			cause = fmt.Errorf("its pod of that name has UID %s, not %s", pod.UID, id.UID)
		case pod.HostNetwork:
			return nil, fmt.Errorf("%w: pod %s is on the host's network", ErrUnenforceable, id.Key)
		default:
			return pod, nil
		}
		c.Log.Debug("ADD waits for its pod", "pod", id.Key, "cause", cause)
		select {
		case <-ctx.Done():
		case <-time.After(fetchInterval):
		}
	}
	return nil, fmt.Errorf("%w: %s: looked in %s: %w", ErrUnknownPod, id.Key, c.Source.Status().Name, cause)
}

func (c CNI) add(ctx context.Context, s *reconcile.Sandbox) error {
	lock := c.lockOf(s)
	lock.Lock()
	defer lock.Unlock()
	// The runtime has given up, and its DEL may have come and gone.
	if err := ctx.Err(); err != nil {
		return fmt.Errorf("%w: %w", health.ErrNotReady, err)
	}
	if err := c.repairNode(true); err != nil {
		return fmt.Errorf("%w: %w", health.ErrNotReady, err)
	}
	// While this waited, the sandbox may have gone and another taken its index and address.
	for _, i := range s.Interfaces {
		if now, err := podnet.VethAt(i.Index); err != nil || !i.Same(now) {
			return errors.Join(fmt.Errorf("%w: the sandbox's veth %s has gone", ErrTransient, i.Name), err)
		}
	}
	holders := slices.DeleteFunc(slices.Clone(c.Loop.Snapshot().Sandboxes), func(old *reconcile.Sandbox) bool { return !shareVeth(s, old) })
	for _, old := range holders {
		inherit(s, old)
	}

	// From here each step is finished or undone, whatever becomes of the caller.
	ctx = context.WithoutCancel(ctx)
	err := c.Loop.Add(ctx, s)
	if err == nil { // only now is the model sure to have the pod's policies
		err = c.CheckNetworks(c.Loop.Snapshot().Model, s.Pod)
	}
	for _, i := range s.Interfaces {
		if err == nil {
			err = c.Datapath.Attach(i.Index)
		}
	}
	if err == nil {
		attached := s.Copy()
		attached.Phase = s.Phase.After(reconcile.Attached)
		err = c.Loop.Edit(ctx, func(e *reconcile.Editor) { e.Replace(attached) })
	}
	if err != nil {
		// Otherwise a pod that does not fit would hold up everyone's changes. A failure here is the loop's to report.
		_ = c.Loop.Edit(ctx, func(e *reconcile.Editor) {
			e.Remove(s.ID)
			for _, old := range holders {
				e.Put(old)
			}
		})
	}
	c.Store.Save()
	return err
}

func shareVeth(a, b *reconcile.Sandbox) bool {
	return slices.ContainsFunc(a.Interfaces, func(i reconcile.Interface) bool {
		return slices.ContainsFunc(b.Interfaces, func(other reconcile.Interface) bool { return i.Same(other.Veth) })
	})
}

// inherit gives a sandbox what is known of it from adoption, or from an earlier ADD.
func inherit(s, old *reconcile.Sandbox) {
	if old.Pod.Same(s.Pod) && old.Phase != reconcile.Learning {
		s.Phase, s.Unseeded = old.Phase, old.Unseeded
	}
	if old.ID != s.ID {
		return
	}
	at := s.Attachments[0]
	others := slices.DeleteFunc(slices.Clone(old.Attachments), func(a reconcile.Attachment) bool { return a == at })
	s.Since, s.Attachments = old.Since, append(others, at)
	// The pod's addresses are those of its first network.
	if len(others) > 0 {
		s.Publish = old.Publish
	}
}
