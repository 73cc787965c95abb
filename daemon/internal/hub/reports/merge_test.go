package reports

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

// The two nodes of a connection report at their own times, and a write may come between.
func TestBothEndsMakeOneEntryInAnyOrder(t *testing.T) {
	const allow, audit, deny = v1alpha1.VerdictAllow, v1alpha1.VerdictAudit, v1alpha1.VerdictDeny
	const out, in = model.Egress, model.Ingress
	now := metav1.Now()
	summary := func(side model.Direction, verdict v1alpha1.Verdict) v1alpha1.Connection {
		c := v1alpha1.Connection{
			From: v1alpha1.End{Namespace: "shop", Workload: "Pod/web"}, To: v1alpha1.End{Namespace: "shop", Workload: "Pod/db"},
			Protocol: "TCP", Port: 80, Verdict: verdict, Count: 3, FirstSeen: now, LastSeen: now, Ingress: &v1alpha1.Decision{Verdict: verdict},
		}
		if side == out {
			c.Egress, c.Ingress, c.Service = c.Ingress, nil, "shop/db"
		}
		return c
	}
	for _, c := range []struct{ sent, arrived, want v1alpha1.Verdict }{
		{allow, allow, allow}, {allow, deny, deny}, {allow, audit, audit}, {audit, allow, audit}, {audit, deny, deny}, {audit, audit, audit},
	} {
		for _, writes := range [][][]model.Direction{{{out, in}}, {{out}, {in}}, {{in}, {out}}} {
			report := traffic.NewSet("shop")
			for _, sides := range writes {
				var u unwritten
				for _, side := range sides {
					u.add("shop", side, summary(side, map[model.Direction]v1alpha1.Verdict{out: c.sent, in: c.arrived}[side]))
				}
				u.mergeInto(report)
			}
			if got := report.List(); len(got) != 1 || got[0].Verdict != c.want || got[0].Count != 3 || got[0].Service != "shop/db" {
				t.Errorf("%s, then %s, in the writes %v: %s", c.sent, c.arrived, writes, traffic.Encode(got))
			}
		}
	}
}
