package packets

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/latch-policy/latch/api"
	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) {
	if os.Getenv(echoServerVar) != "" {
		runEchoServer()
	}
	lab.MainAtOnce(m, testsAtOnce)
}

// A hookSet is the flags that choose how latchd attaches its programs.
type hookSet struct {
	name  string
	flags []string
}

var (
	bestHooks = hookSet{"best hooks", []string{"--tc-hook=auto", "--verdict-hook=auto"}}
	// Without the direct table too, since few flows would otherwise reach the hash maps.
	oldHooks = hookSet{"old hooks", append([]string{noFlowTable}, lab.OldHooks...)}
)

// noFlowTable puts every flow in the hash maps, where quotas apply.
const noFlowTable = "--seats=0"

// A site is a lab whose daemons use one hook set.
type site struct {
	*lab.Lab
	t     *testing.T
	hooks hookSet
}

func newSite(t *testing.T, hooks hookSet) *site {
	t.Helper()
	return &site{Lab: lab.New(t), t: t, hooks: hooks}
}

// underEachHookSet runs a test in parallel with others, in one site for each hook set.
func underEachHookSet(t *testing.T, test func(*testing.T, *site)) {
	t.Parallel()
	for _, hooks := range hookSets {
		t.Run(hooks.name, func(t *testing.T) {
			t.Parallel()
			test(t, newSite(t, hooks))
		})
	}
}

func (s *site) node(cfg lab.NodeConfig) *lab.Node {
	s.t.Helper()
	cfg.Flags = slices.Concat(s.hooks.flags, cfg.Flags)
	node := s.AddNode(cfg)
	// On older kernels all namespaces share one budget for ICMPv6 errors.
	must.NoError(s.t, node.Sysctl("net/ipv6/icmp/ratemask=\n"))
	return node
}

// plainNode adds a node without Latch.
func (s *site) plainNode(primary lab.Primary) *lab.Node {
	s.t.Helper()
	return s.node(lab.NodeConfig{Primary: primary, NoLatch: true, NoDaemon: true})
}

// outside adds the nth host beyond the router.
func (s *site) outside(n int) *lab.Host {
	s.t.Helper()
	return s.AddOutside(fmt.Sprintf("198.51.100.%d", n), fmt.Sprintf("2001:db8::%d", n))
}

// spec describes a pod. "web-2" is named so and labelled app=web; "shop/web" is in namespace shop.
func spec(name string) lab.PodSpec {
	namespace, name := splitName(name)
	app, _, _ := strings.Cut(name, "-")
	return lab.PodSpec{Namespace: namespace, Name: name, Labels: lab.Labels{"app": app}}
}

func splitName(name string) (namespace, rest string) {
	if namespace, rest, found := strings.Cut(name, "/"); found {
		return namespace, rest
	}
	return "default", name
}

func (s *site) pod(node *lab.Node, name string) *lab.Pod {
	s.t.Helper()
	return s.start(node.NewPod(spec(name)))
}

// start runs ADD, and returns once every daemon knows the pod's addresses.
func (s *site) start(pod *lab.Pod) *lab.Pod {
	s.t.Helper()
	must.NoError(s.t, pod.Add())
	must.NoError(s.t, pod.Publish())
	s.settle()
	return pod
}

// hold opens a connection over each protocol and family to a host's heldPort.
func (s *site) hold(from, to *lab.Host) lab.Pairs {
	s.t.Helper()
	return lab.ConnectAll(s.t, from, to, heldPort, lab.At(heldPort, to.Addrs...)...)
}

// connectTCP dials an address that leads to a host's heldPort.
func (s *site) connectTCP(from, to *lab.Host, via netip.AddrPort) lab.Pair {
	s.t.Helper()
	return lab.Connect(s.t, from, to, lab.TCP(heldPort), via)
}

// enforce makes these the site's only policies.
func (s *site) enforce(policies ...string) {
	s.t.Helper()
	s.Write("policies.yaml", strings.Join(policies, ""))
	s.settle()
}

func (s *site) relabel(pod *lab.Pod, app string) {
	s.t.Helper()
	pod.Object.Labels = lab.Labels{"app": app}
	must.NoError(s.t, pod.WriteObject())
	s.settle()
}

// settle returns once the manifests are in force wherever latchd runs.
func (s *site) settle() {
	s.t.Helper()
	for _, node := range s.Nodes() {
		if !node.Running() {
			continue
		}
		if problems := status(s.t, node).GetSource().GetProblems(); len(problems) > 0 {
			s.t.Fatalf("%s objects to the manifests: %q", node.Name, problems)
		}
	}
}

func status(t *testing.T, node *lab.Node) *adminv1.StatusResponse {
	t.Helper()
	status, err := askStatus(node)
	must.NoError(t, err)
	return status
}

// dialAdmin is for calling the admin API itself: under emulation, starting latchctl takes a second.
func dialAdmin(node *lab.Node) (*grpc.ClientConn, error) {
	return grpc.NewClient("unix:"+api.AdminSocket(node.RunDir), grpc.WithTransportCredentials(insecure.NewCredentials()))
}

func askStatus(node *lab.Node) (*adminv1.StatusResponse, error) {
	conn, err := dialAdmin(node)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), must.Patience())
	defer cancel()
	return adminv1.NewAdminServiceClient(conn).Status(ctx, &adminv1.StatusRequest{})
}

// watchCounter returns a function that tells how far a counter has risen since now.
func watchCounter(t *testing.T, node *lab.Node, name string) func() uint64 {
	t.Helper()
	read := func() uint64 { return status(t, node).GetCounters()[name] }
	before := read()
	return func() uint64 { return read() - before }
}
