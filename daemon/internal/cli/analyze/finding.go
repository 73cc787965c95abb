package analyze

import (
	"fmt"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Check names a kind of mistake.
type Check string

// The checks.
const (
	CheckDNS            Check = "dns-blocked"
	CheckAllowsAll      Check = "allows-all"
	CheckServicePort    Check = "service-port"
	CheckServiceAddress Check = "service-address"
	CheckPortName       Check = "undeclared-port"
	CheckServicePartial Check = "service-partial"
	CheckSelector       Check = "selects-nothing"
	CheckOneSided       Check = "one-sided"
	CheckShadowed       Check = "shadowed"
	CheckSplitPeer      Check = "split-peer"
	CheckUnused         Check = "unused-rule"
	CheckNotIsolated    Check = "not-isolated"
)

// Severity says how sure it is that a finding does harm.
type Severity string

// An Error breaks connections or lifts protection. A Warning may be intended. Info is about how a cluster is used.
const (
	Error   Severity = "error"
	Warning Severity = "warning"
	Info    Severity = "info"
)

// Severities ranks each severity. The worst is highest.
var Severities = map[Severity]int{Info: 1, Warning: 2, Error: 3}

// CheckInfo describes a check.
type CheckInfo struct {
	Check    Check
	Severity Severity
	Summary  string
}

// Checks lists every check.
var Checks = []CheckInfo{
	{CheckDNS, Error, "a workload cannot reach the resolver"},
	{CheckAllowsAll, Error, "a rule allows everything, and so lifts stricter ones"},
	{CheckServicePort, Error, "a rule names a port other than the Service's target port"},
	{CheckServiceAddress, Error, "a rule names a Service's address or DNS name, and not its backends"},
	{CheckPortName, Error, "no destination pod has a port of that name"},
	{CheckServicePartial, Warning, "a client may reach only some backends of a Service"},
	{CheckSelector, Warning, "a selector matches no pod or node"},
	{CheckOneSided, Warning, "one end allows a connection and the other denies it"},
	{CheckShadowed, Warning, "a rule has no effect, because other rules cover it"},
	{CheckSplitPeer, Warning, "a rule has two peers where one combined peer was probably meant"},
	{CheckUnused, Info, "no connection in a TrafficReport has matched a rule"},
	{CheckNotIsolated, Info, "no policy isolates a workload of a running cluster"},
}

// CheckIndex returns a check's place in Checks, or -1.
func CheckIndex(check Check) int {
	return slices.IndexFunc(Checks, func(c CheckInfo) bool { return c.Check == check })
}

// SkipAnnotation lists, on a policy, the checks whose findings in it are intended.
const SkipAnnotation = "latch-lint-skip"

// Finding is a likely mistake in a policy or, for CheckNotIsolated, a workload.
type Finding struct {
	Check    Check    `json:"check"`
	Severity Severity `json:"severity"`
	Kind     string   `json:"kind"`
	// Namespace is empty for a policy of the Admin or Baseline tier.
	Namespace string `json:"namespace"`
	Policy    string `json:"policy"`
	// Path is the place in the policy's spec, such as ingress[0].from[1].
	Path string `json:"path"`
	// File and Line are that place, if the policy came from a file.
	File    string `json:"file,omitempty"`
	Line    int    `json:"line,omitempty"`
	Message string `json:"message"`
}

// Where names the policy and the place in it.
func (f Finding) Where() string {
	return strings.TrimSpace(model.ObjectID{Kind: f.Kind, Key: model.Key{Namespace: f.Namespace, Name: f.Policy}}.String() + " " + f.Path)
}

// Report is what Lint found.
type Report struct {
	Findings []Finding `json:"findings"`
	Notes    []string  `json:"notes"`
}

// report adds a finding. The checks on pairs of workloads filter by namespace
// themselves, since the policy at fault may be in another.
func (l *linter) report(check Check, p *model.Policy, path, format string, args ...any) {
	onPairs := check == CheckDNS || check == CheckOneSided || check == CheckServicePartial
	if !onPairs && !l.opts.covers(p.Namespace) {
		return
	}
	if slices.Contains(l.skippedBy(p), string(check)) {
		l.suppressed++
		return
	}
	origin := l.Origin(p.ObjectID())
	steps := strings.FieldsFunc("spec."+path, func(r rune) bool { return strings.ContainsRune(".[]", r) })
	l.Findings = append(l.Findings, Finding{
		Check: check, Severity: Checks[CheckIndex(check)].Severity, Kind: p.Kind, Namespace: p.Namespace, Policy: p.Name,
		Path: path, File: origin.File, Line: origin.Line(steps...), Message: fmt.Sprintf(format, args...),
	})
}

func (l *linter) skippedBy(p *model.Policy) []string {
	return strings.Fields(strings.ReplaceAll(strings.ToLower(l.Origin(p.ObjectID()).Annotations[SkipAnnotation]), ",", " "))
}

func (l *linter) notef(format string, args ...any) {
	l.Notes = append(l.Notes, fmt.Sprintf(format, args...))
}

func (l *linter) noteSuppressions() {
	for _, p := range l.policies {
		for _, name := range l.skippedBy(p) {
			if CheckIndex(Check(name)) < 0 && l.opts.covers(p.Namespace) {
				l.notef("%s: the annotation %s names %q, which is no check", policyName(p), SkipAnnotation, name)
			}
		}
	}
	if l.suppressed > 0 {
		l.notef("findings (%d) are left out by the annotation %s", l.suppressed, SkipAnnotation)
	}
}

// some lists the first few names.
func some(names []string) string { return someOf(names, len(names)) }

// someOf is some for a list that may hold only examples of total things.
func someOf(names []string, total int) string {
	names = names[:min(len(names), 3)]
	if total > len(names) {
		return fmt.Sprintf("%s and %d more", strings.Join(names, ", "), total-len(names))
	}
	return strings.Join(names, ", ")
}
