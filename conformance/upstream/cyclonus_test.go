package upstream

import (
	"fmt"
	"testing"

	"github.com/mattfenwick/cyclonus/pkg/cli"
	"github.com/mattfenwick/cyclonus/pkg/connectivity"
	"github.com/mattfenwick/cyclonus/pkg/connectivity/probe"
	"github.com/mattfenwick/cyclonus/pkg/generator"
	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

// inSlice picks one case in twelve, other ones for each mode, and those that
// change a pod, since they alone show how fast a new address or label is known.
func inSlice(i, mode int, testCase *generator.TestCase) bool {
	return i%12 == mode*6 || testCase.Tags.ContainsAny([]string{generator.TagCreatePod, generator.TagSetPodLabels})
}

// The settings are those of `cyclonus generate`, but for shorter waits, batches and loopback.
func TestCyclonus(t *testing.T) {
	t.Parallel()
	logrus.SetLevel(logrus.ErrorLevel)
	cluster := newCyclonusCluster(t, clusterlab.Connect(t))
	namespaces := []string{"x", "y", "z"}
	resources, err := probe.NewDefaultResources(cluster, namespaces, []string{"a", "b", "c"}, []int{80, 81},
		[]corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP},
		nil, int(clusterlab.Patience.Seconds()), false, "")
	must.NoError(t, err)
	ipBlockPod, err := resources.GetPod("z", "c")
	must.NoError(t, err)
	interpreter := connectivity.NewInterpreter(cluster, resources, &connectivity.InterpreterConfig{
		ResetClusterBeforeTestCase:       true,
		VerifyClusterStateBeforeTestCase: true,
		KubeProbeRetries:                 1,
		PerturbationWaitSeconds:          1,
		BatchJobs:                        true,
		IgnoreLoopback:                   true,
	})

	for m, mode := range []generator.ProbeMode{generator.ProbeModePodIP, generator.ProbeModeServiceIP} {
		t.Run(string(mode), func(t *testing.T) {
			all := generator.NewTestCaseGenerator(true, ipBlockPod.IP, namespaces, nil, cli.DefaultExcludeTags).GenerateTestCases()
			if len(all) != 112 {
				t.Fatalf("cyclonus generated %d cases, want 112", len(all))
			}
			cases := newTally(t)
			var count cellCount
			for i, testCase := range all {
				if *slice && !inSlice(i, m, testCase) {
					continue
				}
				for _, step := range testCase.Steps {
					step.Probe.Mode = mode
				}
				cases.run(fmt.Sprintf("%03d", i+1), func(t *testing.T) {
					count.check(t, interpreter.ExecuteTestCase(testCase))
				})
			}
			t.Logf("%+v", count)
		})
	}
}

// A cellCount sums up what was compared, so that a pass can be told from a run that probed nothing.
type cellCount struct {
	Steps, RetriedSteps, Allowed, Blocked, Loopback int
}

// check holds a result to cyclonus's verdict. cyclonus expects policy to apply
// between a pod and itself, against the NetworkPolicy API, so it is told to
// ignore those cells, and they must all be allowed instead.
func (c *cellCount) check(t *testing.T, result *connectivity.Result) {
	must.NoError(t, result.Err)
	if !result.Passed(true) {
		t.Errorf("cyclonus failed %q", result.TestCase.Description)
		(&connectivity.Printer{IgnoreLoopback: true}).PrintTestCaseResult(result)
	}
	for i, step := range result.Steps {
		c.Steps++
		if len(step.KubeProbes) > 1 {
			c.RetriedSteps++
			wrong := firstDifferences(step)
			t.Logf("step %d of %q was probed again; at first %d cells differed, such as %q",
				i+1, result.TestCase.Description, len(wrong), wrong[:min(len(wrong), 6)])
		}
		table := step.LastKubeProbe()
		for _, pair := range table.Wrapped.Keys() {
			for port, cell := range table.Get(pair.From, pair.To).JobResults {
				switch {
				case pair.From == pair.To:
					c.Loopback++
					if cell.Combined != probe.ConnectivityAllowed {
						t.Errorf("step %d: %s to itself on %s: %s", i+1, pair.From, port, cell.Combined)
					}
				case cell.Combined == probe.ConnectivityAllowed:
					c.Allowed++
				case cell.Combined == probe.ConnectivityBlocked:
					c.Blocked++
				}
			}
		}
	}
}

func firstDifferences(step *connectivity.StepResult) (cells []string) {
	table := step.KubeProbes[0]
	for _, pair := range table.Wrapped.Keys() {
		for port, cell := range table.Get(pair.From, pair.To).JobResults {
			if pair.From != pair.To && cell.Combined != step.SimulatedProbe.Get(pair.From, pair.To).JobResults[port].Combined {
				cells = append(cells, fmt.Sprintf("%s to %s on %s: %s", pair.From, pair.To, port, cell.Combined))
			}
		}
	}
	return cells
}
