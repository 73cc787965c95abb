package kube

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// Publish implements Source. The patch names the pod's UID, which cannot
// change, so it fails on another pod of the same name.
func (k *Source) Publish(ctx context.Context, pod *model.Pod, _ model.PodStatus, addrs []netip.Addr) error {
	texts := make([]string, len(addrs))
	for i, addr := range addrs {
		texts[i] = addr.String()
	}
	var patch struct {
		Metadata struct {
			UID string `json:"uid"`
		} `json:"metadata"`
		Status struct {
			Conditions []corev1.PodCondition `json:"conditions"`
		} `json:"status"`
	}
	patch.Metadata.UID = cmp.Or(pod.MirrorUID, pod.UID)
	patch.Status.Conditions = []corev1.PodCondition{{
		Type:               api.PodCondition,
		Status:             corev1.ConditionTrue,
		Reason:             "PolicyInForce",
		Message:            strings.Join(texts, ","),
		LastTransitionTime: metav1.Now(),
	}}
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	return k.client.core.Patch(types.StrategicMergePatchType).
		Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("status").Body(body).Do(ctx).Error()
}

const (
	maxQueuedWarnings = 256
	warningTimeout    = 10 * time.Second
)

// Record puts an Event on a policy that is not enforced as written. It does not
// wait, and drops the Event if many others are queued.
func (k *Source) Record(e model.Event) {
	select {
	case k.warnings <- e:
	default:
	}
}

func (k *Source) sendWarnings(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case w := <-k.warnings:
			event := eventOf(w)
			err := k.client.core.Post().Namespace(event.Namespace).Resource("events").Body(event).Timeout(warningTimeout).Do(ctx).Error()
			if err != nil && !apierrors.IsAlreadyExists(err) && ctx.Err() == nil {
				k.log.Warn("cannot put an Event on a policy", "policy", w.Object.String(), "error", err)
			}
		}
	}
}

// event has a name that every node arrives at, so that the cluster gets it once.
func eventOf(w model.Event) *corev1.Event {
	kind := w.Object.Kind
	digest, now := sha256.Sum256([]byte(w.UID+w.Message)), metav1.Now()
	return &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: cmp.Or(w.Object.Namespace, metav1.NamespaceDefault),
			Name:      fmt.Sprintf("latch.%x", digest[:12]),
		},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: model.APIVersions[kind][0], Kind: kind,
			Namespace: w.Object.Namespace, Name: w.Object.Name, UID: types.UID(w.UID),
		},
		Type:           corev1.EventTypeWarning,
		Reason:         w.Reason,
		Message:        w.Message,
		Source:         corev1.EventSource{Component: "latchd"},
		Count:          1,
		FirstTimestamp: now,
		LastTimestamp:  now,
	}
}
