package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// analysis is what matrix, lint and diff share: a cluster, and files to apply to it.
type analysis struct {
	input    *modelSource
	opts     analyze.Options
	proposal analyze.Proposal
}

func (a *app) analysisFlags(cmd *cobra.Command) *analysis {
	n := &analysis{input: a.modelFlags(cmd)}
	cmd.Flags().StringSliceVarP(&n.opts.Namespaces, "namespace", "n", nil, "show only results that involve these namespaces")
	complete(cmd, "namespace", n.input.namespaceNames)
	cmd.ValidArgsFunction = cobra.FixedCompletions([]string{"yaml", "yml", "json"}, cobra.ShellCompDirectiveFilterFileExt)
	return n
}

func (n *analysis) afterAuditFlag(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&n.opts.AfterAudit, "after-audit", false, "count the policies in audit mode as enforced")
}

// states returns the cluster as it is, and as it would be with the proposed files.
func (n *analysis) states(ctx context.Context, proposed []string) (before, after *model.State, err error) {
	if slices.Contains(proposed, "-") && slices.Contains(n.input.files, "-") {
		return nil, nil, errors.New("standard input can hold the cluster or the proposal, not both")
	}
	collectLate()
	if len(proposed) > 0 {
		n.proposal.Objects, err = n.input.read(proposed)
		if err != nil {
			return nil, nil, err
		}
	}
	before, err = n.input.load(ctx)
	if err != nil {
		return nil, nil, err
	}
	if n.input.live() && !n.input.app.plugin && !before.AllServices {
		n.input.app.errOut.notes([]string{"the daemon knows of no Services, so they are left out; --kubeconfig or -f reads them"})
	}
	n.proposal.Namespaces = n.opts.Namespaces
	for i, key := range n.proposal.Delete {
		n.proposal.Delete[i], err = n.policyMeant(key, before)
		if err != nil {
			return nil, nil, err
		}
	}
	after, err = n.proposal.After(before)
	if err != nil {
		return nil, nil, err
	}
	err = checkNamespaces(n.opts.Namespaces, before, after)
	if err != nil && len(n.input.files)+len(proposed) > 0 && checkNamespaces([]string{n.input.namespace}, after) == nil {
		err = fmt.Errorf("%w: objects that name no namespace are in %q, which --default-namespace changes", err, n.input.namespace)
	}
	return before, after, err
}

// policyMeant looks a bare name up in the chosen namespaces, or else the current one, unless a cluster policy has it.
func (n *analysis) policyMeant(key model.Key, s *model.State) (model.Key, error) {
	if key.Namespace != "" || s.Policy(key) != nil || n.input.app.allNamespaces {
		return key, nil
	}
	namespaces := n.opts.Namespaces
	if len(namespaces) == 0 {
		current, err := n.input.currentNamespace()
		if err != nil {
			return key, err
		}
		namespaces = []string{current}
	}
	meant := key
	for _, namespace := range namespaces {
		candidate := model.Key{Namespace: namespace, Name: key.Name}
		if s.Policy(candidate) == nil {
			continue
		}
		if meant != key && meant != candidate {
			return key, fmt.Errorf("--delete %s could mean %s or %s", key.Name, meant, candidate)
		}
		meant = candidate
	}
	return meant, nil
}

// checkNamespaces keeps a misspelled name from passing as a clean result.
func checkNamespaces(names []string, states ...*model.State) error {
	known := map[string]bool{}
	for _, s := range states {
		for ns := range s.Namespaces() {
			known[ns.Name] = true
		}
		for pod := range s.Pods() {
			known[pod.Namespace] = true
		}
		for p := range s.Policies() {
			known[p.Namespace] = true
		}
		for svc := range s.Services() {
			known[svc.Namespace] = true
		}
	}
	for _, name := range names {
		if !known[name] || name == "" {
			return fmt.Errorf("namespace %q not found", name)
		}
	}
	return nil
}

func dnsFlag(cmd *cobra.Command) *string {
	text := cmd.Flags().String("dns", analyze.DefaultDNS, "the pods' resolver, as NAMESPACE/KEY=VALUE, an IP address, or none")
	completeWords(cmd, "dns", "none")
	return text
}

func (p *printer) notes(notes []string) {
	for _, note := range notes {
		p.linef("note: %s", note)
	}
}

// failOnFlag takes one of words. The first is the default.
func failOnFlag(cmd *cobra.Command, usage string, words ...string) *format {
	chosen := format(words[0])
	cmd.Flags().Var(wordFlag{formatFlag{&chosen, words}}, "fail-on", usage)
	completeWords(cmd, "fail-on", words...)
	return &chosen
}

type wordFlag struct{ formatFlag }

func (wordFlag) Type() string { return "string" }

const groupsExplained = "A row for two ends takes precedence over one for their groups."

// groups lists the members of the groups that a table names.
func (p *printer) groups(groups []analyze.Group) {
	if len(groups) == 0 {
		return
	}
	const width = 100
	rows := [][]string{{"GROUP", "MEMBERS"}}
	for _, group := range groups {
		row := []string{group.Name, group.Members[0]}
		for _, name := range group.Members[1:] {
			if len(row[1])+len(name) < width {
				row[1] += " " + name
			} else {
				rows, row = append(rows, row), []string{group.Name, name}
			}
		}
		rows = append(rows, row)
	}
	p.linef("")
	p.linef(groupsExplained)
	p.table(rows)
}
