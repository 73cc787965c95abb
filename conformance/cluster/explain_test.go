//go:build e2e

package cluster

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

var (
	explainRounds = flag.Int("explain-rounds", 3, "how many sets of random policies to hold explain against")
	explainSeed   = flag.Uint64("explain-seed", 1, "the seed of the first set")
)

// A question is one entry for latchctl test, with the connections that answer it.
type question struct {
	From   string `json:"from"`
	To     string `json:"to"`
	Port   uint16 `json:"port"`
	IPv6   bool   `json:"ipv6"`
	Expect string `json:"expect"`

	route  string
	sender *sender
	// addr is invalid for a name.
	addr netip.Addr
	// predicted is allow, deny or depends, and why is what latchctl printed.
	predicted, why string
	passed, failed int
	// lost is set if a connection that should pass had no answer at all.
	lost bool
}

func (q *question) String() string {
	return fmt.Sprintf("--from %s --to %s --port %d --ipv6=%t", q.From, q.To, q.Port, q.IPv6)
}

// Where the primary has no tunnel, explain cannot know whether it masquerades, and only notes that.
func TestExplainPredictsRealConnectionsOnFlannel(t *testing.T) {
	c := clusterlab.Connect(t)
	w, plugin := newWorld(t, c), pluginCommand(t)
	connections, predictions := map[string]int{}, map[string]int{}
	for round := range uint64(*explainRounds) {
		seed := *explainSeed + round
		random := rand.New(rand.NewPCG(seed, 0))
		policies := w.applyRandomPolicies(t, random, seed, plugin)
		questions := w.questions()
		predict(t, plugin, questions)
		w.observe(t, questions)
		for _, q := range questions {
			if observed := q.observed(); observed != q.predicted {
				t.Errorf("seed %d: %s: %d connections passed and %d failed, but the prediction was %s\n%s", seed, q, q.passed, q.failed, q.predicted, q.why)
			}
			connections[q.route] += q.passed + q.failed
			predictions[q.predicted]++
		}
		askDaemons(t, plugin, random, questions)
		if t.Failed() {
			t.Fatalf("the policies were:\n%s", policies)
		}
	}
	total := 0
	for _, count := range connections {
		total += count
	}
	t.Logf("%d connections: %v; predictions: %v", total, connections, predictions)
	if total < 2000 || len(predictions) != 3 || slices.Min(slices.Collect(maps.Values(predictions))) < 20 {
		t.Error("that is too few connections, or too few of one prediction")
	}
}

func (q *question) observed() string {
	switch {
	case q.failed == 0:
		return "allow"
	case q.passed == 0:
		return "deny"
	}
	return "depends"
}

// predict asks all questions in one run of latchctl test, which prints explain's answer for each that is not allowed.
func predict(t *testing.T, plugin func(string) *exec.Cmd, questions []*question) {
	cmd := plugin("test -o json -")
	cmd.Stdin = strings.NewReader(string(must.Get(json.Marshal(questions))))
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, _ := cmd.Output()
	var report struct {
		Results []struct{ Result, Explanation string }
	}
	if err := json.Unmarshal(out, &report); err != nil || stderr.Len() > 0 || len(report.Results) != len(questions) {
		t.Fatalf("latchctl test: %v\n%s", err, &stderr)
	}
	for i, result := range report.Results {
		questions[i].predicted, questions[i].why = "allow", result.Explanation
		if result.Result != "pass" {
			questions[i].predicted = predictionIn(result.Explanation)
		}
	}
}

func predictionIn(explanation string) string {
	headline, _, _ := strings.Cut(explanation, "\n")
	if strings.Contains(headline, ": it depends on ") {
		return "depends"
	}
	word, _, _ := strings.Cut(headline, " ")
	return word
}

// askDaemons puts one question of each route to the daemons, which also ask their kernels.
func askDaemons(t *testing.T, plugin func(string) *exec.Cmd, random *rand.Rand, questions []*question) {
	asked := map[string]bool{}
	var asking sync.WaitGroup
	for _, i := range random.Perm(len(questions)) {
		if q := questions[i]; !asked[q.route] {
			asked[q.route] = true
			asking.Go(func() {
				out, _ := plugin("explain " + q.String()).CombinedOutput()
				if text := string(out); predictionIn(text) != q.predicted || strings.Contains(text, "MISMATCH") {
					t.Errorf("explain %s: want %s, got\n%s", q, q.predicted, text)
				}
			})
		}
	}
	asking.Wait()
}

const (
	// tries is how often a connection that can take several paths is made at a time.
	tries = 4
	// oneSYN ends before the kernel sends a second, which could go to another backend.
	oneSYN = 900 * time.Millisecond
)

// observe makes each question's connections. It repeats those that should
// sometimes pass and sometimes fail until they have, or that is most unlikely.
// Two masqueraded SYNs can race for a port, so one that needed a second try is
// held against a prediction of allow only if that recurs in ever larger samples.
func (w *world) observe(t *testing.T, questions []*question) {
	for round := 0; round < 6 && len(questions) > 0; round++ {
		for _, q := range questions {
			if q.predicted == "allow" {
				q.passed, q.failed = 0, 0
			}
		}
		var running sync.WaitGroup
		for _, s := range w.senders {
			own := slices.DeleteFunc(slices.Clone(questions), func(q *question) bool { return q.sender != s })
			running.Go(func() {
				if err := s.connect(w, own, tries<<min(round, 3)); err != nil {
					t.Error(err)
				}
			})
		}
		running.Wait()
		questions = slices.DeleteFunc(slices.Clone(questions), func(q *question) bool {
			return q.predicted == q.observed() || q.predicted == "deny" || q.predicted == "" || q.lost
		})
	}
}

func (s *sender) connect(w *world, questions []*question, tries int) error {
	var probes []standin.Probe
	var askers []*question
	for _, q := range questions {
		probe := standin.Probe{Protocol: "tcp", Timeout: oneSYN}
		if q.predicted == "allow" {
			probe.Timeout = must.Scale(5 * time.Second)
		}
		addrs := slices.Repeat([]netip.Addr{q.addr}, tries)
		if !q.addr.IsValid() {
			addrs = s.resolve(w.resolver, q, probe.Timeout)
		} else if strings.HasSuffix(q.route, "pod address") {
			addrs = addrs[:1]
		}
		if len(addrs) == 0 {
			q.failed++
		}
		for _, addr := range addrs {
			probe.To = netip.AddrPortFrom(addr, q.Port)
			probes, askers = append(probes, probe), append(askers, q)
		}
	}
	results, err := s.probe(probes)
	for i, result := range results {
		if result.Outcome == standin.Answered && result.Retransmits == 0 {
			askers[i].passed++
		} else {
			askers[i].failed++
			askers[i].lost = askers[i].lost || askers[i].predicted == "allow" && result.Outcome != standin.Answered
		}
	}
	return err
}

// resolve returns a name's addresses in the question's family. It first tries
// a single lookup, since the pod's own resolver takes long to give up.
func (s *sender) resolve(resolver netip.AddrPort, q *question, timeout time.Duration) []netip.Addr {
	if found, err := s.agent.Lookup(standin.Lookup{Resolver: resolver, Name: "allowed.example.", Timeout: timeout}); err != nil || found.Lost {
		return nil
	}
	addrs, _ := s.agent.Resolve(q.To + ".")
	return slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return addr.Is6() != q.IPv6 })
}
