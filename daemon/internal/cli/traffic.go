package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
	"github.com/latch-policy/latch/daemon/internal/traffic"
	"github.com/latch-policy/latch/internal/printable"
)

var trafficVerdicts = []string{string(v1alpha1.VerdictAllow), string(v1alpha1.VerdictDeny), string(v1alpha1.VerdictCut), string(v1alpha1.VerdictAudit)}

// trafficFilter selects a report's entries. A zero time does not bound them.
type trafficFilter struct {
	verdicts     []string
	since, until moment
}

// moment is a flag that takes a time, or how long ago that was.
type moment struct{ time.Time }

func (m *moment) String() string { return "" }

func (*moment) Type() string { return "time" }

func (m *moment) Set(text string) (err error) {
	unit, ago := time.Duration(1), text
	if days, ok := strings.CutSuffix(text, "d"); ok {
		unit, ago = 24, days+"h"
	}
	if d, err := time.ParseDuration(ago); err == nil && d >= 0 {
		m.Time = time.Now().Add(-d * unit)
		return nil
	}
	if m.Time, err = time.Parse(time.RFC3339, text); err != nil {
		return errors.New("want how long ago, such as 90m, 12h or 7d, or a time such as 2030-01-02T03:04:05Z")
	}
	return nil
}

// selects keeps an entry whose span overlaps the period, since a report does not say when in that span it was seen.
// The last time may be as old as the report's last write.
func (f *trafficFilter) selects(c v1alpha1.Connection) bool {
	// A cut is a denial of what was open.
	verdict := len(f.verdicts) == 0 || slices.Contains(f.verdicts, string(c.Verdict)) || c.Verdict.Stops() && slices.Contains(f.verdicts, string(v1alpha1.VerdictDeny))
	return verdict && !c.LastSeen.Time.Before(f.since.Truncate(time.Second)) && (f.until.IsZero() || !c.FirstSeen.After(f.until.Time))
}

func (a *app) trafficCommand() *cobra.Command {
	var filter trafficFilter
	cmd := &cobra.Command{
		Use:   "traffic [-n NAMESPACE | -A]",
		Short: "Show a namespace's connections, with their history",
		Long: `Show the distinct connections of a namespace's pods, from its TrafficReport. It needs the hub, and the view role there.

A new connection shows within seconds. The count and the last time of a known one can be an hour old.
The verdict audit means that a connection passed, and would be denied if audit mode ended.`,
		Example: `  latchctl traffic -n shop --verdict deny --since 12h --until 1h
  latchctl traffic -n shop --watch`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&filter.verdicts, "verdict", nil, "show only these of allow, deny (with cut), cut and audit")
	flags.Var(&filter.since, "since", "leave out what was last seen before this, such as 12h or 7d ago")
	flags.Var(&filter.until, "until", "leave out what was first seen after this")
	watch := flags.BoolP("watch", "w", false, "keep printing the entries that are new, or have been seen again")
	completeWords(cmd, "verdict", trafficVerdicts...)
	a.kubeconfigFlags(cmd)

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		for i, verdict := range filter.verdicts {
			filter.verdicts[i] = strings.ToLower(strings.TrimSpace(verdict))
			if !slices.Contains(trafficVerdicts, filter.verdicts[i]) {
				return fmt.Errorf("--verdict: unknown verdict %q: use %s", verdict, listed(trafficVerdicts))
			}
		}
		if !filter.until.IsZero() && filter.until.Before(filter.since.Time) {
			return errors.New("--until is before --since, which must be the longer ago")
		}
		var namespaces []string
		if !a.allNamespaces {
			namespace, err := a.liveModel().currentNamespace()
			if err != nil {
				return err
			}
			namespaces = []string{namespace}
		}
		reports, err := a.reports(cmd.Context(), namespaces)
		switch {
		case err != nil:
			return err
		case *watch:
			return a.watchTraffic(cmd.Context(), strings.Join(namespaces, ""), &filter)
		case len(reports) == 0:
			a.errOut.linef("note: there is no TrafficReport%s yet; the hub writes one when a pod there makes or gets a connection", pick(a.allNamespaces, "", " in "+strings.Join(namespaces, "")))
		}
		a.printTraffic(reports, &filter)
		return nil
	}
	return cmd
}

func (a *app) printTraffic(reports []analyze.Observed, filter *trafficFilter) {
	rows := [][]string{trafficHeading}
	for _, o := range reports {
		o.Connections = slices.DeleteFunc(o.Connections, func(c v1alpha1.Connection) bool { return !filter.selects(c) })
		if a.format == formatJSON {
			a.out.document(o)
			continue
		}
		for _, c := range o.Connections {
			rows = append(rows, a.trafficRow(o.Namespace, c))
		}
		if len(reports) == 1 || traffic.Gaps(o.Coverage) != nil {
			a.errOut.gaps(o)
		}
	}
	if len(rows) > 1 {
		a.out.table(a.trafficColumns(rows))
	} else if a.format != formatJSON && len(reports) > 0 {
		a.errOut.linef("no connection matches")
	}
}

var trafficHeading = []string{"REPORT", "VERDICT", "FROM", "TO", "PORT", "VIA", "COUNT", "FIRST", "LAST", "WHY"}

func (a *app) trafficColumns(rows [][]string) [][]string {
	for i := range rows {
		if !a.allNamespaces {
			rows[i] = rows[i][1:]
		}
	}
	return rows
}

func (a *app) trafficRow(namespace string, c v1alpha1.Connection) []string {
	when := func(t time.Time) string {
		return pick(a.format == formatWide, timeText(t), duration.HumanDuration(max(time.Since(t), 0))+" ago")
	}
	via := c.Domain
	if c.Service != "" {
		via = pick(strings.Contains(c.Service, "/"), "service:", "") + c.Service
	}
	return []string{
		namespace, string(c.Verdict), traffic.EndText(c.From), traffic.EndText(c.To), traffic.PortText(c), cmp.Or(via, "-"),
		strconv.FormatInt(c.Count, 10), when(c.FirstSeen.Time), when(c.LastSeen.Time), cmp.Or(traffic.Why(c), "-"),
	}
}

func (a *app) watchTraffic(ctx context.Context, namespace string, filter *trafficFilter) error {
	client, err := a.reportClient()
	if err != nil {
		return err
	}
	type entry struct {
		namespace string
		traffic.Key
	}
	printed, rows := map[entry]time.Time{}, [][]string{trafficHeading}
	err = client.Until(ctx, namespace, v1alpha1.TrafficReportName, func(report *v1alpha1.TrafficReport) (bool, error) {
		if report == nil {
			return false, nil
		}
		o, err := observedIn(report)
		for _, c := range slices.Backward(o.Connections) {
			e := entry{o.Namespace, traffic.KeyOf(c)}
			if !filter.selects(c) || !c.LastSeen.After(printed[e]) {
				continue
			}
			printed[e] = c.LastSeen.Time
			if a.format == formatJSON {
				line, err := json.Marshal(c)
				a.out.write(append(printable.JSON(line), '\n'), err)
			} else {
				rows = append(rows, a.trafficRow(o.Namespace, c))
			}
		}
		if a.format != formatJSON {
			a.out.table(a.trafficColumns(rows))
		}
		rows = nil
		return false, cmp.Or(err, a.out.failure())
	})
	if errors.Is(ctx.Err(), context.Canceled) {
		err = nil // an interrupt is how a watch ends
	}
	return err
}
