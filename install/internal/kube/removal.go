package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedappsv1 "k8s.io/client-go/kubernetes/typed/apps/v1"
)

// FinishRemoval waits until the DaemonSet that cleans nodes is ready on all of
// them, then deletes it. If ctx ends first, the DaemonSet stays, so that a node
// that is down is cleaned when it returns.
func FinishRemoval(ctx context.Context, sets typedappsv1.DaemonSetInterface, name string) error {
	var last error
	for {
		err := finishRemoval(ctx, sets, name)
		if err == nil {
			return nil
		}
		if last == nil || ctx.Err() == nil && err.Error() != last.Error() {
			slog.Info("waiting", "reason", err)
			last = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w; DaemonSet %s stays to clean the rest, and is to be deleted once all its pods are ready", last, name)
		case <-time.After(500 * time.Millisecond):
		}
	}
}

func finishRemoval(ctx context.Context, sets typedappsv1.DaemonSetInterface, name string) error {
	set, err := sets.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if set.Status.ObservedGeneration < set.Generation {
		return errors.New("no node is clean yet")
	}
	if clean, all := set.Status.NumberReady, set.Status.DesiredNumberScheduled; clean < all {
		return fmt.Errorf("%d of %d nodes are clean", clean, all)
	}
	return sets.Delete(ctx, name, metav1.DeleteOptions{})
}
