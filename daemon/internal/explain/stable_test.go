package explain

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
)

func TestASelectorIsNeitherBroadNorTiedToARelease(t *testing.T) {
	for want, c := range map[string]struct{ own, other labels.Set }{
		"app=web,!track":     {labels.Set{"app": "web", "version": "v1"}, labels.Set{"app": "web", "version": "v2", "track": "canary"}},
		"app=web,version=v1": {labels.Set{"app": "web", "version": "v1"}, labels.Set{"app": "web", "version": "v2"}},
		"name=gateway":       {labels.Set{"env": "prod", "name": "gateway"}, nil},
		"env=prod,role=edge": {labels.Set{"env": "prod", "role": "edge", "version": "v1"}, nil},
	} {
		selector, _ := StableSelector([]*model.Pod{{Labels: model.LabelsOf(c.own)}}, []*model.Pod{{Labels: model.LabelsOf(c.other)}})
		if got := metav1.FormatLabelSelector(selector); got != want {
			t.Errorf("%v beside %v: got %s, want %s", c.own, c.other, got, want)
		}
	}
}
