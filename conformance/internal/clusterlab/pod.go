package clusterlab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/rpc"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/remotecommand"

	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

// A Pod is a running pod of the stand-in.
type Pod struct {
	Name      string
	Node      string
	Addresses []netip.Addr // one for each family of the cluster

	namespace *Namespace
	agent     *Agent
}

// Port returns the pod's addresses with the port.
func (p *Pod) Port(port uint16) []netip.AddrPort {
	var addresses []netip.AddrPort
	for _, address := range p.Addresses {
		addresses = append(addresses, netip.AddrPortFrom(address, port))
	}
	return addresses
}

// Agent returns the pod's agent, which lives as long as the test.
func (p *Pod) Agent() *Agent {
	if p.agent == nil {
		p.agent = p.namespace.cluster.StartAgent(p.namespace.t.Context(), p.namespace.Name, p.Name, "main")
	}
	return p.agent
}

// Probe runs one probe from the pod.
func (p *Pod) Probe(probe standin.Probe) standin.Result {
	p.namespace.t.Helper()
	results, err := p.Agent().Probe([]standin.Probe{probe})
	must.NoError(p.namespace.t, err)
	return results[0]
}

// Dial opens a connection from the pod's network namespace, which the test
// itself then holds. It needs the lab, but not the API server.
func (p *Pod) Dial(dialer net.Dialer, network string, to netip.AddrPort) (conn net.Conn, err error) {
	err = p.namespace.cluster.Node(p.namespace.t, p.Node).InPod(p.Addresses[0], func() error {
		conn, err = dialer.Dial(network, to.String())
		return err
	})
	return conn, err
}

// Log returns what the pod has printed.
func (p *Pod) Log() string {
	n := p.namespace
	n.t.Helper()
	log, err := n.cluster.Client.CoreV1().Pods(n.Name).GetLogs(p.Name, &corev1.PodLogOptions{}).DoRaw(n.t.Context())
	must.NoError(n.t, err)
	return string(log)
}

// Delete asks for the pod's deletion and does not wait.
func (p *Pod) Delete() {
	n := p.namespace
	n.t.Helper()
	must.NoError(n.t, n.cluster.Client.CoreV1().Pods(n.Name).Delete(n.t.Context(), p.Name, metav1.DeleteOptions{}))
}

// An Agent sends probes from a pod, over one exec session.
type Agent struct{ client *rpc.Client }

// StartAgent starts an agent in a container of the stand-in. It ends with ctx.
// If it cannot start, its calls say why.
func (c *Cluster) StartAgent(ctx context.Context, namespace, pod, container string) *Agent {
	stdin, requests := io.Pipe()
	answers, stdout := io.Pipe()
	go func() {
		var stderr strings.Builder
		err := c.stream(ctx, namespace, pod, container, remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout, Stderr: &stderr})
		if ctx.Err() != nil {
			_, _ = requests.Close(), stdout.Close()
			return
		}
		err = errors.Join(fmt.Errorf("the agent in %s/%s ended: %s", namespace, pod, &stderr), err)
		stdin.CloseWithError(err)
		stdout.CloseWithError(err)
	}()
	return &Agent{rpc.NewClient(struct {
		io.Reader
		io.WriteCloser
	}{answers, requests})}
}

func (c *Cluster) stream(ctx context.Context, namespace, pod, container string, streams remotecommand.StreamOptions) error {
	request := c.Client.CoreV1().RESTClient().Post().Namespace(namespace).Resource("pods").Name(pod).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{
			Container: container, Command: []string{standin.Path, "agent"}, Stdin: true, Stdout: true, Stderr: true,
		}, scheme.ParameterCodec)
	executor, err := remotecommand.NewSPDYExecutor(c.Config, http.MethodPost, request.URL())
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, streams)
}

// Probe runs the probes side by side and returns their results in order.
func (a *Agent) Probe(probes []standin.Probe) (results []standin.Result, err error) {
	err = a.client.Call("Agent.Probe", probes, &results)
	return results, err
}

// Lookup makes one DNS lookup.
func (a *Agent) Lookup(lookup standin.Lookup) (result standin.LookupResult, err error) {
	err = a.client.Call("Agent.Lookup", lookup, &result)
	return result, err
}

// Resolve looks a name up by the pod's resolv.conf, and returns its addresses in order.
func (a *Agent) Resolve(name string) (addrs []netip.Addr, err error) {
	err = a.client.Call("Agent.Resolve", name, &addrs)
	return addrs, err
}

// Exchange sends a line on a held connection to a stand-in server, and waits for an answer.
func Exchange(conn net.Conn, wait time.Duration) error {
	if _, err := conn.Write([]byte("x\n")); err != nil {
		return err
	}
	if err := conn.SetReadDeadline(time.Now().Add(wait)); err != nil {
		return err
	}
	_, err := conn.Read(make([]byte, 512))
	return err
}
