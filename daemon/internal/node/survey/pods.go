package survey

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/internal/preflight"
)

func checkPods(ctx context.Context, r *preflight.Report, node *endpoint.Node, config Config) error {
	state, err := readOnce(ctx, config)
	if err != nil {
		return err
	}
	if state.Node(config.Node) == nil {
		r.Add(preflight.Pods, preflight.Warning, fmt.Sprintf("%s has no Node %q", config.Source.Status().Name, config.Node), "Check --node-name.")
	}
	sandboxes, err := node.Survey(state)
	slices.SortFunc(sandboxes, func(a, b *reconcile.Sandbox) int { return strings.Compare(a.Pod.String(), b.Pod.String()) })
	r.Seen[preflight.Pods] = fmt.Sprintf("%d running", len(sandboxes))
	for _, s := range sandboxes {
		add := func(cause, remedy string) {
			r.Add(preflight.Pods, preflight.Unenforced, fmt.Sprintf("%s would be Unenforced: %s", s.Pod.Key, cause), remedy)
		}
		if s.Bypass != "" {
			add(s.Bypass, "Take that interface from the pod, or accept that policy does not hold there.")
		}
		networks := node.OutsidePolicy.Describe(s.Pod)
		switch {
		case networks == "":
		case node.CheckNetworks(state, s.Pod) != nil:
			add(networks+"; a policy restricts it, so it could not start again", "Take that network from the pod, or list it in --networks-outside-policy (latchd.networksOutsidePolicy in the chart).")
		default:
			add(networks, "Take that network from the pod, or accept that policy does not hold there.")
		}
	}
	// A conflist does not show every primary that makes no usable veth.
	fromPrimary := slices.DeleteFunc(sandboxes, func(s *reconcile.Sandbox) bool { return s.Netns() == podnet.NoNetns || s.Pod.Extras().Networks != nil })
	if len(fromPrimary) > 0 && !slices.ContainsFunc(fromPrimary, hasUsableVeth) {
		r.Add(preflight.Primary, preflight.Blocker, "no running pod has a veth that Latch can use, so no new pod would start",
			"Put the primary CNI plugin in a mode that gives pods a veth, or keep Latch off this node with nodeSelector.")
	}
	return err
}

func hasUsableVeth(s *reconcile.Sandbox) bool {
	return slices.ContainsFunc(s.Interfaces, func(i reconcile.Interface) bool { return !i.Virtual() && i.Master == "" })
}

// readOnce returns the cluster as the source first has it.
func readOnce(ctx context.Context, config Config) (*model.State, error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var state *model.State
	err := config.Source.Run(ctx, func(update model.Update) {
		if state == nil {
			state = model.NewState()
			state.Here, state.AuditAll = config.Node, config.Audit
		}
		state.Apply(update)
		stop()
	})
	if state == nil {
		status := config.Source.Status()
		return nil, errors.Join(err, fmt.Errorf("cannot read %s", strings.Join(append([]string{status.Name}, status.Problems...), ": ")))
	}
	return state, nil
}
