//go:build e2e

package lifecycle

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/must"
)

// confinement asks the node's kernel what the running containers may do.
func (r *release) confinement(t *testing.T) {
	n := r.nodes[0]
	for name, capabilities := range map[string]uint64{
		"latchd":    1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_NET_RAW | 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_SYS_PTRACE,
		"installer": 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_LEASE,
	} {
		id, err := n.container(name)
		must.NoError(t, err)
		tasks, err := n.ctr("tasks", "list")
		must.NoError(t, err)
		_, task, _ := strings.Cut(tasks, id)
		process := "/proc/" + strings.Fields(task)[0]

		status := n.run(t, "cat", process+"/status")
		for _, want := range []string{fmt.Sprintf("CapBnd:\t%016x", capabilities), "NoNewPrivs:\t1", "Seccomp:\t2"} {
			if !strings.Contains(status, want+"\n") {
				t.Errorf("%s lacks %q in:\n%s", name, want, status)
			}
		}
		if mounts := n.run(t, "cat", process+"/mounts"); !regexp.MustCompile(`(?m)^\S+ / \S+ ro,`).MatchString(mounts) {
			t.Errorf("%s can write to its root:\n%s", name, mounts)
		}
	}
}
