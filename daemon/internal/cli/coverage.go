package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

// coverage is the period for which all the daemons that answered have every record.
type coverage struct {
	mu      sync.Mutex
	periods []nodePeriod
	// unstated are the nodes whose daemons are too old to state a period.
	unstated []string
	lost     uint64
}

type nodePeriod struct {
	*adminv1.Period
	node string
}

func (c *coverage) add(node string, period *adminv1.Period, lost uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lost += lost
	if period == nil {
		c.unstated = append(c.unstated, node)
	} else {
		c.periods = append(c.periods, nodePeriod{period, node})
	}
}

// shortest returns the period that starts last. One that has all that --since
// asked for is never shorter than one that has less, whatever the nodes' clocks say.
func (c *coverage) shortest() nodePeriod {
	start := func(p nodePeriod) time.Time {
		if p.Limit == adminv1.LimitSince {
			return time.Time{}
		}
		return p.Start.AsTime()
	}
	return slices.MaxFunc(c.periods, func(a, b nodePeriod) int { return cmp.Or(start(a).Compare(start(b)), cmp.Compare(b.node, a.node)) })
}

func (c *coverage) includes(t time.Time) bool {
	return len(c.periods) > 0 && !t.Before(c.shortest().Start.AsTime())
}

// String is empty if no daemon answered.
func (c *coverage) String() string {
	var parts []string
	if len(c.periods) > 0 {
		p := c.shortest()
		start, end := p.Start.AsTime(), p.End.AsTime()
		parts = append(parts, fmt.Sprintf("the records cover %s to %s (%s)", timeText(start), timeText(end), end.Sub(start).Round(time.Second)))
		switch p.Limit {
		case adminv1.LimitStart:
			parts[0] += ", since latchd started" + onNodeText(p.node)
		case adminv1.LimitHistory:
			parts[0] += ", since older ones no longer fit in --flow-history" + onNodeText(p.node)
		}
	}
	if c.lost > 0 {
		parts = append(parts, fmt.Sprintf("%d were lost", c.lost))
	}
	if len(c.unstated) > 0 {
		parts = append(parts, "latchd"+onNodeText(slices.Min(c.unstated))+" is too old to say what period its records cover")
	}
	return strings.Join(parts, "; ")
}

// coverage states c: as a warning if it is less than the request asked for.
func (p *printer) coverage(c *coverage, req *adminv1.StreamFlowsRequest) {
	switch text := c.String(); {
	case text == "":
	case req.Since != nil && len(c.periods) > 0 && c.shortest().Limit != adminv1.LimitSince:
		p.linef("warning: --since %s reaches too far back: %s", req.Since.AsDuration(), text)
	default:
		p.linef("note: %s", text)
	}
}

func timeText(t time.Time) string { return t.Local().Format(time.RFC3339) }

// onNodeText is empty for this machine's daemon.
func onNodeText(node string) string { return pick(node != "", " on node "+node, "") }
