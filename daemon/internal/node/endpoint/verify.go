package endpoint

import (
	"errors"
	"fmt"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// Check fails unless the present policy is enforced on an attachment. A sandbox
// that was adopted has no attachments, and goes by its namespace.
func (c CNI) Check(at reconcile.Attachment, netns string) error {
	if err := c.Ready(); err != nil {
		return err
	}
	sandboxes := c.Loop.Snapshot().Sandboxes
	s := sandboxes.Get(at.ContainerID)
	if s == nil || !slices.Contains(s.Attachments, at) {
		s = adoptedAt(sandboxes, netns, at.Ifname)
	}
	if s == nil {
		return fmt.Errorf("%w: %s of container %s on network %s", ErrUnknownAttachment, at.Ifname, at.ContainerID, at.Network)
	}
	// A runtime may take a failure to be for good, and the next check may repair this.
	if err := errors.Join(c.MissingHooks(s)...); err != nil {
		return fmt.Errorf("%w: %w", ErrTransient, err)
	}
	if s.Phase == reconcile.Learning {
		return fmt.Errorf("%w: pod %s is being adopted", ErrTransient, s.Pod.Key)
	}
	if s.Bypass != "" {
		return fmt.Errorf("%w: %s", ErrUnenforceable, s.Bypass)
	}
	return nil
}

func adoptedAt(sandboxes reconcile.Sandboxes, netns, ifname string) *reconcile.Sandbox {
	network, err := inspectPath(netns)
	if err != nil {
		return nil
	}
	network.Veths = slices.DeleteFunc(network.Veths, func(i podnet.Interface) bool { return i.Name != ifname })
	named := &reconcile.Sandbox{Interfaces: interfacesOf(network)}
	return sandboxes.Find(func(s *reconcile.Sandbox) bool { return s.Adopted && shareVeth(s, named) })
}

// MissingHooks has an error for each of a sandbox's veths that lacks a program, or where it does not run first.
func (n *Node) MissingHooks(s *reconcile.Sandbox) (errs []error) {
	for _, i := range s.Interfaces {
		if i.Virtual() {
			continue
		}
		if !n.Datapath.Attached(i.Index) {
			errs = append(errs, fmt.Errorf("a hook is missing from %s of pod %s", i.Name, s.Pod.Key))
		} else if err := n.Datapath.CheckOrder(i.Index); err != nil {
			errs = append(errs, fmt.Errorf("%s of pod %s: %w", i.Name, s.Pod.Key, err))
		}
	}
	return errs
}
