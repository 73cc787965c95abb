package main

import (
	"fmt"
	"strings"
	"sync"

	"google.golang.org/protobuf/encoding/protojson"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
)

// attempt is one connection, tried over each family.
type attempt struct {
	from, to *lab.Host
	port     lab.Port
	results  []lab.Result
}

func (d *demo) try(from, to lab.Peer, port lab.Port) {
	attempts := []attempt{d.prepare(from, to, port)}
	d.send(attempts)
	d.report(attempts)
}

func (d *demo) prepare(from, to lab.Peer, port lab.Port) attempt {
	lab.Serve(d.t, to, port)
	return attempt{from: lab.HostOf(from), to: lab.HostOf(to), port: port}
}

// send tries all the connections at once, before anyone has asked what to expect.
func (d *demo) send(attempts []attempt) {
	var wg sync.WaitGroup
	for i, a := range attempts {
		var probes []lab.Probe
		for _, f := range lab.Families {
			probes = append(probes, lab.Probe{From: a.from, To: a.to.Addr(f), Port: a.port, Wait: 2 * lab.Silence()})
		}
		wg.Go(func() { attempts[i].results = lab.RunAll(probes...) })
	}
	wg.Wait()
}

// report prints what became of each attempt and why, and fails the demo where explain disagrees.
func (d *demo) report(attempts []attempt) {
	for _, a := range attempts {
		var printed string
		for i, f := range lab.Families {
			answer, result := d.explain(a, f), a.results[i]
			line := fmt.Sprintf("   %-8s %-14s -> %-9s %-9s %s\n", label(result.Outcome), a.from.Name, a.to.Name, a.port, why(answer))
			if line != printed {
				fmt.Print(line)
				printed = line
			}
			want := lab.Dropped
			if answer.Verdict == adminv1.VerdictAllow {
				want = lab.Allowed
			}
			if result.Outcome != want || result.Retransmits > 0 {
				d.t.Errorf("over %s it was %s after %d retries, but latchctl explain says %s (%v)", f, result.Outcome, result.Retransmits, answer.Verdict, result.Err)
			}
			d.compared++
		}
	}
}

func label(outcome lab.Outcome) string {
	if outcome == lab.Allowed {
		return "passed"
	}
	return strings.ToUpper(string(outcome))
}

func (d *demo) explain(a attempt, f lab.Family) *adminv1.ExplainResponse {
	out := d.node.Ctl("explain", "--from", a.from.Addr(f).String(), "--to", a.to.Addr(f).String(), "--port", a.port.String(), "-o", "json")
	answer := &adminv1.ExplainResponse{}
	if err := protojson.Unmarshal([]byte(out.Stdout), answer); err != nil {
		d.t.Fatalf("latchctl explain: %v: %s", err, out)
	}
	return answer
}

// why names the side that denies, or else the rules that allow.
func why(answer *adminv1.ExplainResponse) string {
	var rules []string
	for _, side := range []struct {
		direction, verb string
		decision        *adminv1.Decision
	}{{"egress", "out of " + answer.From.GetPod(), answer.Egress.GetEnforced()}, {"ingress", "into " + answer.To.GetPod(), answer.Ingress.GetEnforced()}} {
		if side.decision.GetVerdict() != adminv1.VerdictAllow {
			return "no rule lets it " + side.verb
		}
		if rule := side.decision.GetRule(); rule != nil {
			rules = append(rules, fmt.Sprintf("%s %s[%d]", rule.Policy.GetName(), side.direction, rule.GetIndex()))
		}
	}
	if rules == nil {
		return "no policy isolates either end"
	}
	return "by policy " + strings.Join(rules, " and ")
}
