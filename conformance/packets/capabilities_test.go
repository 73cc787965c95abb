package packets

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const confinedLatchd = "confined-latchd"

// Under that name this program becomes latchd, as a runtime starts it from the chart.
// Capabilities belong to a thread, and init runs on the one that execs.
func init() {
	if filepath.Base(os.Args[0]) == confinedLatchd {
		panic(execConfined(filepath.Join(filepath.Dir(os.Args[0]), "latchd")))
	}
}

func execConfined(latchd string) error {
	keep := []int{unix.CAP_NET_ADMIN, unix.CAP_NET_RAW, unix.CAP_SYS_ADMIN}
	if release, _ := os.ReadFile("/proc/sys/kernel/osrelease"); strings.HasPrefix(string(release), "5.10.") {
		keep = append(keep, unix.CAP_SYS_RESOURCE)
	}
	if os.Args[1] == "teardown" {
		keep = []int{unix.CAP_BPF, unix.CAP_NET_ADMIN}
	}
	for capability := range unix.CAP_LAST_CAP + 1 {
		if !slices.Contains(keep, capability) {
			if err := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(capability), 0, 0, 0); err != nil {
				return fmt.Errorf("drop capability %d: %w", capability, err)
			}
		}
	}
	if err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 10, Max: 64 << 10}); err != nil {
		return err
	}
	return unix.Exec(latchd, os.Args, os.Environ())
}

func TestTheChartsCapabilitiesAreEnough(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.node(lab.NodeConfig{NoDaemon: true})
		self, err := os.Executable()
		must.NoError(t, err)
		node.Latchd = filepath.Join(node.Dir, confinedLatchd)
		must.NoError(t, os.Symlink(self, node.Latchd))
		must.NoError(t, os.Symlink(lab.Build(t, lab.Latchd), filepath.Join(node.Dir, "latchd")))

		node.Start()
		s.enforce(mayCall("client", "server"))
		client, server, untrusted := s.pod(node, "client"), s.pod(node, "server"), s.pod(node, "untrusted")
		lab.Expect(t, lab.Allow(client, server, lab.TCP(heldPort)), lab.Deny(untrusted, server, lab.TCP(heldPort)))

		node.Stop()
		if out := node.Subcommand("teardown"); out.Code != 0 || pins(t, node) != nil || hasLatchTable(t, node) {
			t.Fatalf("teardown: %s, and left the pins %v", out, pins(t, node))
		}
		must.Eventually(t, func() error { return lab.Verify(lab.Allow(untrusted, server, lab.TCP(heldPort))) })
	})
}
