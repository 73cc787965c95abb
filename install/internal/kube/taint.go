// Package kube holds the installer's two errands at the API server: lifting a
// node's start-up taint, and seeing a removal through.
package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

// TaintKey is the key of the taint that keeps pods off a node until Latch guards it.
const TaintKey = "latch/not-ready"

// LiftTaint removes the taint from a node whenever it has it and ready
// succeeds, until ctx ends. Provisioners may add the taint again at any time.
func LiftTaint(ctx context.Context, nodes typedcorev1.NodeInterface, name string, ready func(context.Context) error) {
	var reported string
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		err := watchTaint(ctx, nodes, name, ready)
		if err == nil || ctx.Err() != nil {
			reported = ""
		} else if err.Error() != reported {
			reported = err.Error()
			slog.Warn("cannot lift the taint yet", "taint", TaintKey, "error", err)
		}
	}, time.Second, 1, true)
}

func watchTaint(ctx context.Context, nodes typedcorev1.NodeInterface, name string, ready func(context.Context) error) error {
	// A watch from no version starts with the node as it is.
	watch, err := nodes.Watch(ctx, metav1.ListOptions{
		FieldSelector:  fields.OneTermEqualSelector(metav1.ObjectNameField, name).String(),
		TimeoutSeconds: new(int64(600)),
	})
	if err != nil {
		return fmt.Errorf("watch node %s: %w", name, err)
	}
	defer watch.Stop()
	for event := range watch.ResultChan() {
		node, ok := event.Object.(*corev1.Node)
		if !ok || !slices.ContainsFunc(node.Spec.Taints, isOurs) {
			continue
		}
		if err := ready(ctx); err != nil {
			return err
		}
		if err := lift(ctx, nodes, node); err != nil {
			return fmt.Errorf("patch node %s: %w", name, err)
		}
		slog.Info("lifted the taint", "taint", TaintKey, "node", name)
	}
	return nil
}

func isOurs(t corev1.Taint) bool { return t.Key == TaintKey }

func lift(ctx context.Context, nodes typedcorev1.NodeInterface, node *corev1.Node) error {
	taints, err := json.Marshal(slices.DeleteFunc(node.Spec.Taints, isOurs))
	if err != nil {
		return err
	}
	// The patch replaces the list, so the version guards taints added meanwhile.
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"spec":{"taints":%s}}`, node.ResourceVersion, taints)
	_, err = nodes.Patch(ctx, node.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
