package traffic

import (
	"fmt"
	"strings"
	"time"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/printable"
)

// maxNameBytes holds any kind and valid name. An owner reference may have any text.
const maxNameBytes = 320

// Workload returns what a report calls a pod, given its model.Pod.Workload and its name.
func Workload(workload, pod string) string {
	if workload == "" {
		workload = "Pod/" + pod
	}
	return Name(model.Recurring(workload))
}

// Name returns others' text as a report holds it: printable, and of bounded length.
func Name(text string) string {
	text = printable.Text(text[:min(len(text), maxNameBytes)])
	return strings.ToValidUTF8(text[:min(len(text), maxNameBytes)], "")
}

// EndText returns an end as explain takes it, unless it has a star or is a network.
func EndText(e v1alpha1.End) string {
	switch {
	case e.IsPod():
		return printable.Text(e.Namespace + "/" + strings.TrimPrefix(e.Workload, "Pod/"))
	case e.Node != "":
		return printable.Text("node:" + e.Node)
	}
	return printable.Text(e.Address)
}

// PortText returns "80/TCP", "1-1024/TCP" for a scan, or the protocol alone.
func PortText(c v1alpha1.Connection) string {
	protocol := printable.Text(c.Protocol)
	switch {
	case c.EndPort != 0:
		return fmt.Sprintf("%d-%d/%s", c.Port, c.EndPort, protocol)
	case c.Port != 0:
		return fmt.Sprintf("%d/%s", c.Port, protocol)
	}
	return protocol
}

// DecisionText names the rule or the isolating policies. It is empty if d names neither, or is nil.
func DecisionText(d *v1alpha1.Decision) string {
	switch {
	case d == nil:
	case d.Rule != nil:
		return printable.Text(fmt.Sprintf("%s rule %d", d.Policy, *d.Rule))
	case len(d.IsolatedBy) > 0:
		return printable.Text("isolated by " + strings.Join(d.IsolatedBy, ", "))
	}
	return ""
}

// Why names the sides that denied a connection, or would, with their rules. Of an allowed one it names the rules.
func Why(c v1alpha1.Connection) string {
	var parts []string
	for i, d := range []*v1alpha1.Decision{c.Egress, c.Ingress} {
		side, text := [...]string{"egress", "ingress"}[i], DecisionText(d)
		switch {
		case d == nil || d.Verdict != c.Verdict:
		case text != "":
			parts = append(parts, side+": "+text)
		case c.Verdict != v1alpha1.VerdictAllow:
			parts = append(parts, side+": by the peer's policy")
		}
	}
	return strings.Join(parts, "; ")
}

// PeriodText says which time a report covers.
func PeriodText(c v1alpha1.Coverage) string {
	return fmt.Sprintf("%s to %s (%s)", utc(c.Since.Time), utc(c.Until.Time), c.Until.Sub(c.Since.Time).Round(time.Second))
}

// Gaps returns a sentence for each reason why a report may lack connections of its period.
func Gaps(c v1alpha1.Coverage) (gaps []string) {
	if c.Loss != nil && c.Loss.Records > 0 {
		gaps = append(gaps, fmt.Sprintf("about %d flow records were lost, none after %s", c.Loss.Records, utc(c.Loss.Last.Time)))
	}
	if c.Loss != nil && c.Loss.Evicted > 0 {
		gaps = append(gaps, fmt.Sprintf("%d entries were dropped to keep the report within its size limit, none after %s", c.Loss.Evicted, utc(c.Loss.Last.Time)))
	}
	if c.SilentNodes > 0 {
		gaps = append(gaps, fmt.Sprintf("%d of the nodes that run the namespace's pods did not report at the last write", c.SilentNodes))
	}
	return gaps
}

func utc(t time.Time) string { return t.UTC().Format(time.RFC3339) }
