package kube

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/latch-policy/latch/daemon/internal/model"
)

const (
	maxQueuedEvents = 1024
	eventTimeout    = 10 * time.Second
	// Every node sends the Events about policies and labels, so a namespace gets a burst of them, and then one in each interval.
	sharedBurst, sharedInterval = 10, time.Minute
	limitedNamespaces           = 1024
)

// Record implements model.Source. It drops the Event if the queue is full.
func (k *Source) Record(e model.Event) {
	if k.isHub() {
		return // the daemons say the same
	}
	if e.Object.Kind != model.KindPod {
		namespace := cmp.Or(e.Object.Namespace, e.Object.Name)
		limit, known := k.eventLimits.Get(namespace)
		if !known {
			limit = rate.NewLimiter(rate.Every(sharedInterval), sharedBurst)
			k.eventLimits.Add(namespace, limit)
		}
		if !limit.(*rate.Limiter).Allow() {
			return
		}
	}
	select {
	case k.events <- e:
	default:
	}
}

func (k *Source) sendEvents(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case e := <-k.events:
			event := newEvent(e, k.node)
			err := k.client.core.Post().Namespace(event.Namespace).Resource("events").Body(event).Timeout(eventTimeout).Do(ctx).Error()
			if err != nil && !apierrors.IsAlreadyExists(err) && ctx.Err() == nil {
				k.log.Warn("cannot record an Event", "object", e.Object.String(), "error", err)
			}
		}
	}
}

func newEvent(e model.Event, node string) *corev1.Event {
	kind, namespace, now := e.Object.Kind, e.Object.Namespace, metav1.Now()
	if kind == model.KindNamespace {
		// Its owner may not be able to read Events anywhere else.
		namespace = e.Object.Name
	}
	event := &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Namespace: cmp.Or(namespace, metav1.NamespaceDefault)},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: model.APIVersions[kind][0], Kind: kind,
			Namespace: namespace, Name: e.Object.Name, UID: types.UID(e.UID),
		},
		Type:           corev1.EventTypeWarning,
		Reason:         e.Reason,
		Message:        e.Message,
		Source:         corev1.EventSource{Component: "latchd"},
		Count:          1,
		FirstTimestamp: now,
		LastTimestamp:  now,
	}
	if e.Normal {
		event.Type = corev1.EventTypeNormal
	}
	if kind == model.KindPod {
		// Only its node reports on a pod, and a state that recurs must show again.
		event.GenerateName, event.Source.Host = "latch.pod-", node
	} else {
		// Every node arrives at this name, so the cluster gets the Event once.
		digest := sha256.Sum256([]byte(e.UID + e.Message))
		event.Name = fmt.Sprintf("latch.%x", digest[:12])
	}
	return event
}
