package cli

import (
	"fmt"

	"github.com/spf13/cobra"
	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
)

func (a *app) suggestCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "suggest -n NAMESPACE",
		Short: "Write least-privilege NetworkPolicies from recorded flows",
		Long: `Write NetworkPolicies that allow a namespace's recorded connections and DNS, and no more.

It uses the daemons' recent records and open connections, or the --flows files.
The cluster supplies the labels. Every recorded connection is allowed, so review
the result. If the policies allow less or more than that, it warns and exits 1.`,
		Example: `  latchctl suggest -n shop > policies.yaml
  latchctl suggest -n shop --flows week.jsonl -f manifests/
  latchctl flows --since 1h -o json | latchctl suggest -n shop --flows -`,
		Args: cobra.NoArgs,
	}
	var opts analyze.SuggestOptions
	input, resolver, flags := a.modelFlags(cmd), dnsFlag(cmd), cmd.Flags()
	flags.StringSliceVarP(&opts.Namespaces, "namespace", "n", nil, "the namespaces to write policies for")
	flags.BoolVar(&opts.IncludeDenied, "include-denied", false, "also allow the connections that policy denied")
	files := flags.StringArray("flows", nil, "read records from this file of JSON lines, or - for standard input; may be repeated, oldest first")
	_ = cmd.MarkFlagRequired("namespace")
	complete(cmd, "namespace", input.namespaceNames)

	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		opts.DNS, err = analyze.ParseDNS(*resolver)
		if err != nil {
			return fmt.Errorf("--dns: %w", err)
		}
		recording, err := a.record(cmd.Context(), input, *files)
		if err != nil {
			return err
		}
		state, err := input.load(cmd.Context())
		if err != nil {
			return err
		}
		if err := checkNamespaces(opts.Namespaces, state); err != nil {
			return err
		}
		suggestion, err := analyze.Suggest(state, recording, opts)
		if err != nil {
			return err
		}
		for _, warning := range suggestion.Warnings {
			a.errOut.linef("warning: %s", warning)
		}
		a.errOut.notes(suggestion.Notes)
		return outcome(len(suggestion.Warnings) == 0, a.printPolicies(suggestion.Policies))
	}
	return cmd
}

func (a *app) printPolicies(policies []*networkingv1.NetworkPolicy) error {
	if a.format == formatJSON {
		a.out.document(struct {
			APIVersion string                        `json:"apiVersion"`
			Kind       string                        `json:"kind"`
			Items      []*networkingv1.NetworkPolicy `json:"items"`
		}{"v1", "List", policies})
		return nil
	}
	for _, p := range policies {
		text, err := yaml.Marshal(p)
		if err != nil {
			return err
		}
		a.out.lines("---\n" + string(text))
	}
	return nil
}
