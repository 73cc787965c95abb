package kube

import (
	"context"
	"encoding/json"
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
)

// The keys of the taints that keep pods off a node until Latch enforces policy there.
const (
	TaintKey = "latch/not-ready"
	// AutoscalerTaintKey has the prefix by which Cluster Autoscaler knows that a taint is temporary.
	AutoscalerTaintKey = "startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready"
)

// RemoveTaint removes those taints from a node whenever it has one and ready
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
		if !slices.ContainsFunc(node.Spec.Taints, isOurs) {
			continue
		}
		if err := ready(ctx); err != nil {
			return err
		}
		if err := c.untaint(ctx, node); err != nil {
			return fmt.Errorf("patch node %s: %w", name, err)
		}
		slog.Info("removed the start-up taint", "node", name)
	}
	return nil
}

func isOurs(t corev1.Taint) bool { return t.Key == TaintKey || t.Key == AutoscalerTaintKey }

func (c Client) untaint(ctx context.Context, node *corev1.Node) error {
	taints, err := json.Marshal(slices.DeleteFunc(node.Spec.Taints, isOurs))
	if err != nil {
		return err
	}
	// The patch replaces the list, so the version protects taints added meanwhile.
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"spec":{"taints":%s}}`, node.ResourceVersion, taints)
	return c.rest.Patch(types.MergePatchType).Resource("nodes").Name(node.Name).Body(patch).Do(ctx).Error()
}
