package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/crd"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// unknownAfter is how long the hub has to mention a policy that the API server lacks.
const unknownAfter = 3 * time.Second

func (a *app) waitCommand() *cobra.Command {
	var files []string
	cmd := &cobra.Command{
		Use:   "wait (KIND/NAME... | -f FILE)",
		Short: "Wait until every node enforces a policy, or its deletion",
		Long: `Wait until every node has a policy in its kernel, as the API server now has it, or has dropped one that was deleted.
At --timeout it names the nodes that have not, and exits 1. It needs the hub, and the view role in the policy's namespace.`,
		Example: `  kubectl apply -f policy.yaml && latchctl wait -f policy.yaml
  latchctl wait -n shop networkpolicy/db --timeout 30s`,
		RunE: func(cmd *cobra.Command, args []string) error {
			ids, err := a.waitTargets(files, args)
			if err != nil {
				return err
			}
			return a.wait(cmd.Context(), ids)
		},
	}
	cmd.Flags().StringArrayVarP(&files, "filename", "f", nil, "wait for the policies in this file or directory, or - for standard input; may be repeated")
	_ = cmd.MarkFlagFilename("filename", "yaml", "yml", "json")
	a.kubeconfigFlags(cmd)
	return cmd
}

// kubeconfigFlags are for a command that always reads the API server. The plugin has them already.
func (a *app) kubeconfigFlags(cmd *cobra.Command) {
	if !a.plugin {
		cmd.Flags().StringVar(&a.kube.kubeconfig, "kubeconfig", "", "the kubeconfig to use, if not kubectl's")
		cmd.Flags().StringVar(&a.kube.context, "context", "", "the kubeconfig's context to use")
	}
}

func (a *app) waitTargets(files, args []string) (ids []model.ObjectID, _ error) {
	namespace, err := a.liveModel().currentNamespace()
	if err != nil {
		return nil, err
	}
	if len(files) > 0 {
		update, err := (&modelSource{app: a, namespace: namespace}).read(files)
		if err != nil {
			return nil, err
		}
		ids = slices.SortedFunc(maps.Keys(update.Policies), model.ObjectID.Compare)
	}
	if len(args) > 1 && !strings.Contains(args[0], "/") { // KIND NAME..., as kubectl also takes
		for i := range args[1:] {
			args[i+1] = args[0] + "/" + args[i+1]
		}
		args = args[1:]
	}
	for _, arg := range args {
		word, name, _ := strings.Cut(arg, "/")
		id := model.ObjectID{Kind: model.PolicyKindOf(word), Key: model.Key{Name: name}}
		if id.Kind == "" || name == "" || strings.Contains(name, "/") {
			return nil, fmt.Errorf("%q is not KIND/NAME with a kind of policy, such as networkpolicy/web", arg)
		}
		if model.Namespaced(id.Kind) {
			id.Namespace = namespace
		}
		ids = append(ids, id)
	}
	if len(ids) == 0 {
		return nil, errors.New("there is no policy to wait for: name one as KIND/NAME, or give a file that has one")
	}
	return ids, nil
}

// awaited is one policy that wait follows, and in the end its result.
type awaited struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
	Deleted   bool   `json:"deleted"`
	Enforced  bool   `json:"enforced"`
	// Entry is absent until the hub has reported on this version.
	Entry *v1alpha1.PolicyEntry `json:"status,omitempty"`

	version, namespaceVersion uint64
	mentioned                 bool
	// omitted is set while the status is full of policies that changed later.
	omitted bool
}

func (w *awaited) String() string {
	return strings.ToLower(w.Kind) + "/" + w.Name + pick(w.Namespace != "", " in "+w.Namespace, "")
}

func (a *app) wait(ctx context.Context, ids []model.ObjectID) error {
	config, err := a.kube.config()
	if err != nil {
		return err
	}
	config.QPS = 100
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	all, err := readAwaited(ctx, config, ids)
	if err != nil {
		return err
	}
	byNamespace := map[string][]*awaited{}
	for _, w := range all {
		byNamespace[w.Namespace] = append(byNamespace[w.Namespace], w)
	}
	group, watching := errgroup.WithContext(ctx)
	for namespace, policies := range byNamespace {
		status := model.Key{Namespace: namespace, Name: v1alpha1.NamespaceStatusName}
		if namespace == "" {
			status = model.Key{Namespace: a.kube.daemonNamespace, Name: v1alpha1.ClusterStatusName}
		}
		group.Go(func() error { return awaitStatus(watching, config, status, policies) })
	}
	if err := group.Wait(); err != nil && !errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return err
	}
	for _, w := range all {
		a.printAwaited(w)
	}
	return outcome(!slices.ContainsFunc(all, func(w *awaited) bool { return !w.Enforced }), nil)
}

// readAwaited reads the versions that the nodes must reach.
func readAwaited(ctx context.Context, config *rest.Config, ids []model.ObjectID) (all []*awaited, _ error) {
	client, err := metadata.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	versions := map[model.ObjectID]uint64{}
	read := func(id model.ObjectID) error {
		for _, gvr := range model.Resources(id.Kind) {
			if versions[id] != 0 {
				break
			}
			object, err := client.Resource(gvr).Namespace(id.Namespace).Get(ctx, id.Name, metav1.GetOptions{})
			if err == nil {
				versions[id] = model.VersionNumber(object.ResourceVersion)
			} else if !apierrors.IsNotFound(err) {
				return fmt.Errorf("read %s: %w", id, err)
			}
		}
		return nil
	}
	for _, id := range ids {
		// The Namespace's label can put the policy in audit mode.
		namespace := model.ObjectID{Kind: model.KindNamespace, Key: model.Key{Name: id.Namespace}}
		err := read(id)
		if err == nil && id.Namespace != "" {
			err = read(namespace)
		}
		if err != nil {
			return nil, err
		}
		all = append(all, &awaited{
			Kind: id.Kind, Namespace: id.Namespace, Name: id.Name, Deleted: versions[id] == 0, version: versions[id], namespaceVersion: versions[namespace],
		})
	}
	return all, nil
}

func awaitStatus(ctx context.Context, config *rest.Config, name model.Key, policies []*awaited) error {
	client, err := crd.New[v1alpha1.PolicyStatus](config, v1alpha1.PolicyStatuses)
	if err != nil {
		return err
	}
	follow := func(ctx context.Context) error {
		return client.Until(ctx, name.Namespace, name.Name, func(status *v1alpha1.PolicyStatus) (done bool, _ error) {
			done = true
			for _, w := range policies {
				if err := w.update(cmp.Or(status, &v1alpha1.PolicyStatus{}).Status); err != nil {
					return false, err
				}
				done = done && w.Enforced
			}
			return done, nil
		})
	}
	// A misspelt name must not pass for a deletion, nor take the whole timeout.
	brief, cancel := context.WithTimeout(ctx, unknownAfter)
	defer cancel()
	err = follow(brief)
	if err != nil && brief.Err() != nil {
		if i := slices.IndexFunc(policies, func(w *awaited) bool { return w.Deleted && !w.mentioned }); i >= 0 {
			return fmt.Errorf("%s does not exist, and %s", policies[i],
				pick(policies[i].omitted, "the hub's status is too full to list older deletions", "the hub knows of no recent deletion"))
		}
		err = follow(ctx)
	}
	if apierrors.IsNotFound(err) {
		return errors.New("the cluster has no PolicyStatus kind: wait needs the hub, which the chart installs with hub.enabled")
	}
	return err
}

func (w *awaited) update(list v1alpha1.PolicyList) error {
	i := slices.IndexFunc(list.Policies, func(e v1alpha1.PolicyEntry) bool { return e.Kind == w.Kind && e.Name == w.Name })
	older := func(e v1alpha1.PolicyEntry) bool { return model.VersionNumber(e.ResourceVersion) < w.version }
	w.omitted = i < 0 && list.Omitted > 0 && !slices.ContainsFunc(list.Policies, older)
	if i < 0 || w.Enforced {
		return nil
	}
	e := &list.Policies[i]
	w.mentioned = true
	switch {
	case model.VersionNumber(e.ResourceVersion) < w.version || model.VersionNumber(list.NamespaceVersion) < w.namespaceVersion:
	case w.Deleted == (e.Deleted != nil):
		w.Entry, w.Enforced = e, e.State == v1alpha1.PolicyEnforced
	case !w.Deleted:
		return fmt.Errorf("%s was deleted meanwhile", w)
	}
	return nil
}

func (a *app) printAwaited(w *awaited) {
	switch {
	case a.format == formatJSON:
		a.out.document(w)
	case w.Enforced && w.Deleted:
		a.out.linef("%s is gone from every node", w)
	case w.Enforced:
		a.out.linef("%s is %s on every node", w, pick(w.Entry.Audit, "in audit mode", "enforced"))
	case w.omitted:
		a.out.linef("%s: the hub's status is full, and lists only policies that changed later; change any annotation of this one to have it listed", w)
	case w.Entry == nil:
		a.out.linef("%s: the hub has not reported on this version in %s; is latch-hub running?", w, a.timeout)
	default:
		a.out.linef("%s is %s after %s, on %d of the nodes:", w, pick(w.Deleted, "not known to be gone", "not enforced"), a.timeout, w.Entry.NodeCount)
		var rows [][]string
		for _, node := range w.Entry.Nodes {
			rows = append(rows, []string{"  " + node.Name, node.Reason, node.Message})
		}
		a.out.table(rows)
		if more := int(w.Entry.NodeCount) - len(rows); more > 0 {
			a.out.linef("  and %d more, which `kubectl latch status` lists", more)
		}
	}
}
