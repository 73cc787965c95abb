package reports

import (
	"encoding/json"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/traffic"
	"github.com/latch-policy/latch/internal/must"
)

// reportLab is a leader whose API server holds one report, that of the namespace shop.
type reportLab struct {
	*writer
	stored *v1alpha1.TrafficReport
	reads  int
}

func (l *reportLab) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Method == http.MethodGet {
		l.reads++
	} else {
		l.stored = &v1alpha1.TrafficReport{}
		if err := json.NewDecoder(r.Body).Decode(l.stored); err != nil {
			return nil, err
		}
		l.stored.ResourceVersion = "1"
	}
	w := httptest.NewRecorder()
	if l.stored == nil {
		http.NotFound(w, r)
		return w.Result(), nil
	}
	w.Header().Set("Content-Type", "application/json")
	err := json.NewEncoder(w).Encode(l.stored)
	return w.Result(), err
}

func newReportLab() *reportLab {
	l := &reportLab{}
	config := Config{Retention: 24 * time.Hour, Interval: time.Hour, MaxBytes: 16000, Peers: traffic.DiscloseWorkload}
	c := must.Get(New(config, &rest.Config{Host: "http://api.invalid", Transport: l}, prometheus.NewRegistry(), slog.New(slog.DiscardHandler)))
	c.heard = map[string]time.Time{}
	c.namespace("shop")
	l.writer = &writer{Collector: c, elected: time.Now(), turns: make(chan struct{}, maxWrites), denials: rate.NewLimiter(rate.Inf, 0), others: rate.NewLimiter(rate.Inf, 0)}
	return l
}

func (l *reportLab) sweepAfter(t *testing.T, d time.Duration) {
	time.Sleep(d + time.Second)
	l.look(t.Context(), true)
	l.tasks.Wait()
}

// see takes a summary of connections out of shop. Those that are only still open have a count of zero.
func (l *reportLab) see(verdict v1alpha1.Verdict, port int32, count int64) {
	l.take(l.namespaces["shop"], v1alpha1.Connection{
		From: v1alpha1.End{Namespace: "shop", Workload: "Pod/web"}, To: v1alpha1.End{Address: "203.0.113.7"}, Protocol: "TCP", Port: port,
		Verdict: verdict, Egress: &v1alpha1.Decision{Verdict: verdict}, Count: count, FirstSeen: metav1.Now(), LastSeen: metav1.Now(),
	})
}

func TestANamespaceWithoutAReportIsReadOnceInAnInterval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newReportLab()
		l.sweepAfter(t, l.Interval)
		l.sweepAfter(t, sweepInterval)
		if l.reads != 1 || l.stored != nil {
			t.Errorf("%d reads, and the report is %v", l.reads, l.stored)
		}
	})
}

func TestAnEntryExpiresUnlessItsConnectionStaysOpen(t *testing.T) {
	for _, verdict := range []v1alpha1.Verdict{v1alpha1.VerdictAllow, v1alpha1.VerdictAudit} {
		synctest.Test(t, func(t *testing.T) {
			l := newReportLab()
			l.see(verdict, 80, 3)
			l.see(verdict, 443, 3)
			l.sweepAfter(t, l.Retention/2)
			if len(l.stored.Connections) != 2 {
				t.Fatalf("at first the report has %s", traffic.Encode(l.stored.Connections))
			}
			l.see(v1alpha1.VerdictAllow, 443, 0)
			l.sweepAfter(t, l.Retention/2)
			if got := l.stored.Connections; len(got) != 1 || got[0].Port != 443 || got[0].Count != 3 || got[0].Verdict != verdict {
				t.Errorf("after %s the report has %s", verdict, traffic.Encode(got))
			}
			if c := l.stored.Coverage; c.Until.Sub(c.Since.Time) != l.Retention {
				t.Errorf("it covers %s", traffic.PeriodText(c))
			}
		})
	}
}

func TestAReportStatesSilentNodesAndLostRecords(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newReportLab()
		// A call without a token is from the node that has no name.
		l.namespaces["shop"].nodes[""] = presence{1, time.Now()}
		l.Apply(model.Update{Pods: map[model.Key]*model.Pod{{Namespace: "shop", Name: "web"}: {Node: "silent"}}})
		for range 2 {
			time.Sleep(l.Interval)
			must.Get(l.Report(t.Context(), &hubv1.ReportRequest{Connections: traffic.Encode(nil), Lost: map[string]uint32{"shop": 7}}))
			l.sweepAfter(t, 0)
		}
		if c := l.stored.Coverage; c.SilentNodes != 1 || c.Loss == nil || c.Loss.Records != 14 {
			t.Errorf("the report states %q", traffic.Gaps(c))
		}
		l.sweepAfter(t, l.Retention)
		if loss := l.stored.Coverage.Loss; loss != nil {
			t.Errorf("the loss outlasts the period: %v", loss)
		}
	})
}
