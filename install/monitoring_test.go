//go:build e2e

package install_test

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/internal/must"
)

func TestMonitoringObjects(t *testing.T) {
	var kinds []string
	for _, document := range render(t, "chart", "monitoring.yaml", `
metrics: {expose: true}
monitoring: {podMonitor: true, alerts: true, dashboard: true, labels: {release: watcher}}`) {
		var object struct {
			Kind     string
			Metadata metav1.ObjectMeta
			Data     map[string]string
			Spec     struct {
				Groups []struct{ Rules []struct{ Expr string } }
			}
		}
		must.NoError(t, yaml.Unmarshal([]byte(document), &object))
		kinds = append(kinds, object.Kind)
		switch {
		case object.Metadata.Labels["release"] != "watcher":
			t.Errorf("the %s lacks the label:\n%s", object.Kind, document)
		case object.Kind == "ConfigMap" && (!json.Valid([]byte(object.Data["latch.json"])) || object.Metadata.Labels["grafana_dashboard"] != "1"):
			t.Errorf("Grafana would not load:\n%s", document)
		case object.Kind == "PrometheusRule" && (len(object.Spec.Groups) == 0 || len(object.Spec.Groups[0].Rules) == 0):
			t.Errorf("no rules in:\n%s", document)
		}
	}
	slices.Sort(kinds)
	if !slices.Equal(kinds, []string{"ConfigMap", "PodMonitor", "PrometheusRule"}) {
		t.Errorf("rendered %v", kinds)
	}
}

func TestAPodMonitorNeedsExposedMetrics(t *testing.T) {
	out, err := template(t, "chart", "monitoring: {podMonitor: true}").CombinedOutput()
	if err == nil || !strings.Contains(string(out), "metrics.expose") {
		t.Errorf("%v\n%s", err, out)
	}
}
