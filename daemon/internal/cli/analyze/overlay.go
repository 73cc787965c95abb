package analyze

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

// pageEnd has what the page needs to write a rule about an end.
type pageEnd struct {
	*End
	Selector *metav1.LabelSelector `json:"selector,omitempty"`
	// Audited is by direction. It is set if only policies that have the audit label isolate the end.
	Audited [2]bool `json:"audited"`
	// Unread is set for a workload of a namespace that the user may not read.
	Unread bool `json:"unread,omitempty"`
	// Reported is set if a report covers the end's namespace.
	Reported bool `json:"reported,omitempty"`
}

// pageTraffic is one entry of a report, between two ends.
type pageTraffic struct {
	From     int              `json:"from"`
	To       int              `json:"to"`
	Verdict  v1alpha1.Verdict `json:"verdict"`
	Title    string           `json:"title"`
	Times    string           `json:"times"`
	Why      string           `json:"why"`
	Last     int64            `json:"last"`
	Protocol string           `json:"protocol"`
	// Port is absent for a scan.
	Port    int32  `json:"port,omitempty"`
	Address string `json:"address,omitempty"`
	Domain  string `json:"domain,omitempty"`
	// Objects says, by direction, whose policy denies it or would.
	Objects [2]bool `json:"objects"`
}

// WithReportedPeers returns the state with a pod for each reported workload that the user may not read.
func WithReportedPeers(s *model.State, reports []Observed) *model.State {
	u := model.NewUpdate()
	for _, c := range distinct(reports) {
		for _, e := range []v1alpha1.End{c.From, c.To} {
			if key := reportedKey(e); e.IsPod() && !s.Sight.Sees(e.Namespace) {
				u.Pods[key] = &model.Pod{Key: key}
				if key.Name == e.Workload {
					u.Pods[key].Workload = e.Workload
				}
			}
		}
	}
	s = s.Clone()
	s.Apply(u)
	return s
}

func (m *Matrix) pageEnds(reports []Observed) []pageEnd {
	s, ends := m.evaluator.State, []pageEnd{}
	for _, end := range m.Ends {
		e := pageEnd{End: end, Unread: end.Namespace != "" && !s.Sight.Sees(end.Namespace)}
		e.Reported = end.Kind == KindWorkload && slices.ContainsFunc(reports, func(o Observed) bool { return o.Namespace == end.Namespace })
		if end.Kind == KindWorkload {
			e.Selector = explain.SelectorFor(s, end.pods[0])
			for _, dir := range directions {
				e.Audited[dir] = explain.OnlyAudited(s.PoliciesFor(end.pods[0]), dir)
			}
		}
		ends = append(ends, e)
	}
	return ends
}

// pageTraffic also returns how many entries have an end that the matrix lacks.
func (m *Matrix) pageTraffic(reports []Observed) (entries []pageTraffic, unplaced int) {
	workloads, services := map[model.Key][]int{}, map[string]int{}
	var others []int
	for i, end := range m.Ends {
		switch end.Kind {
		case KindService:
			services[end.service.String()] = i
		case KindWorkload:
			key := cronJobOf(workloadKey(end.pods[0]))
			workloads[key] = append(workloads[key], i)
		default:
			others = append(others, i)
		}
	}
	place := func(e v1alpha1.End, domain string) []int {
		if e.IsPod() {
			return workloads[reportedKey(e)]
		}
		return slices.DeleteFunc(slices.Clone(others), func(i int) bool { return !m.Ends[i].holds(e, domain) })
	}
	for _, c := range distinct(reports) {
		senders, receivers := place(c.From, ""), place(c.To, c.Domain)
		if i, known := services[c.Service]; known {
			receivers = append(slices.Clip(receivers), i)
		}
		if len(senders)*len(receivers) == 0 {
			unplaced++
		}
		for _, from := range senders {
			for _, to := range receivers {
				entries = append(entries, pageEntry(from, to, c))
			}
		}
	}
	return entries, unplaced
}

// holds reports whether e, which is not a workload, includes an end of a report.
func (e *End) holds(reported v1alpha1.End, domain string) bool {
	switch e.Kind {
	case KindNodes:
		return reported.Node != ""
	case KindDomain:
		return model.Peer{Domain: e.Name}.MatchesDomain(domain)
	case KindNetwork:
		addr := reportedAddr(reported)
		has := func(p netip.Prefix) bool { return p.Contains(addr) }
		network, _ := netip.ParsePrefix(e.Name)
		return reported.Node == "" && has(network) && !slices.ContainsFunc(e.Except, has)
	default:
		return false
	}
}

func pageEntry(from, to int, c v1alpha1.Connection) pageTraffic {
	objects := func(d *v1alpha1.Decision) bool { return d != nil && d.Verdict != v1alpha1.VerdictAllow }
	e := pageTraffic{
		From: from, To: to, Verdict: c.Verdict, Why: traffic.Why(c), Last: c.LastSeen.Unix(), Protocol: c.Protocol, Domain: c.Domain, Address: cmp.Or(c.To.Address, c.From.Address),
		Title:   traffic.PortText(c),
		Times:   fmt.Sprintf("about %d, from %s to %s", c.Count, c.FirstSeen.UTC().Format(time.DateTime), c.LastSeen.UTC().Format(time.DateTime+" UTC")),
		Objects: [2]bool{model.Ingress: objects(c.Ingress), model.Egress: objects(c.Egress)},
	}
	if peer := cmp.Or(c.Domain, e.Address); peer != "" {
		e.Title += " (" + peer + ")"
	}
	if c.EndPort == 0 {
		e.Port = c.Port
	}
	return e
}
