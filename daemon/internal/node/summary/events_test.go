package summary

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// eventLab has its own clock.
type eventLab struct {
	events
	now      time.Time
	state    *model.State
	recorded []model.Event
}

func newEventLab() *eventLab {
	l := &eventLab{now: time.Now(), state: model.NewState()}
	l.events = newEvents(Config{Record: func(e model.Event) { l.recorded = append(l.recorded, e) }})
	return l
}

func (l *eventLab) start(namespace, name, uid string) *model.Pod {
	pod := &model.Pod{Key: model.Key{Namespace: namespace, Name: name}, UID: uid}
	l.state.Apply(model.Update{Pods: map[model.Key]*model.Pod{pod.Key: pod}})
	return pod
}

func (l *eventLab) deny(pod *model.Pod) {
	f := egress(pod.Namespace, adminv1.VerdictDeny, adminv1.ReasonIsolated)
	f.Time = timestamppb.New(l.now)
	l.add(pod, connectionOf(f))
}

// after moves the clock, and returns the Events that are then due.
func (l *eventLab) after(d time.Duration) []model.Event {
	l.now, l.recorded = l.now.Add(d), nil
	l.record(l.now, l.state)
	return l.recorded
}

func TestARecreatedPodStartsAfresh(t *testing.T) {
	l := newEventLab()
	old := l.start("shop", "db-0", "old")
	l.deny(old)
	l.after(time.Second)
	l.deny(old)
	next := l.start("shop", "db-0", "next")
	l.deny(next)
	if got := l.after(time.Second); len(got) != 1 || got[0].UID != "next" || !strings.Contains(got[0].Message, "1 connection") {
		t.Errorf("the new pod's first denial made %v", got)
	}
	l.deny(next)
	l.start("shop", "db-0", "last")
	if got := l.after(firstPause); got != nil {
		t.Errorf("a pod that was denied nothing got %v", got)
	}
}

func TestThePauseBetweenEventsGrows(t *testing.T) {
	l := newEventLab()
	pod := l.start("shop", "web", "u")
	var minutes []int
	for minute := range 90 {
		l.deny(pod)
		if l.after(time.Minute) != nil {
			minutes = append(minutes, minute)
		}
	}
	if want := []int{0, 1, 5, 21, 51, 81}; !slices.Equal(minutes, want) {
		t.Errorf("Events came in the minutes %v, want %v", minutes, want)
	}
}

func TestEventsAreRateLimited(t *testing.T) {
	for _, tt := range []struct {
		namespaces, burst int
		interval          time.Duration
	}{{1, 20, 30 * time.Second}, {200, 100, 5 * time.Second}} {
		l := newEventLab()
		for i := range 200 {
			l.deny(l.start(fmt.Sprint("ns", i%tt.namespaces), fmt.Sprint("pod", i), "u"))
		}
		got := []int{len(l.after(0)), len(l.after(tt.interval - time.Second)), len(l.after(2 * time.Second))}
		if want := []int{tt.burst, 0, 1}; !slices.Equal(got, want) {
			t.Errorf("%d namespaces got %v Events, want %v", tt.namespaces, got, want)
		}
	}
}

func TestAnAuditedConnectionHasItsOwnReason(t *testing.T) {
	l, f := newEventLab(), egress("shop", adminv1.VerdictAllow, adminv1.ReasonNotIsolated)
	f.Time, f.Audit = timestamppb.New(l.now), &adminv1.Decision{}
	l.add(l.start("shop", "web", "u"), connectionOf(f))
	if got := l.after(time.Second); len(got) != 1 || got[0].Reason != "TrafficAudited" || !strings.Contains(got[0].Message, "would deny egress to 203.0.113.7") {
		t.Errorf("got %v", got)
	}
}
