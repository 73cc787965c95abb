package taint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/pager"
	"k8s.io/client-go/util/retry"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/internal/taints"
)

// A rollback runs only the older release's hooks, and its programs may not know the
// taint. So the hub removes it as it stops for good. Helm would by then have deleted
// the hub's rights, so the chart tells Helm to keep them, and the hub deletes them last.

const (
	// Flag turns tainting on. A Deployment without it has no taints to look after.
	Flag = "taint-after"
	// policyLag covers the time until no API server applies a deleted admission policy.
	policyLag = 3 * time.Second
)

// Exit is for a replica that is stopping. Unless another will take over, it removes
// the taints that Latch set, and then the rights to do so.
func (t *Tainter) Exit(ctx context.Context) error {
	if wanted, err := t.wanted(ctx); wanted || err != nil {
		return err
	}
	t.log.Info("no hub will look after the taints; removing them")
	if err := t.removeAll(ctx, taints.Automatic); err != nil {
		return ignoreLostRights(err)
	}
	select {
	case <-time.After(policyLag):
	case <-ctx.Done():
	}
	if wanted, err := t.wanted(ctx); wanted || err != nil {
		return err
	}
	return ignoreLostRights(t.finish(ctx, taints.Automatic))
}

// Uninstall removes the taints that users set too, since nothing else will. It needs no hub to be running.
func (t *Tainter) Uninstall(ctx context.Context) error { return t.finish(ctx, taints.Any) }

func (t *Tainter) finish(ctx context.Context, remove func(corev1.Taint) bool) error {
	if err := t.removeAll(ctx, remove); err != nil {
		return err
	}
	if err := t.deleteRights(ctx); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("delete the ClusterRole %s: %w", roleName, err)
	}
	return nil
}

// ignoreLostRights takes a refusal to mean that another replica has finished.
func ignoreLostRights(err error) error {
	if apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) {
		return nil
	}
	return err
}

func (t *Tainter) wanted(ctx context.Context) (bool, error) {
	hub, err := t.apps.Deployments(t.Namespace).Get(ctx, hubv1.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	if err != nil {
		return true, ignoreLostRights(err)
	}
	return hub.DeletionTimestamp == nil && slices.ContainsFunc(hub.Spec.Template.Spec.Containers, func(c corev1.Container) bool {
		return slices.ContainsFunc(c.Args, func(arg string) bool { return strings.HasPrefix(arg, "--"+Flag+"=") })
	}), nil
}

func (t *Tainter) removeAll(ctx context.Context, remove func(corev1.Taint) bool) error {
	var patches errgroup.Group
	patches.SetLimit(patchesAtOnce)
	nodes := pager.New(func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
		return t.core.Nodes().List(ctx, opts)
	})
	err := nodes.EachListItem(ctx, metav1.ListOptions{}, func(object runtime.Object) error {
		if node := object.(*corev1.Node); slices.ContainsFunc(node.Spec.Taints, remove) {
			patches.Go(func() error { return t.removeFrom(ctx, node.Name, remove) })
		}
		return nil
	})
	return errors.Join(err, patches.Wait())
}

func (t *Tainter) removeFrom(ctx context.Context, name string, remove func(corev1.Taint) bool) error {
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		node, err := t.core.Nodes().Get(ctx, name, metav1.GetOptions{})
		if err == nil {
			_, err = t.core.Nodes().Patch(ctx, name, types.MergePatchType, taints.Patch(node, remove), metav1.PatchOptions{})
		}
		return err
	})
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("remove the taint from node %s: %w", name, err)
	}
	t.log.Info("removed the taint", "node", name)
	return nil
}

// deleteRights leaves the binding and the account to the garbage collector, since
// to delete any of the three takes away the right to delete the others.
func (t *Tainter) deleteRights(ctx context.Context) error {
	role, err := t.rbac.ClusterRoles().Get(ctx, roleName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	owned := fmt.Appendf(nil, `{"metadata":{"ownerReferences":[{"apiVersion":"rbac.authorization.k8s.io/v1","kind":"ClusterRole","name":%q,"uid":%q}]}}`, role.Name, role.UID)
	account, err := t.core.ServiceAccounts(t.Namespace).Get(ctx, hubv1.Name, metav1.GetOptions{})
	// A hub that stays, but no longer taints, has an account that is Helm's to delete.
	if err == nil && account.Annotations["helm.sh/resource-policy"] == "keep" {
		_, err = t.core.ServiceAccounts(t.Namespace).Patch(ctx, hubv1.Name, types.MergePatchType, owned, metav1.PatchOptions{})
	}
	if err == nil || apierrors.IsNotFound(err) {
		_, err = t.rbac.ClusterRoleBindings().Patch(ctx, roleName, types.MergePatchType, owned, metav1.PatchOptions{})
	}
	if err == nil || apierrors.IsNotFound(err) {
		err = t.rbac.ClusterRoles().Delete(ctx, roleName, metav1.DeleteOptions{})
	}
	return err
}
