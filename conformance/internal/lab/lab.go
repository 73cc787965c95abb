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
//	LATCH_BIN_DIR       a folder of prebuilt programs, used in place of building
//	LATCH_DAEMON_FLAGS  more flags for every latchd
//	LATCH_SLOW          a factor for every wait, on slow machines
package lab

import (
	"os"
	"slices"
	"strconv"
	"sync"
	"time"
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
	// Dir is a scratch folder that goes with the lab.
	Dir string
	// Router joins the nodes and the outside hosts.
	Router *Host

	t T

	mu        sync.Mutex
	nodes     []*Node
	uplinks   int
	manifests map[string]string // what every node's folder holds
}

// New makes a lab that holds only its router.
func New(t T) *Lab {
	t.Helper()
	if os.Getenv(enteredVar) == "" {
		t.Fatalf("%v", errNotEntered)
	}
	dir, err := os.MkdirTemp(scratchDir, "")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	l := &Lab{Dir: dir, t: t, manifests: map[string]string{}}
	l.Router = l.NewHost("router")
	must(t, l.Router.forward())
	return l
}

// Nodes returns the nodes in the order in which they were added.
func (l *Lab) Nodes() []*Node {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.nodes)
}

// Scale stretches a wait by $LATCH_SLOW.
func Scale(d time.Duration) time.Duration {
	if factor, err := strconv.ParseFloat(os.Getenv("LATCH_SLOW"), 64); err == nil && factor > 0 {
		return time.Duration(float64(d) * factor)
	}
	return d
}

// Patience is how long to wait for something that should happen.
func Patience() time.Duration { return Scale(30 * time.Second) }

// Silence is how long to listen for something that should not.
func Silence() time.Duration { return Scale(300 * time.Millisecond) }

// Eventually calls check until it returns nil, and fails t if Patience runs out.
func Eventually(t T, check func() error) {
	t.Helper()
	must(t, poll(check))
}

func poll(check func() error) error {
	deadline := time.Now().Add(Patience())
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, 250*time.Millisecond) {
		if err := check(); err == nil || time.Now().After(deadline) {
			return err
		}
		time.Sleep(Scale(pause))
	}
}

func must(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}
