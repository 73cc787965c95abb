package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/manifest"
	"github.com/latch-policy/latch/daemon/internal/model"
)

const formatJUnit format = "junit"

func (a *app) testCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "test [-f MANIFESTS] FILE...",
		Short: "Check a list of connections that must be allowed or denied",
		Long: `Check a list of connections that must be allowed or denied.

FILE is a YAML list whose values are those of explain:

  - {from: shop/web, to: "service:shop/db", port: 5432, expect: allow}
  - {from: edge/*, to: shop/db, port: 5432/tcp, expect: deny}

NAMESPACE/* stands for each workload there. An entry holds only if it does for
every pod and backend. It exits 0 if all hold, 1 if not, and 2 on an error, such
as an end that matches nothing.`,
		Example: `  latchctl test -f manifests/ policy-tests.yaml
  helm template shop chart/ | latchctl test -f - -o junit policy-tests.yaml`,
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: cobra.FixedCompletions([]string{"yaml", "yml", "json"}, cobra.ShellCompDirectiveFilterFileExt),
	}
	input := a.modelFlags(cmd)
	a.outputFlag(cmd, formatJUnit)

	cmd.RunE = func(cmd *cobra.Command, files []string) error {
		if slices.Contains(files, "-") && slices.Contains(input.files, "-") {
			return errors.New("standard input can hold the manifests or the tests, not both")
		}
		expectations, err := a.readTests(files)
		if err != nil {
			return err
		}
		for _, e := range expectations {
			input.wanted = append(input.wanted, explain.Namespaces(&adminv1.ExplainRequest{From: e.From, To: e.To})...)
		}
		state, err := input.load(cmd.Context())
		if err != nil {
			return err
		}
		var report testReport
		var errs []error
		for _, e := range expectations {
			result := testResult{expectation: e}
			if err := result.check(input, state); err != nil {
				result.Error, errs = err.Error(), append(errs, fmt.Errorf("%s:%d: %w", e.File, e.Line, err))
			}
			report.add(result)
		}
		a.out.testReport(a.format, report)
		return outcome(report.Failed == 0, errors.Join(errs...))
	}
	return cmd
}

func (a *app) readTests(paths []string) (all []expectation, _ error) {
	for _, path := range paths {
		in, name, err := manifest.Open(path, a.stdin)
		if err != nil {
			return nil, err
		}
		defer in.Close()
		expectations, err := readExpectations(name, in)
		if err != nil {
			return nil, err
		}
		all = append(all, expectations...)
	}
	return all, nil
}

// testResult is what became of one expectation.
type testResult struct {
	expectation
	// Result is pass, fail or error.
	Result string `json:"result"`
	// Pairs counts the pairs of ends that were checked, and Failures those for which it does not hold.
	Pairs    int `json:"pairs"`
	Failures int `json:"failures"`
	// Explanation is explain's text for the first few of those.
	Explanation string `json:"explanation,omitempty"`
	// Assumptions are what the result rests on, and could not be known.
	Assumptions []string `json:"assumptions,omitempty"`
	Error       string   `json:"error,omitempty"`
}

// mostExplained bounds the failures and the assumptions that one entry prints.
const mostExplained = 3

func (r *testResult) check(input *modelSource, state *model.State) error {
	senders, err := expandEnd(input, state, r.From)
	if err != nil {
		return fmt.Errorf("from: %w", err)
	}
	receivers, err := expandEnd(input, state, r.To)
	if err != nil {
		return fmt.Errorf("to: %w", err)
	}
	for _, from := range senders {
		for _, to := range receivers {
			if err := r.checkPair(state, from, to); err != nil {
				return err
			}
		}
	}
	if r.Pairs == 0 {
		return errors.New("the ends match only one pod, and NetworkPolicy does not isolate it from itself")
	}
	return nil
}

func (r *testResult) checkPair(state *model.State, from, to string) error {
	query, err := explain.Parse(state, &adminv1.ExplainRequest{From: from, To: to, Port: r.Port, Domains: r.Domains, Ipv6: r.IPv6})
	if err != nil {
		return err
	}
	resp := query.Answer()
	if len(resp.Paths) == 0 && r.Expect == adminv1.VerdictDeny {
		return errors.New(resp.Obstacle + ", so no policy is tested")
	}
	if strings.HasSuffix(r.From, wholeNamespace) || strings.HasSuffix(r.To, wholeNamespace) {
		resp.Paths = slices.DeleteFunc(resp.Paths, toItself)
		if len(resp.Paths) == 0 && resp.Obstacle == "" {
			return nil
		}
		explain.Conclude(resp)
	}
	r.Pairs++
	for _, text := range query.Assumptions() {
		if len(r.Assumptions) < mostExplained && !slices.Contains(r.Assumptions, text) {
			r.Assumptions = append(r.Assumptions, text)
		}
	}
	// A sender can go round an obstacle, as by dialing an address in place of a name.
	someAllowed := slices.ContainsFunc(resp.Paths, func(p *adminv1.Path) bool { return p.Verdict == adminv1.VerdictAllow })
	if resp.Verdict == r.Expect && (r.Expect == adminv1.VerdictAllow || !someAllowed) {
		return nil
	}
	r.Failures++
	if r.Failures <= mostExplained {
		var text strings.Builder
		(&printer{w: &text}).explanation(resp)
		r.Explanation += text.String()
	}
	return nil
}

func toItself(p *adminv1.Path) bool {
	return p.Egress.Enforced.Reason == adminv1.ReasonSelf || p.Ingress.Enforced.Reason == adminv1.ReasonSelf
}

const wholeNamespace = "/*"

// expandEnd turns NAMESPACE/* into the workloads and standalone pods there.
func expandEnd(input *modelSource, state *model.State, end string) (ends []string, _ error) {
	namespace, whole := strings.CutSuffix(end, wholeNamespace)
	if !whole {
		end, err := input.qualify(end)
		return []string{end}, err
	}
	for _, pod := range state.PodsIn(namespace) {
		if !pod.Finished {
			ends = append(ends, namespace+"/"+cmp.Or(pod.Workload, pod.Name))
		}
	}
	if ends == nil {
		return nil, fmt.Errorf("%s matches nothing: no pod or workload is in namespace %q", end, namespace)
	}
	return slices.Compact(slices.Sorted(slices.Values(ends))), nil
}
