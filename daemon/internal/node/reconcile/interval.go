package reconcile

import (
	"maps"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// minCommitInterval follows each costly commit. Every ADD waits while a commit
// runs, so for this long the changes that could make another are held back.
const minCommitInterval = time.Second

// interval holds changes back while it lasts.
type interval struct {
	over <-chan time.Time // nil between intervals
	held model.Update
	// costly has the namespaces whose own policies have made an ADD's commit costly. Their next ADD waits for the end.
	costly []string
}

func (i *interval) start() {
	if i.over == nil {
		i.over, i.held = time.After(minCommitInterval), model.NewUpdate()
	}
}

// end returns all that was held back.
func (i *interval) end() model.Update {
	held := i.held
	*i = interval{}
	return held
}

// admit holds back what can change the node's rules, and returns the rest of
// an update. Addresses never wait: a pod that passed for an external address
// would escape a Deny. Nor does a new namespace, which its pods would overtake.
func (i *interval) admit(editor *Editor, update model.Update) model.Update {
	if i.over == nil {
		return update
	}
	state, now := editor.state, model.NewUpdate()
	now.Nodes = update.Nodes
	maps.Copy(i.held.Services, update.Services)
	maps.Copy(i.held.Policies, update.Policies)
	for name, ns := range update.Namespaces {
		if state.HasNamespace(name) {
			i.held.Namespaces[name] = ns
		} else {
			now.Namespaces[name] = ns
		}
	}
	for key, pod := range update.Pods {
		old := state.Pod(key)
		held, wasHeld := i.held.Pods[key]
		if wasHeld && !held.Same(pod) && held.Same(old) {
			// A sandbox keeps the last labels that its pod had.
			editor.apply(model.Update{Pods: map[model.Key]*model.Pod{key: held}})
		}
		delete(i.held.Pods, key)
		relabelled := pod.Same(old) && pod.Labels != old.Labels
		switch {
		case pod != nil && pod.Node == state.Here && pod.Pending && !pod.Same(old):
			i.held.Pods[key] = pod
		case relabelled && (state.HasSandbox(pod) || pod.Node == state.Here || wasHeld || len(update.Policies) > 0):
			// Its labels choose rules here, or are one edit with those policies.
			meanwhile := *pod
			meanwhile.Labels = old.Labels
			i.held.Pods[key], now.Pods[key] = pod, &meanwhile
		default:
			now.Pods[key] = pod
		}
	}
	return now
}

// holdsPolicyOf reports whether a policy of the namespace is held back.
func (i *interval) holdsPolicyOf(namespace string) bool {
	for key := range i.held.Policies {
		if key.Namespace == namespace {
			return true
		}
	}
	return false
}

// release returns what an ADD in a namespace cannot do without: all but other namespaces' own changes.
func (i *interval) release(namespace string) model.Update {
	due := model.NewUpdate()
	maps.Copy(due.Namespaces, i.held.Namespaces)
	clear(i.held.Namespaces)
	maps.Copy(due.Services, i.held.Services)
	clear(i.held.Services)
	for key, policy := range i.held.Policies {
		if key.Namespace == namespace || key.Namespace == "" {
			due.Policies[key] = policy
			delete(i.held.Policies, key)
		}
	}
	for key, pod := range i.held.Pods {
		if key.Namespace == namespace {
			due.Pods[key] = pod
			delete(i.held.Pods, key)
		}
	}
	return due
}
