package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
)

// A row is one line of the table.
type row struct {
	measure string
	// latch and baseline are figures with their spread, ready to print.
	latch, baseline string
	target          target
}

// A target is a bound and whether a figure kept to it. The zero value is none.
type target struct {
	bound string
	met   bool
}

func atMost(figure, limit float64, unit string) target {
	return target{strings.TrimSpace(fmt.Sprintf("≤ %g %s", limit, unit)), figure <= limit}
}

func atLeast(figure, limit float64) target {
	return target{fmt.Sprintf("≥ %g", limit), figure >= limit}
}

func (t target) String() string {
	if t.bound == "" || t.met {
		return t.bound
	}
	return t.bound + ", **missed**"
}

// printTable writes Markdown that also reads well in a terminal.
func printTable(out io.Writer, rows []row) error {
	w := tabwriter.NewWriter(out, 0, 0, 1, ' ', 0)
	fmt.Fprintln(w, "| Measure\t| Latch\t| Baseline\t| Target\t|")
	fmt.Fprintln(w, "|---\t|---\t|---\t|---\t|")
	for _, r := range rows {
		fmt.Fprintf(w, "| %s\t| %s\t| %s\t| %s\t|\n", r.measure, r.latch, r.baseline, r.target)
	}
	return w.Flush()
}

// A sample is one figure from each round.
type sample []float64

// quantile returns the figure that the fraction q of the sample does not exceed.
func (s sample) quantile(q float64) float64 {
	return slices.Sorted(slices.Values(s))[int(q*float64(len(s)-1)+0.5)]
}

func (s sample) median() float64 { return s.quantile(0.5) }

// spread prints the median and, in brackets, the quartiles.
func (s sample) spread(digits int) string {
	return fmt.Sprintf("%.*f (%.*f–%.*f)", digits, s.median(), digits, s.quantile(0.25), digits, s.quantile(0.75))
}

// over divides each round's figure by the baseline's from the same round.
func (s sample) over(baseline sample) sample {
	ratios := make(sample, min(len(s), len(baseline)))
	for i := range ratios {
		ratios[i] = s[i] / baseline[i]
	}
	return ratios
}

// interval is half the width of the median's 95% confidence interval.
func (s sample) interval() float64 {
	margin := min(0.98/math.Sqrt(float64(len(s))), 0.5)
	return (s.quantile(0.5+margin) - s.quantile(0.5-margin)) / 2
}
