package cli

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// complete makes the shell offer the results of names as a flag's values.
func complete(cmd *cobra.Command, flag string, names func(context.Context) []string) {
	err := cmd.RegisterFlagCompletionFunc(flag, func(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), 5*time.Second)
		defer cancel()
		offered := slices.DeleteFunc(names(ctx), func(name string) bool { return !strings.HasPrefix(name, typed) || !plainWord(name) })
		slices.Sort(offered)
		return slices.Compact(offered), cobra.ShellCompDirectiveNoFileComp
	})
	if err != nil {
		panic(err) // the flag's name is misspelled
	}
}

// plainWord reports whether a shell would take name without quoting.
func plainWord(name string) bool {
	return strings.Trim(strings.ToLower(name), "abcdefghijklmnopqrstuvwxyz0123456789-._/:") == ""
}

func completeWords(cmd *cobra.Command, flag string, words ...string) {
	complete(cmd, flag, func(context.Context) []string { return slices.Clone(words) })
}

func (a *app) nodeNames(ctx context.Context) []string {
	daemons, _ := a.daemons(ctx)
	var names []string
	for _, d := range daemons {
		names = append(names, d.node)
	}
	return names
}

func (m *modelSource) podNames(ctx context.Context) []string {
	return namesOf(ctx, m, (*model.State).Pods)
}

func (m *modelSource) policyKeys(ctx context.Context) []string {
	return namesOf(ctx, m, (*model.State).Policies)
}

func namesOf[T fmt.Stringer](ctx context.Context, m *modelSource, objects func(*model.State) iter.Seq[T]) (names []string) {
	state, err := m.load(ctx)
	if err != nil {
		return nil
	}
	for object := range objects(state) {
		names = append(names, object.String())
	}
	return names
}

func (m *modelSource) namespaceNames(ctx context.Context) []string {
	names := m.podNames(ctx)
	for i, name := range names {
		names[i], _, _ = strings.Cut(name, "/")
	}
	return names
}
