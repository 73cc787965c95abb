package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// analysis is what matrix, lint and diff share: a cluster, and files to apply to it.
type analysis struct {
	input    *modelSource
	opts     analyze.Options
	proposal analyze.Proposal
	// namespaceGiven reports whether --default-namespace was set.
	namespaceGiven func() bool
	// cronJobs adds the pod templates of a running cluster's CronJobs.
	cronJobs bool
}

func (a *app) analysisFlags(cmd *cobra.Command) *analysis {
	n := &analysis{input: a.modelFlags(cmd), namespaceGiven: func() bool { return cmd.Flags().Changed("default-namespace") }}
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
	n.input.wanted = n.opts.Namespaces
	if len(proposed) > 0 {
		n.proposal.Objects, err = n.readProposal(proposed)
		if err != nil {
			return nil, nil, err
		}
	}
	before, err = n.input.load(ctx)
	if err == nil && n.cronJobs && n.input.fromAPIServer() {
		err = n.input.app.addCronJobs(ctx, before)
	}
	if err != nil {
		return nil, nil, err
	}
	if err := n.keepToSight(before.Sight); err != nil {
		return nil, nil, err
	}
	if n.input.live() && !n.input.app.plugin && !before.AllServices {
		n.input.app.errOut.notes([]string{"the daemon knows only the Services that policies name, so the others are left out; --kubeconfig or -f reads them"})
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

// readProposal puts objects that name no namespace where kubectl would, if the cluster is kubectl's.
func (n *analysis) readProposal(paths []string) (_ model.Update, err error) {
	if n.input.fromAPIServer() && !n.namespaceGiven() {
		n.input.namespace, err = n.input.currentNamespace()
		if len(n.opts.Namespaces) == 1 {
			n.input.namespace = n.opts.Namespaces[0]
		}
	}
	if err != nil {
		return model.Update{}, err
	}
	return n.input.read(paths)
}

// keepToSight narrows the results to what the user may read.
func (n *analysis) keepToSight(sight *model.Sight) error {
	if sight != nil && len(n.opts.Namespaces) == 0 {
		n.opts.Namespaces = sight.Namespaces
	}
	names := slices.Clone(n.opts.Namespaces)
	for id := range n.proposal.Objects.Policies {
		if id.Namespace != "" {
			names = append(names, id.Namespace)
		}
	}
	return checkSight(sight, names)
}

func checkSight(sight *model.Sight, namespaces []string) error {
	for _, name := range namespaces {
		if !sight.Sees(name) {
			return fmt.Errorf("you may not read the pods and policies of namespace %q, or it is not named with -n", name)
		}
	}
	return nil
}

// policyMeant finds the one policy that an ID without a kind can mean. It looks a bare
// name up in the chosen namespaces, or else the current one, unless a cluster policy has it.
func (n *analysis) policyMeant(id model.ObjectID, s *model.State) (model.ObjectID, error) {
	var found []model.ObjectID
	lookIn := func(namespace string) {
		for _, kind := range model.PolicyKinds {
			candidate := model.ObjectID{Kind: kind, Key: model.Key{Namespace: namespace, Name: id.Name}}
			if (id.Kind == "" || id.Kind == kind) && s.Policy(candidate) != nil && !slices.Contains(found, candidate) {
				found = append(found, candidate)
			}
		}
	}
	lookIn(id.Namespace)
	if id.Namespace == "" && found == nil && !n.input.app.allNamespaces {
		namespaces := n.opts.Namespaces
		if len(namespaces) == 0 {
			current, err := n.input.currentNamespace()
			if err != nil {
				return id, err
			}
			namespaces = []string{current}
		}
		for _, namespace := range namespaces {
			lookIn(namespace)
		}
	}
	switch {
	case len(found) == 0:
		return id, nil
	case len(found) == 1:
		return found[0], nil
	case found[0].Key == found[1].Key:
		return id, fmt.Errorf("--delete %s could mean %s or %s; write KIND:%[1]s", id.Key, found[0], found[1])
	}
	return id, fmt.Errorf("--delete %s could mean %s or %s", id.Name, found[0].Key, found[1].Key)
}

// parsePolicy reads [KIND:][NAMESPACE/]NAME.
func parsePolicy(text string) (id model.ObjectID) {
	for _, kind := range model.PolicyKinds {
		if prefix, rest, found := strings.Cut(text, ":"); found && strings.EqualFold(prefix, kind) {
			id.Kind, text = kind, rest
		}
	}
	id.Name = text
	if namespace, name, found := strings.Cut(text, "/"); found {
		id.Key = model.Key{Namespace: namespace, Name: name}
	}
	return id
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
