// Package lab builds small clusters out of network namespaces and drives the
// built programs in them from outside, as a runtime and an operator would.
//
//	func TestMain(m *testing.M) { lab.Main(m) }
//
//	func TestDenyAll(t *testing.T) {
//		l := lab.New(t)
//		node := l.AddNode(lab.NodeConfig{})
//		web := node.AddPod(lab.PodSpec{Name: "web"})
//		db := node.AddPod(lab.PodSpec{Name: "db", Labels: lab.Labels{"app": "db"}})
//		l.Apply("policy.yaml", denyIngressToDB)
//		lab.Expect(t, lab.Deny(web, db, lab.TCP(80)), lab.Allow(db, web, lab.UDP(53), lab.Ping))
//	}
//
// Nodes and outside hosts hang off one router, and nothing has a route out.
// Methods that return no error fail the lab's T, so they belong on its goroutine.
//
// The environment can change three things:
//
//	LATCH_BIN_DIR       a directory of prebuilt programs, used in place of building
//	LATCH_DAEMON_FLAGS  more flags for every latchd
//	LATCH_SLOW          a factor for every wait, on slow machines
package lab

import (
	"os"
	"slices"
	"sync"
	"time"

	"github.com/latch-policy/latch/internal/must"
)

// T is the part of testing.T that a lab needs. Run supplies one outside tests.
type T interface {
	Helper()
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
	Cleanup(func())
}

// Lab is one network of hosts. It is taken down when its T ends.
type Lab struct {
	// Dir is a scratch directory that goes with the lab.
	Dir string
	// Router joins the nodes and the outside hosts.
	Router *Host

	t T

	mu        sync.Mutex
	nodes     []*Node
	uplinks   int
	manifests map[string]string // what every node's directory holds
}

// New makes a lab that holds only its router.
func New(t T) *Lab {
	t.Helper()
	if os.Getenv(enteredVar) == "" {
		t.Fatalf("%v", errNotEntered)
	}
	dir, err := os.MkdirTemp(scratchDir, "")
	must.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	l := &Lab{Dir: dir, t: t, manifests: map[string]string{}}
	l.Router = l.NewHost("router")
	must.NoError(t, l.Router.forward())
	return l
}

// Nodes returns the nodes in the order in which they were added.
func (l *Lab) Nodes() []*Node {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.nodes)
}

// Silence is how long to listen for something that should not.
func Silence() time.Duration { return must.Scale(300 * time.Millisecond) }
