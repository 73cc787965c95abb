package clusterlab

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/latch-policy/latch/internal/must"
)

// envInside marks the copy of a test program that runs on the lab's network.
const envInside = "LATCH_INSIDE_LAB"

// Main is the body of a suite's TestMain. With LATCH_KUBECONFIG set, the tests
// run against that cluster. Otherwise they run on the network of the lab that
// LATCH_LAB names, or of a new one with Latch installed. No other kubeconfig is
// ever read.
func Main(m *testing.M) { runSuite(m, func(lab *Lab) error { return lab.Install() }) }

// MainWithoutLatch is Main for a suite that installs Latch itself.
func MainWithoutLatch(m *testing.M) { runSuite(m, func(*Lab) error { return nil }) }

func runSuite(m *testing.M, prepare func(*Lab) error) {
	RunRole()
	flag.Parse()
	if os.Getenv(EnvKubeconfig) != "" || os.Getenv(envInside) != "" || flag.Lookup("test.list").Value.String() != "" {
		os.Exit(m.Run())
	}
	if err := runInLab(prepare); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func runInLab(prepare func(*Lab) error) (err error) {
	var lab *Lab
	dir := os.Getenv(EnvLab)
	if dir != "" {
		lab, err = Open(dir)
	} else {
		lab, err = Start()
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lab.Close()) }()
	if dir == "" {
		if err := prepare(lab); err != nil {
			return errors.Join(err, lab.SaveLogs())
		}
	}
	tests := exec.Command("/proc/self/exe", os.Args[1:]...)
	tests.Env = append(os.Environ(), envInside+"=1")
	tests.Stdout, tests.Stderr = os.Stdout, os.Stderr
	if err := lab.Run(tests); err != nil {
		return errors.Join(err, lab.SaveLogs())
	}
	return nil
}

// A Cluster is what a test runs against.
type Cluster struct {
	Config *rest.Config
	Client *kubernetes.Clientset
	// Nodes names the nodes that take any pod, in order. There are at least two.
	Nodes []string
	// Image is the stand-in image.
	Image string

	kubeconfig string
	lab        *Lab
}

// Connect returns the cluster that Main chose.
func Connect(t testing.TB) *Cluster {
	t.Helper()
	c := &Cluster{Image: standinImage, kubeconfig: os.Getenv(EnvKubeconfig)}
	var err error
	if c.kubeconfig == "" {
		c.lab, err = Open(os.Getenv(EnvLab))
		must.NoError(t, err)
		t.Cleanup(func() { _ = c.lab.Close() })
		c.kubeconfig = c.lab.Kubeconfig()
	} else if image := os.Getenv(EnvImage); image != "" {
		c.Image = image
	}
	c.Config, err = clientcmd.BuildConfigFromFlags("", c.kubeconfig)
	must.NoError(t, err)
	c.Config.QPS, c.Config.Burst = 200, 400
	c.Client, err = kubernetes.NewForConfig(c.Config)
	must.NoError(t, err)

	// A node that an earlier test rebooted may still be tainted.
	must.Within(t, Patience, func() error {
		nodes, err := c.Client.CoreV1().Nodes().List(t.Context(), metav1.ListOptions{})
		if err != nil {
			return err
		}
		c.Nodes = nil
		for _, node := range nodes.Items {
			if !slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
				return taint.Effect != corev1.TaintEffectPreferNoSchedule
			}) {
				c.Nodes = append(c.Nodes, node.Name)
			}
		}
		if len(c.Nodes) < 2 {
			return fmt.Errorf("the suites need two nodes without taints, but have only %v", c.Nodes)
		}
		return nil
	})
	return c
}

// IsLab reports whether the cluster is a lab, whose nodes a test can handle.
func (c *Cluster) IsLab() bool { return c.lab != nil }

// Lab returns the lab, or ends the test if it runs against another cluster.
func (c *Cluster) Lab(t testing.TB) *Lab {
	t.Helper()
	if c.lab == nil {
		t.Fatalf("this test handles nodes, so it needs the lab: unset %s, or leave it out with -skip", EnvKubeconfig)
	}
	return c.lab
}

// Node returns the lab's node of that name.
func (c *Cluster) Node(t testing.TB, name string) *Node {
	t.Helper()
	node, err := c.Lab(t).Node(name)
	must.NoError(t, err)
	return node
}

// Kubectl runs kubectl with the given standard input and returns its output.
func (c *Cluster) Kubectl(stdin string, args ...string) (string, error) {
	if c.lab != nil {
		return c.lab.tool("kubectl", stdin, args...)
	}
	cmd, err := toolCommand("kubectl", stdin, append([]string{"--kubeconfig", c.kubeconfig}, args...))
	if err != nil {
		return "", err
	}
	return output(cmd, (*exec.Cmd).Run)
}
