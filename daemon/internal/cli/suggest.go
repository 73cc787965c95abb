package cli

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	batchv1client "k8s.io/client-go/kubernetes/typed/batch/v1"
	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
	"github.com/latch-policy/latch/daemon/internal/model"
)

func (a *app) suggestCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "suggest [-n NAMESPACE | -A]",
		Short: "Write least-privilege NetworkPolicies from recorded flows",
		Long: `Write NetworkPolicies that allow a namespace's recorded connections and DNS, and no more.

It uses the whole history in the TrafficReports, or without those the daemons'
recent records and open connections, or the --flows files.
The cluster supplies the labels. Every recorded connection is allowed, so review
the result: a comment on each rule says how often and when its connections were
seen. If the policies allow less or more than that, it warns and exits 1.`,
		Example: `  latchctl suggest -n shop > policies.yaml
  latchctl suggest -n shop --flows week.jsonl -f manifests/
  kubectl logs -n kube-system -l app.kubernetes.io/name=latch --tail=-1 | latchctl suggest -n shop --flows -
  latchctl flows --since 1h -o json | latchctl suggest -n shop --flows -`,
		Args: cobra.NoArgs,
	}
	var opts analyze.SuggestOptions
	input, resolver, flags := a.modelFlags(cmd), dnsFlag(cmd), cmd.Flags()
	flags.StringSliceVarP(&opts.Namespaces, "namespace", "n", nil, "the namespaces to write policies for (default: the kubeconfig context's)")
	flags.BoolVar(&opts.IncludeDenied, "include-denied", false, "also allow the connections that policy denied")
	kind := flags.String("kind", model.KindNetworkPolicy, "with LatchNetworkPolicy, name domains, Services and nodes in place of addresses")
	audit := flags.Bool("audit", false, "give the policies the audit label, so that they deny nothing yet")
	completeWords(cmd, "kind", model.KindNetworkPolicy, model.KindLatchPolicy)
	files := flags.StringArray("flows", nil, "read records from this file of JSON lines, or - for standard input; may be repeated")
	complete(cmd, "namespace", input.namespaceNames)

	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		opts.DNS, err = analyze.ParseDNS(*resolver)
		if err != nil {
			return fmt.Errorf("--dns: %w", err)
		}
		opts.Latch = model.PolicyKindOf(*kind) == model.KindLatchPolicy
		if !model.Namespaced(model.PolicyKindOf(*kind)) {
			return fmt.Errorf("--kind: %q is neither %s nor %s", *kind, model.KindNetworkPolicy, model.KindLatchPolicy)
		}
		if len(opts.Namespaces) == 0 && !a.allNamespaces {
			namespace, err := input.currentNamespace()
			if err != nil {
				return err
			}
			opts.Namespaces = []string{namespace}
		}
		return a.suggest(cmd.Context(), input, *files, opts, *audit)
	}
	return cmd
}

func (a *app) suggest(ctx context.Context, input *modelSource, files []string, opts analyze.SuggestOptions, audit bool) error {
	collectLate()
	recording, err := a.record(ctx, input, files, opts.Namespaces)
	if err != nil {
		return err
	}
	a.errOut.linef("note: %s", recording.period)
	input.wanted = opts.Namespaces
	state, err := input.load(ctx)
	if err == nil {
		err = checkSight(state.Sight, opts.Namespaces)
	}
	if err == nil && input.fromAPIServer() {
		err = a.addCronJobs(ctx, state)
	}
	if err != nil {
		return err
	}
	if err := checkNamespaces(opts.Namespaces, state); err != nil {
		return err
	}
	suggestion, err := analyze.Suggest(state, &recording.Recording, opts)
	if err != nil {
		return err
	}
	for _, p := range suggestion.Policies {
		if audit {
			p.Labels = map[string]string{model.ModeLabel: model.ModeAudit}
		}
	}
	for _, warning := range suggestion.Warnings {
		a.errOut.linef("warning: %s", warning)
	}
	a.errOut.notes(suggestion.Notes)
	return outcome(len(suggestion.Warnings) == 0 && !recording.incomplete, a.printPolicies(suggestion.Policies, recording.period))
}

// addCronJobs adds each CronJob's pod template, since between runs it may have no pod to take labels from.
func (a *app) addCronJobs(ctx context.Context, state *model.State) error {
	config, err := a.kube.config()
	if err != nil {
		return err
	}
	client, err := batchv1client.NewForConfig(config)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	namespaces := []string{metav1.NamespaceAll}
	if state.Sight != nil {
		namespaces = state.Sight.Namespaces
	}
	var jobs []batchv1.CronJob
	for _, namespace := range namespaces {
		list, err := client.CronJobs(namespace).List(ctx, metav1.ListOptions{})
		if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) {
			a.errOut.linef("note: left out the CronJobs that have no pod now: %v", err)
			continue
		}
		if err != nil {
			return fmt.Errorf("list CronJobs: %w", err)
		}
		jobs = append(jobs, list.Items...)
	}
	templates := map[model.Key]*model.Pod{}
	for i := range jobs {
		job := &jobs[i]
		template := &job.Spec.JobTemplate.Spec.Template
		pod := model.FromPod(&corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec})
		// No real pod has a slash in its name.
		pod.Workload, pod.Template = "CronJob/"+job.Name, true
		pod.Key = model.Key{Namespace: job.Namespace, Name: pod.Workload}
		templates[pod.Key] = pod
	}
	state.Apply(model.Update{Pods: templates})
	return nil
}

func (a *app) printPolicies(policies []analyze.SuggestedPolicy, period string) error {
	if a.format == formatJSON {
		a.out.document(struct {
			APIVersion string                    `json:"apiVersion"`
			Kind       string                    `json:"kind"`
			Items      []analyze.SuggestedPolicy `json:"items"`
		}{"v1", "List", policies})
		return nil
	}
	var text bytes.Buffer
	out := &printer{w: &text}
	out.linef("# Suggested by Latch: %s.", period)
	for _, p := range policies {
		document, err := yaml.Marshal(p)
		if err != nil {
			return err
		}
		out.linef("---")
		// The keys are sorted, so the first items at this depth are the egress rules, and the next the ingress rules.
		evidence := slices.Concat(p.EgressEvidence, p.IngressEvidence)
		for line := range strings.Lines(string(document)) {
			if strings.HasPrefix(line, "  - ") && len(evidence) > 0 {
				for _, comment := range evidence[0] {
					out.linef("  # %s", comment)
				}
				evidence = evidence[1:]
			}
			out.lines(line)
		}
	}
	a.out.write(text.Bytes(), nil)
	return nil
}
