package cli

import (
	"context"
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
	"github.com/latch-policy/latch/daemon/internal/crd"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

var errNoReports = errors.New("the cluster has no TrafficReport kind: reports need the hub, which the chart installs with hub.enabled")

func (a *app) reportClient() (crd.Client[v1alpha1.TrafficReport], error) {
	config, err := a.kube.config()
	if err != nil {
		return crd.Client[v1alpha1.TrafficReport]{}, err
	}
	return crd.New[v1alpha1.TrafficReport](config, v1alpha1.TrafficReports)
}

// reports reads the TrafficReports of some namespaces or, with none named, of all.
func (a *app) reports(ctx context.Context, namespaces []string) (found []analyze.Observed, _ error) {
	client, err := a.reportClient()
	if err != nil {
		return nil, err
	}
	if len(namespaces) == 0 {
		namespaces = []string{""}
	}
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	var unreadable error
	for _, namespace := range namespaces {
		err := client.List(ctx, namespace, func(report *v1alpha1.TrafficReport) {
			observed, err := observedIn(report)
			found, unreadable = append(found, observed), errors.Join(unreadable, err)
		})
		if apierrors.IsNotFound(err) {
			return nil, errNoReports
		}
		if err != nil {
			return nil, fmt.Errorf("list TrafficReports: %w", err)
		}
	}
	return found, unreadable
}

func observedIn(report *v1alpha1.TrafficReport) (analyze.Observed, error) {
	connections, err := traffic.Connections(report)
	return analyze.Observed{Namespace: report.Namespace, Coverage: report.Coverage, Connections: append([]v1alpha1.Connection{}, connections...)}, err
}

// observed returns the reports behind a model, if that is a cluster's and has any that the user may read.
func (m *modelSource) observed(ctx context.Context, namespaces []string) ([]analyze.Observed, error) {
	if !m.fromAPIServer() {
		return nil, nil
	}
	if len(namespaces) == 0 && m.sight != nil {
		namespaces = m.sight.Namespaces
	}
	found, err := m.app.reports(ctx, namespaces)
	if errors.Is(err, errNoReports) || apierrors.IsForbidden(err) {
		m.app.errOut.linef("note: left out the observed traffic: %v", err)
		return nil, nil
	}
	return found, err
}

// gaps states the period of a report, and what it lacks.
func (p *printer) gaps(o analyze.Observed) {
	p.linef("note: the report of %s covers %s", o.Namespace, traffic.PeriodText(o.Coverage))
	for _, gap := range traffic.Gaps(o.Coverage) {
		p.linef("warning: %s: %s", o.Namespace, gap)
	}
}
