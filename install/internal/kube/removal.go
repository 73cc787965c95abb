package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/client-go/rest"
)

// FinishRemoval waits until the DaemonSet that cleans nodes is ready on all of
// them, then deletes it. If ctx ends first, the DaemonSet stays, so that a node
// that is down is cleaned when it returns.
func (c Client) FinishRemoval(ctx context.Context, namespace, name string) error {
	var last error
	for {
		err := c.finishRemoval(ctx, namespace, name)
		if err == nil {
			return nil
		}
		if last == nil || ctx.Err() == nil && err.Error() != last.Error() {
			slog.Info("waiting", "reason", err)
			last = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w; DaemonSet %s stays to clean the rest; delete it once all its pods are ready", last, name)
		case <-time.After(500 * time.Millisecond):
		}
	}
}

func (c Client) finishRemoval(ctx context.Context, namespace, name string) error {
	request := func(verb string) rest.Result {
		return c.rest.Verb(verb).AbsPath("/apis/apps/v1").Namespace(namespace).Resource("daemonsets").Name(name).Do(ctx)
	}
	var set appsv1.DaemonSet
	if err := request(http.MethodGet).Into(&set); err != nil {
		return err
	}
	if set.Status.ObservedGeneration < set.Generation {
		return errors.New("no node is clean yet")
	}
	if clean, all := set.Status.NumberReady, set.Status.DesiredNumberScheduled; clean < all {
		return fmt.Errorf("%d of %d nodes are clean", clean, all)
	}
	return request(http.MethodDelete).Error()
}
