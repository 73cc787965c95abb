package upstream

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mattfenwick/cyclonus/pkg/kube"
	"github.com/mattfenwick/cyclonus/pkg/worker"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/retry"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

// probeTimeout is what cyclonus's own batch worker waits.
const probeTimeout = time.Second

// A cyclonusCluster is cyclonus's own Kubernetes client, except that it hands
// each batch of probes to a resident agent, and waits properly for the pods and
// namespaces that come and go. It knows nothing of what cyclonus expects.
type cyclonusCluster struct {
	*kube.Kubernetes
	t       *testing.T
	cluster *clusterlab.Cluster

	created    int             // pods, to place them on the nodes in turn
	namespaces map[string]bool // those that this run made and has not deleted

	mu     sync.Mutex
	agents map[string]*clusterlab.Agent // by namespace/pod
}

func newCyclonusCluster(t *testing.T, cluster *clusterlab.Cluster) *cyclonusCluster {
	c := &cyclonusCluster{
		Kubernetes: &kube.Kubernetes{ClientSet: cluster.Client, RestConfig: cluster.Config},
		t:          t,
		cluster:    cluster,
		namespaces: map[string]bool{},
		agents:     map[string]*clusterlab.Agent{},
	}
	// cyclonus would take over namespaces that it finds, and delete their policies.
	for _, name := range []string{"x", "y", "z"} {
		must.NoError(t, c.awaitNoNamespace(name))
	}
	t.Cleanup(func() {
		for name := range c.namespaces {
			if err := c.Kubernetes.DeleteNamespace(name); err != nil {
				t.Error(err)
			}
		}
	})
	return c
}

// awaitNoNamespace waits for a namespace that is being deleted, and refuses one that is in use.
func (c *cyclonusCluster) awaitNoNamespace(name string) error {
	if namespace, err := c.GetNamespace(name); err == nil && namespace.DeletionTimestamp == nil {
		return fmt.Errorf("cyclonus needs the namespace %q for itself, but it exists", name)
	}
	return must.Poll(clusterlab.Patience, func() error {
		if _, err := c.GetNamespace(name); !apierrors.IsNotFound(err) {
			return errors.Join(fmt.Errorf("namespace %q is not gone", name), err)
		}
		return nil
	})
}

func (c *cyclonusCluster) CreateNamespace(namespace *corev1.Namespace) (*corev1.Namespace, error) {
	if err := c.awaitNoNamespace(namespace.Name); err != nil {
		return nil, err
	}
	created, err := c.Kubernetes.CreateNamespace(namespace)
	if err == nil {
		c.namespaces[namespace.Name] = true
	}
	return created, err
}

func (c *cyclonusCluster) DeleteNamespace(name string) error {
	delete(c.namespaces, name)
	return c.Kubernetes.DeleteNamespace(name)
}

// CreatePod tries again while a new namespace lacks its service account.
func (c *cyclonusCluster) CreatePod(pod *corev1.Pod) (created *corev1.Pod, err error) {
	pod.Spec.NodeName = c.cluster.Nodes[c.created%len(c.cluster.Nodes)]
	c.created++
	for i := range pod.Spec.Containers {
		pod.Spec.Containers[i].Image = c.cluster.Image
	}
	c.mu.Lock()
	delete(c.agents, pod.Namespace+"/"+pod.Name)
	c.mu.Unlock()
	err = must.Poll(clusterlab.Patience, func() (err error) {
		created, err = c.Kubernetes.CreatePod(pod)
		return err
	})
	return created, err
}

// GetPod waits for a pod that exists to be ready. cyclonus would sleep for
// five seconds at a time, and probe before the pod is in its Service.
func (c *cyclonusCluster) GetPod(namespace, name string) (pod *corev1.Pod, err error) {
	if waitErr := must.Poll(clusterlab.Patience, func() error {
		pod, err = c.Kubernetes.GetPod(namespace, name)
		if err == nil && !clusterlab.IsReady(pod) {
			return fmt.Errorf("pod %s/%s is not ready", namespace, name)
		}
		return nil
	}); waitErr != nil {
		return nil, waitErr
	}
	return pod, err
}

// SetPodLabels tries again if the kubelet wrote the pod's status meanwhile.
func (c *cyclonusCluster) SetPodLabels(namespace, name string, labels map[string]string) (pod *corev1.Pod, err error) {
	err = retry.RetryOnConflict(retry.DefaultBackoff, func() (err error) {
		pod, err = c.Kubernetes.SetPodLabels(namespace, name, labels)
		return err
	})
	return pod, err
}

// ExecuteRemoteCommand stands in for `/worker --jobs BATCH`.
func (c *cyclonusCluster) ExecuteRemoteCommand(namespace, pod, container string, command []string) (stdout, stderr string, commandErr, err error) {
	var batch worker.Batch
	if err := json.Unmarshal([]byte(command[len(command)-1]), &batch); err != nil {
		return "", "", nil, err
	}
	var probes []standin.Probe
	for _, request := range batch.Requests {
		to, err := c.destination(request)
		if err != nil {
			return "", "", nil, err
		}
		probes = append(probes, standin.Probe{Protocol: strings.ToLower(string(request.Protocol)), To: to, Timeout: probeTimeout})
	}
	results, err := c.agent(namespace, pod, container).Probe(probes)
	if err != nil {
		return "", "", nil, err
	}
	var answers []worker.Result
	for i, result := range results {
		answer := worker.Result{Request: batch.Requests[i]}
		switch result.Outcome {
		case standin.Answered:
			if result.Retransmits > 0 {
				c.t.Logf("%s connected only on a second SYN", answer.Request.Key)
			}
		case standin.TimedOut:
			answer.Error = result.String()
		default:
			// cyclonus would take any failure for a denial, but Latch only ever drops.
			return "", "", nil, fmt.Errorf("%s: %s", answer.Request.Key, result)
		}
		answers = append(answers, answer)
	}
	text, err := json.Marshal(answers)
	return string(text), "", nil, err
}

// destination works around a fault in cyclonus: it has no Service address for a pod
// that a case creates, and forgets that of a pod that a case relabels.
func (c *cyclonusCluster) destination(request *worker.Request) (netip.AddrPort, error) {
	if request.Host == "" {
		// The key is FROM-NAMESPACE/POD/CONTAINER/TO-NAMESPACE/POD/...
		key := strings.Split(request.Key, "/")
		service, err := c.GetService(key[3], fmt.Sprintf("s-%s-%s", key[3], key[4]))
		if err != nil {
			return netip.AddrPort{}, err
		}
		request.Host = service.Spec.ClusterIP
	}
	return netip.ParseAddrPort(request.Address())
}

func (c *cyclonusCluster) agent(namespace, pod, container string) *clusterlab.Agent {
	c.mu.Lock()
	defer c.mu.Unlock()
	key := namespace + "/" + pod
	if c.agents[key] == nil {
		c.agents[key] = c.cluster.StartAgent(c.t.Context(), namespace, pod, container)
	}
	return c.agents[key]
}
