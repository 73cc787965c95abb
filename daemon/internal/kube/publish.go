package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"net/netip"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// conditionPatch always has a message, since a patch that omits it keeps the old one.
type conditionPatch struct {
	corev1.PodCondition
	Message string `json:"message"`
}

// Publish implements model.Source. The patch names the pod's UID, which cannot
// change, so it fails on another pod of the same name.
func (k *Source) Publish(ctx context.Context, pod *model.Pod, status model.PodStatus, addrs []netip.Addr) error {
	var patch struct {
		Metadata struct {
			UID string `json:"uid"`
		} `json:"metadata"`
		Status struct {
			Conditions []conditionPatch `json:"conditions"`
		} `json:"status"`
	}
	condition := status.Condition(addrs, time.Now())
	patch.Metadata.UID = cmp.Or(pod.Extras().MirrorUID, pod.UID)
	patch.Status.Conditions = []conditionPatch{{condition, condition.Message}}
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	return k.client.core.Patch(types.StrategicMergePatchType).
		Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("status").Body(body).Do(ctx).Error()
}

// ReportAddrs implements model.Source. A node that has yet to register has nowhere to keep them.
func (k *Source) ReportAddrs(ctx context.Context, addrs []netip.Addr) error {
	var list *string // null removes the annotation
	if len(addrs) > 0 {
		list = new(strings.Join(wire.Addrs(addrs), ","))
	}
	body, err := json.Marshal(map[string]map[string]map[string]*string{"metadata": {"annotations": {api.NodeAddresses: list}}})
	if err != nil {
		return err
	}
	err = k.client.core.Patch(types.MergePatchType).Resource("nodes").Name(k.node).Body(body).Do(ctx).Error()
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
