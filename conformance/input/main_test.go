// Package input_test gives the real programs files as people save them, files
// with mistakes, and files past the limits.
package input_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) { lab.Main(m) }

func write(t testing.TB, path, text string) {
	t.Helper()
	must.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must.NoError(t, os.WriteFile(path, []byte(text), 0o644))
}

// policy lets the client reach the server on one port.
func policy(port int) string {
	return fmt.Sprintf(`apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: server
  namespace: default
spec:
  podSelector:
    matchLabels: {app: server}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: client}
      ports:
        - port: %d
`, port)
}

type site struct {
	t                     *testing.T
	node                  *lab.Node
	server, client, other *lab.Pod
}

func newSite(t *testing.T) *site {
	t.Parallel()
	s := &site{t: t, node: lab.New(t).AddNode(lab.NodeConfig{})}
	s.server = s.node.AddPod(lab.Spec("server", "app=server"))
	s.client = s.node.AddPod(lab.Spec("client", "app=client"))
	s.other = s.node.AddPod(lab.Spec("other"))
	return s
}

// enforces checks with packets that policy(port) is in force.
func (s *site) enforces(port int) error {
	open, closed := lab.TCP(uint16(port)), lab.TCP(uint16(port-1))
	return lab.Verify(lab.Allow(s.client, s.server, open), lab.Deny(s.client, s.server, closed), lab.Deny(s.other, s.server, open))
}

func (s *site) problems() string { return strings.Join(s.node.Status().Source.Problems, "\n") }

// explainArgs is latchctl's arguments for a connection to the server.
func explainArgs(from string, port int, files ...string) []string {
	args := []string{"explain", "--from", "default/" + from, "--to", "default/server", "--port", fmt.Sprint(port)}
	for _, file := range files {
		args = append(args, "-f", file)
	}
	return args
}
