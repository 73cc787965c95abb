package traffic

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/internal/must"
)

var noon = time.Date(2030, 1, 2, 12, 0, 0, 0, time.UTC)

func workload(text string) v1alpha1.End {
	namespace, name, _ := strings.Cut(text, "/")
	return v1alpha1.End{Namespace: namespace, Workload: "Deployment/" + name}
}

func inbound(verdict v1alpha1.Verdict, from v1alpha1.End, to string, port int32, after time.Duration) v1alpha1.Connection {
	seen := metav1.NewTime(noon.Add(after))
	return v1alpha1.Connection{
		From: from, To: workload(to), Protocol: "TCP", Port: port, Verdict: verdict, Ingress: &v1alpha1.Decision{Verdict: verdict},
		FirstSeen: seen, LastSeen: seen, Count: 1,
	}
}

func TestAScanFoldsAndEvictsNothing(t *testing.T) {
	for name, probe := range map[string]func(n int32) (v1alpha1.End, int32){
		"of ports": func(n int32) (v1alpha1.End, int32) { return workload("lab/scanner"), n },
		"from many hosts": func(n int32) (v1alpha1.End, int32) {
			return v1alpha1.End{Address: fmt.Sprintf("198.18.%d.%d", n>>8, n&255)}, 22
		},
		"of both": func(n int32) (v1alpha1.End, int32) {
			return v1alpha1.End{Address: fmt.Sprintf("198.18.%d.%d", n>>8, n&255)}, n
		},
	} {
		for _, verdict := range []v1alpha1.Verdict{v1alpha1.VerdictDeny, v1alpha1.VerdictAllow} {
			valued := []v1alpha1.Connection{
				inbound(v1alpha1.VerdictAllow, workload("shop/backup"), "shop/db", 5432, -7*24*time.Hour),
				inbound(v1alpha1.VerdictDeny, workload("lab/scanner"), "shop/db", 9187, -time.Hour),
			}
			s := NewSet("shop")
			for _, c := range valued {
				s.Add(c)
			}
			for n := range int32(65535) {
				from, port := probe(n + 1)
				s.Record(inbound(verdict, from, "shop/db", port, time.Duration(n)*time.Millisecond))
			}
			var total int64
			for _, c := range s.List() {
				total += c.Count
			}
			if s.Len() > len(valued)+2 || total != 65535+2 {
				t.Errorf("a scan %s, %s: %d entries count %d connections", name, verdict, s.Len(), total)
			}
			for _, c := range valued {
				if _, kept := s.Get(KeyOf(c)); !kept {
					t.Errorf("a scan %s, %s: lost %+v", name, verdict, c)
				}
			}
		}
	}
}

func TestAReportKeepsToItsSizeAndStatesItsLoss(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, count := range []int{0, 5, 200, 3000} {
		s, report := NewSet("shop"), &v1alpha1.TrafficReport{}
		for i := range count {
			s.Add(inbound(v1alpha1.VerdictAllow, workload(fmt.Sprintf("shop/%x", random.Uint32())), fmt.Sprintf("shop/%x", random.Uint32()), 80, time.Duration(i)*time.Minute))
		}
		s.Store(report, 16_000)
		kept, lost := must.Get(Connections(report)), 0
		if report.Coverage.Loss != nil {
			lost = int(report.Coverage.Loss.Evicted)
		}
		if size := len(must.Get(json.Marshal(report))); size > 16_000 || len(kept)+lost != count || (lost > 0) != (count == 3000) {
			t.Errorf("of %d entries, %d are kept in %d bytes and %d are said to be lost", count, len(kept), size, lost)
		}
		if count > 0 && !kept[0].LastSeen.Time.Equal(noon.Add(time.Duration(count-1)*time.Minute)) {
			t.Errorf("of %d entries, the newest is gone", count)
		}
	}
}

func TestWhatANamespaceLearnsOfAnother(t *testing.T) {
	c := inbound(v1alpha1.VerdictDeny, workload("left/client"), "right/vault", 443, 0)
	c.Service, c.Egress = "right/front", &v1alpha1.Decision{Verdict: v1alpha1.VerdictAllow, Policy: "NetworkPolicy/outward"}
	c.Ingress.IsolatedBy = []string{"NetworkPolicy/inward"}
	for _, want := range []struct {
		level                 Disclosure
		reader, shown, hidden string
	}{
		{DiscloseWorkload, "left", "vault front outward", "inward"},
		{DiscloseWorkload, "right", "client inward", "outward front"},
		{DiscloseNamespace, "left", "right outward", "vault front inward"},
		{DiscloseNothing, "left", "client outward", "right vault front inward"},
		{DiscloseNothing, "right", "vault inward", "left client outward"},
	} {
		text := string(Encode([]v1alpha1.Connection{want.level.For(want.reader, c)}))
		for word := range strings.FieldsSeq(want.shown + " " + want.hidden) {
			if strings.Contains(text, word) != strings.Contains(want.shown, word) {
				t.Errorf("at level %s, %s reads %s; want %q and not %q", want.level, want.reader, text, want.shown, want.hidden)
			}
		}
	}
}

func TestWorkloadNames(t *testing.T) {
	for owner, want := range map[string]string{"": "Pod/p", "Job/backup-29975325": "CronJob/backup", "Job/a\x1b[31m\n": `Job/a\x1b[31m\n`} {
		if got := Workload(owner, "p"); got != want {
			t.Errorf("Workload(%q) = %q, want %q", owner, got, want)
		}
	}
}

func TestFoldingKeepsTheReceiverAndItsClients(t *testing.T) {
	s := NewSet("shop")
	for n := range int32(40) {
		s.Record(inbound(v1alpha1.VerdictDeny, workload("shop/scanner"), fmt.Sprint("shop/w", n%5), 1+n/5, 0))
		s.Record(inbound(v1alpha1.VerdictDeny, workload(fmt.Sprintf("team-%d/client", n)), "shop/db", 5432, 0))
	}
	for _, c := range s.List() {
		if c.From == anyPod || Subject(c).Namespace != "shop" {
			t.Fatalf("folded to %+v", c)
		}
	}
	s.Shrink(8)
	for _, c := range s.List() {
		if Subject(c).Namespace != "shop" {
			t.Fatalf("shrunk to %+v", c)
		}
	}
}
