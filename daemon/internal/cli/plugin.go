package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"
)

// How the chart marks the daemon's pods.
const (
	daemonSelector  = "app.kubernetes.io/name=latch"
	daemonContainer = "latchd"
)

// kubeFlags say how to reach a cluster.
type kubeFlags struct {
	kubeconfig, context   string
	node, daemonNamespace string
}

// loader reads the kubeconfig as kubectl would.
func (k *kubeFlags) loader() clientcmd.ClientConfig {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = k.kubeconfig
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: k.context})
}

func (k *kubeFlags) config() (*rest.Config, error) {
	config, err := k.loader().ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	return config, nil
}

// namespace returns the context's namespace, or "default" if there is no kubeconfig.
func (k *kubeFlags) namespace() (string, error) {
	namespace, _, err := k.loader().Namespace()
	if err != nil && !clientcmd.IsEmptyConfig(err) {
		return "", fmt.Errorf("read the context's namespace from the kubeconfig: %w", err)
	}
	return cmp.Or(namespace, metav1.NamespaceDefault), nil
}

// becomePlugin turns latchctl's commands into those of kubectl latch.
func (a *app) becomePlugin(root *cobra.Command) {
	root.Use = "kubectl-latch"
	root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl latch"}
	flags := root.PersistentFlags()
	flags.StringVar(&a.kube.kubeconfig, "kubeconfig", "", "the kubeconfig to use, if not kubectl's")
	flags.StringVar(&a.kube.context, "context", "", "the kubeconfig's context to use")
	flags.StringVar(&a.kube.node, "node", "", "ask only this node's daemon")
	flags.StringVar(&a.kube.daemonNamespace, "daemon-namespace", "", "the namespace that Latch runs in (default: search all)")
	complete(root, "node", a.nodeNames)
	for _, cmd := range root.Commands() {
		cmd.Example = strings.ReplaceAll(cmd.Example, "latchctl ", "kubectl latch ")
	}
}

// clusterDaemons returns the daemons of the cluster, ordered by node. It uses
// only the caller's rights: to list the daemons' pods, and to exec in them.
func (a *app) clusterDaemons(ctx context.Context) ([]*daemon, error) {
	config, err := a.kube.config()
	if err != nil {
		return nil, err
	}
	client, err := corev1client.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	list, err := client.Pods(a.kube.daemonNamespace).List(ctx, metav1.ListOptions{LabelSelector: daemonSelector})
	if apierrors.IsForbidden(err) {
		return nil, fmt.Errorf("%w: list their pods (--daemon-namespace narrows the search): %w", errNoExec, err)
	}
	if err != nil {
		return nil, fmt.Errorf("list the daemon's pods (--daemon-namespace narrows the search): %w", err)
	}
	pods, err := daemonPods(list.Items, a.kube.node)
	if err != nil {
		return nil, err
	}
	if !mayExec(ctx, config, pods[0]) {
		return nil, fmt.Errorf("%w: that takes pods/exec in namespace %s", errNoExec, pods[0].Namespace)
	}
	var daemons []*daemon
	for _, pod := range pods {
		executor, err := a.relayIn(config, client, pod)
		if err != nil {
			return nil, err
		}
		d, err := a.open(pod.Spec.NodeName, func(_ context.Context, d *daemon) (net.Conn, error) { return connect(executor, d), nil })
		if err != nil {
			return nil, err
		}
		d.podReady = slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
		})
		daemons = append(daemons, d)
	}
	return daemons, nil
}

var errNoExec = errors.New("you may not reach Latch's daemons")

// mayExec is true unless the API server says no.
func mayExec(ctx context.Context, config *rest.Config, pod *corev1.Pod) bool {
	client, err := authorizationclient.NewForConfig(config)
	if err != nil {
		return true
	}
	review, err := client.SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{
		ResourceAttributes: &authorizationv1.ResourceAttributes{Namespace: pod.Namespace, Name: pod.Name, Resource: "pods", Subresource: "exec", Verb: "create"},
	}}, metav1.CreateOptions{})
	return err != nil || review.Status.Allowed
}

// daemonPods picks one daemon's pod for each node, or only for the named one.
func daemonPods(labelled []corev1.Pod, node string) ([]*corev1.Pod, error) {
	byNode, namespaces := map[string]*corev1.Pod{}, map[string]bool{}
	for i := range labelled {
		pod := &labelled[i]
		if pod.Spec.NodeName == "" || !slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == daemonContainer }) {
			continue
		}
		namespaces[pod.Namespace] = true
		// In an upgrade a node has two for a moment.
		if (node == "" || node == pod.Spec.NodeName) && (byNode[pod.Spec.NodeName] == nil || pod.DeletionTimestamp == nil && pod.Status.Phase == corev1.PodRunning) {
			byNode[pod.Spec.NodeName] = pod
		}
	}
	switch {
	case len(namespaces) > 1:
		// Anyone can put the label on a pod, so do not guess which to believe.
		return nil, fmt.Errorf("pods in namespaces %s claim to be Latch: name the right one with --daemon-namespace", strings.Join(slices.Sorted(maps.Keys(namespaces)), " and "))
	case len(namespaces) == 0:
		return nil, fmt.Errorf("no pod has the label %s and a container %s: is Latch installed?", daemonSelector, daemonContainer)
	case len(byNode) == 0:
		return nil, fmt.Errorf("no daemon runs on node %q", node)
	}
	return slices.SortedFunc(maps.Values(byNode), func(a, b *corev1.Pod) int { return cmp.Compare(a.Spec.NodeName, b.Spec.NodeName) }), nil
}

// relayIn prepares to run "latchctl relay" in pod, over WebSocket or else SPDY.
func (a *app) relayIn(config *rest.Config, client *corev1client.CoreV1Client, pod *corev1.Pod) (remotecommand.Executor, error) {
	url := client.RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{
			Container: daemonContainer, Command: []string{"latchctl", "relay", "--run-dir", a.runDir},
			Stdin: true, Stdout: true, Stderr: true,
		}, scheme.ParameterCodec).URL()
	webSocket, err := remotecommand.NewWebSocketExecutor(config, http.MethodGet, url.String())
	if err != nil {
		return nil, err
	}
	spdy, err := remotecommand.NewSPDYExecutor(config, http.MethodPost, url)
	if err != nil {
		return nil, err
	}
	return remotecommand.NewFallbackExecutor(webSocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
}

// connect returns a connection to the standard input and output of a relay.
// Closing it ends the relay's input, and with that the relay.
func connect(relay remotecommand.Executor, d *daemon) net.Conn {
	near, far := net.Pipe()
	go func() {
		defer far.Close()
		var stderr bytes.Buffer
		err := relay.StreamWithContext(context.Background(), remotecommand.StreamOptions{Stdin: io.NopCloser(far), Stdout: far, Stderr: &stderr})
		if said := strings.TrimSpace(strings.TrimPrefix(stderr.String(), "error: ")); err != nil && said != "" {
			d.setUnreachable(fmt.Errorf("%s: %w", said, err))
		} else if err != nil {
			d.setUnreachable(err)
		}
	}()
	return near
}

// askAny calls one daemon after another until one is available.
func askAny[R any](daemons []*daemon, ask func(*daemon) (R, error)) (answer R, from *daemon, err error) {
	for _, from = range daemons {
		answer, err = ask(from)
		if !unavailable(err) {
			break
		}
	}
	return answer, from, err
}

// onNode returns the daemon of a node, or nil.
func onNode(daemons []*daemon, node string) *daemon {
	for _, d := range daemons {
		if d.node == node {
			return d
		}
	}
	return nil
}
