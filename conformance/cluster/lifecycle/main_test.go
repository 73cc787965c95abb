//go:build e2e

// Package lifecycle takes Latch through its life on a cluster that starts
// without it: install, upgrade, outages, reboots and removal.
package lifecycle

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) { clusterlab.MainWithoutLatch(m) }

const (
	// firstTag is the one that the rendered manifest names.
	firstTag, secondTag = "0.1.0", "next"

	echoPort = 7000
	// silence is how long a probe waits before it counts as unanswered.
	silence = 500 * time.Millisecond
)

var (
	echo = []string{"echo", fmt.Sprint(echoPort)}

	loadImages sync.Once
	loadErr    error
)

// cluster is the lab, and one namespace in which clients admit nothing and
// reach only servers, which admit only clients.
type cluster struct {
	*clusterlab.Cluster
	lab   *clusterlab.Lab
	nodes []node
	ns    *clusterlab.Namespace
}

func connect(t *testing.T) *cluster {
	t.Helper()
	c := &cluster{Cluster: clusterlab.Connect(t)}
	c.lab, c.ns = c.Lab(t), c.Namespace(t)
	for _, n := range c.lab.Nodes() {
		c.nodes = append(c.nodes, node{n})
	}
	loadImages.Do(func() { loadErr = c.lab.LoadLatch(firstTag, secondTag) })
	must.NoError(t, loadErr)
	c.ns.Policy("servers", `
podSelector: {matchLabels: {app: server}}
policyTypes: [Ingress, Egress]
ingress:
- from: [{podSelector: {matchLabels: {app: client}}}]`)
	c.ns.Policy("clients", `
podSelector: {matchLabels: {app: client}}
policyTypes: [Ingress, Egress]
egress:
- to: [{podSelector: {matchLabels: {app: server}}}]`)
	return c
}

// step runs a subtest on which the later ones build.
func step(t *testing.T, name string, f func(*testing.T)) {
	t.Helper()
	if !t.Run(name, f) {
		t.FailNow()
	}
}

func (c *cluster) kubectl(t *testing.T, args ...string) string {
	t.Helper()
	out, err := c.lab.Kubectl(append([]string{"--namespace", clusterlab.ReleaseNamespace}, args...)...)
	must.NoError(t, err)
	return out
}

func (c *cluster) helm(t *testing.T, args ...string) {
	t.Helper()
	_, err := c.lab.Helm(append(args, "--namespace", clusterlab.ReleaseNamespace)...)
	must.NoError(t, err)
}

func (c *cluster) awaitRollout(t *testing.T) {
	t.Helper()
	c.kubectl(t, "rollout", "status", "daemonset/latch", "--timeout", clusterlab.Patience.String())
}

// ask sends one datagram and waits for its answer.
func ask(from *clusterlab.Pod, to netip.AddrPort, wait time.Duration) error {
	conn, err := from.Dial(net.Dialer{}, "udp", to)
	if err != nil {
		return err
	}
	defer conn.Close()
	return clusterlab.Exchange(conn, wait)
}

// awaitOpen waits until the pod reaches the server in each family.
func awaitOpen(t *testing.T, from, server *clusterlab.Pod) {
	t.Helper()
	for _, to := range server.Port(echoPort) {
		must.Within(t, clusterlab.Patience, func() error { return ask(from, to, silence) })
	}
}

// awaitEnforced waits until a server answers the client and not the untrusted pod.
// The untrusted pod asks first, so its answer would have come before the client's.
func awaitEnforced(t *testing.T, server, client, untrusted *clusterlab.Pod) {
	t.Helper()
	for _, to := range server.Port(echoPort) {
		must.Within(t, clusterlab.Patience, func() error { return checkEnforced(to, client, untrusted) })
	}
}

func checkEnforced(to netip.AddrPort, client, untrusted *clusterlab.Pod) error {
	conn, err := untrusted.Dial(net.Dialer{}, "udp", to)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := conn.Write([]byte("x\n")); err != nil {
		return err
	}
	if err := ask(client, to, 10*silence); err != nil {
		return fmt.Errorf("%s to %s: %w", client.Name, to, err)
	}
	if err := clusterlab.Exchange(conn, silence/5); !errors.Is(err, os.ErrDeadlineExceeded) {
		return errors.Join(fmt.Errorf("%s to %s is not dropped", untrusted.Name, to), err)
	}
	return nil
}
