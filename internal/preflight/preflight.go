// Package preflight has what `latchctl preflight` finds. latchd and latch-install
// each look at the node with the code that they later work with, and print a Report.
package preflight

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
)

// Level says what follows from a finding.
type Level string

// The levels, from worst to mildest.
const (
	// Blocker: Latch cannot work on this node, and is not installed there.
	Blocker Level = "blocker"
	// Unenforced: Latch can be installed, but some traffic would avoid it.
	Unenforced Level = "unenforced"
	// Warning: policy would be enforced, but something needs attention.
	Warning Level = "warning"
)

// Levels lists them in that order.
var Levels = []Level{Blocker, Unenforced, Warning}

// Check names what was looked at.
type Check string

// The checks.
const (
	Kernel   Check = "kernel"
	Primary  Check = "primary"
	Runtime  Check = "runtime"
	Agents   Check = "agents"
	Programs Check = "programs"
	Pods     Check = "pods"
)

// Checks lists them in the order of a report.
var Checks = []Check{Kernel, Primary, Runtime, Agents, Programs, Pods}

// NotChecked begins what a check has seen, if it found nothing to look at.
const NotChecked = "not checked"

// Finding is one thing that is wrong.
type Finding struct {
	Check   Check  `json:"check"`
	Level   Level  `json:"level"`
	Message string `json:"message"`
	Remedy  string `json:"remedy"`
}

// Report is the outcome of some checks.
type Report struct {
	// Seen says what each check that ran has looked at.
	Seen     map[Check]string `json:"seen"`
	Findings []Finding        `json:"findings"`
	// Errors are why other checks could not run.
	Errors []string `json:"errors"`
}

// NewReport returns an empty report, whose JSON has no null.
func NewReport() *Report {
	return &Report{Seen: map[Check]string{}, Findings: []Finding{}, Errors: []string{}}
}

// Add adds a finding.
func (r *Report) Add(check Check, level Level, message, remedy string) {
	r.Findings = append(r.Findings, Finding{check, level, message, remedy})
}

// Fail notes that a check could not run, unless err is nil.
func (r *Report) Fail(check Check, err error) {
	if err != nil {
		r.Errors = append(r.Errors, fmt.Sprintf("%s: %v", check, err))
	}
}

// Has reports whether any finding has the level.
func (r *Report) Has(level Level) bool {
	return slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Level == level })
}

// Print writes the report for latchctl to read.
func (r *Report) Print(w io.Writer) error { return json.NewEncoder(w).Encode(r) }
