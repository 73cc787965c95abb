//go:build e2e

package apiserver

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"regexp"
	"strconv"
	"syscall"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// replica is a latch-hub on the control plane's host.
type replica struct {
	*lab.Process
	t          *testing.T
	lab        *lab.Lab
	port       int
	kubeconfig string
	flags      []string
}

const hubService = "--hub=latch-hub.kube-system.svc:9848"

// newReplica lists a replica as an endpoint of the hub's Service, and does not start it.
func newReplica(t *testing.T, l *lab.Lab, number int, flags ...string) *replica {
	r := &replica{t: t, lab: l, port: 9850 + 2*number, kubeconfig: must.Get(plane.Kubeconfig(hubUser, "system:serviceaccounts")), flags: flags}
	slice := apply(t, "kube-system", fmt.Sprintf(`{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4,
		metadata: {name: hub-%d, labels: {kubernetes.io/service-name: latch-hub}}, ports: [{port: %d}], endpoints: [{addresses: [%s]}]}`, number, r.port, planeAddr.Addr()))
	t.Cleanup(func() {
		remove(t, slice)
		r.stop(syscall.SIGKILL)
		// The next test's leader need not wait for the Lease to expire.
		_ = resourceOf(parse(t, "kube-system", `{apiVersion: coordination.k8s.io/v1, kind: Lease}`)).Delete(context.Background(), "latch-hub", metav1.DeleteOptions{})
	})
	return r
}

func startReplica(t *testing.T, l *lab.Lab, number int, flags ...string) *replica {
	r := newReplica(t, l, number, flags...)
	r.start()
	return r
}

func (r *replica) address() string { return fmt.Sprintf("%s:%d", planeAddr.Addr(), r.port) }

func (r *replica) start() {
	r.t.Helper()
	args := []string{"--kubeconfig", r.kubeconfig, "--listen", r.address(), "--metrics-address", fmt.Sprint("127.0.0.1:", r.port+1)}
	r.Process = r.lab.Spawn(planeHost, exec.Command(lab.Build(r.t, lab.LatchHub), append(args, r.flags...)...))
	must.Become(r.t, "the replica is ready", func() bool { return r.metric("latch_hub_ready") == 1 })
}

func (r *replica) stop(signal syscall.Signal) {
	if r.Process != nil {
		_ = r.End(signal)
	}
	r.Process = nil
}

// metric returns -1 if there is none.
func (r *replica) metric(name string) float64 {
	response, err := planeClient.Get(fmt.Sprintf("http://127.0.0.1:%d/metrics", r.port+1))
	if err != nil {
		return -1
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	match := regexp.MustCompile(`(?m)^` + regexp.QuoteMeta(name) + ` (\S+)$`).FindSubmatch(text)
	if match == nil {
		return -1
	}
	return must.Get(strconv.ParseFloat(string(match[1]), 64))
}

func dialOnPlane(_ context.Context, network, address string) (conn net.Conn, err error) {
	err = planeHost.Do(func() error { conn, err = net.Dial(network, address); return err })
	return conn, err
}

var planeClient = http.Client{Timeout: must.Patience(), Transport: &http.Transport{DisableKeepAlives: true, DialContext: dialOnPlane}}

// newMember is newNode with a Node object, to which a token can be bound.
func newMember(t *testing.T, l *lab.Lab) *lab.Node {
	node := newNode(t, l)
	object := apply(t, "", `{apiVersion: v1, kind: Node, metadata: {name: `+node.Name+`}}`)
	t.Cleanup(func() { _ = resourceOf(object).Delete(context.Background(), node.Name, metav1.DeleteOptions{}) })
	return node
}

func startMember(t *testing.T, l *lab.Lab) *lab.Node {
	node := newMember(t, l)
	node.Start(hubService)
	return node
}

func awaitHub(t *testing.T, node *lab.Node, want *replica) {
	t.Helper()
	must.Eventually(t, func() error {
		if source := node.Status().Source; source.Hub == "" || want != nil && source.Hub != want.address() || source.StaleSince != "" {
			return fmt.Errorf("the source of %s is %+v", node.Name, source)
		}
		return nil
	})
}

// ctlAs runs latchctl against the API server.
func ctlAs(t *testing.T, kubeconfig string, args ...string) lab.Output {
	return planeHost.Exec(lab.Build(t, lab.Latchctl), append(args, "--kubeconfig", kubeconfig)...)
}

// viewer returns a kubeconfig that has what the view role gives in one namespace. No controller runs that would aggregate the role.
func viewer(t *testing.T, namespace string) string {
	for _, role := range []string{"system:aggregate-to-view", "latch-policies-view", "latch-reports-view"} {
		apply(t, namespace, fmt.Sprintf(`{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: %q},
			roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: %[1]q}, subjects: [{kind: User, name: %s}]}`, role, namespace))
	}
	return must.Get(plane.Kubeconfig(namespace))
}
