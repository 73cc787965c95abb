package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/latch-policy/latch/internal/taints"
)

// ErrOnlyAutomatic is what ready returns to have only the taint removed that Latch set itself.
var ErrOnlyAutomatic = errors.New("the node has no primary CNI plugin")

// RemoveTaint removes Latch's taints from a node whenever it has one and ready
// succeeds, until ctx ends. Provisioners may add the taint again at any time.
func (c Client) RemoveTaint(ctx context.Context, name string, ready func(context.Context) error) {
	var reported string
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		err := c.watchTaint(ctx, name, ready)
		if err == nil || ctx.Err() != nil {
			reported = ""
		} else if err.Error() != reported {
			reported = err.Error()
			slog.Warn("cannot remove the start-up taint yet", "error", err)
		}
	}, time.Second, 1, true)
}

func (c Client) watchTaint(ctx context.Context, name string, ready func(context.Context) error) error {
	// Version 0 starts with the node as the server has it cached. With none, the
	// server first wants a fresh cache, which on an old etcd can take minutes.
	events, err := c.rest.Get().Resource("nodes").Param("watch", "true").Param("resourceVersion", "0").Param("timeoutSeconds", "600").
		Param("fieldSelector", fields.OneTermEqualSelector(metav1.ObjectNameField, name).String()).Watch(ctx)
	if err != nil {
		return fmt.Errorf("watch node %s: %w", name, err)
	}
	defer events.Stop()
	for event := range events.ResultChan() {
		node, ok := event.Object.(*corev1.Node)
		if !ok {
			return fmt.Errorf("watch node %s: %w", name, apierrors.FromObject(event.Object))
		}
		if !slices.ContainsFunc(node.Spec.Taints, taints.Any) {
			continue
		}
		remove := taints.Any
		switch err := ready(ctx); {
		case errors.Is(err, ErrOnlyAutomatic) && slices.ContainsFunc(node.Spec.Taints, taints.Automatic):
			slog.Warn("removing the start-up taint early, in case the primary CNI plugin does not tolerate it")
			remove = taints.Automatic
		case err != nil:
			return err
		}
		patch := c.rest.Patch(types.MergePatchType).Resource("nodes").Name(name).Body(taints.Patch(node, remove))
		if err := patch.Do(ctx).Error(); err != nil {
			return fmt.Errorf("patch node %s: %w", name, err)
		}
		slog.Info("removed the start-up taint", "node", name)
	}
	return nil
}
