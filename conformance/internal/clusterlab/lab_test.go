//go:build e2e

package clusterlab

import (
	"bufio"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/latch-policy/latch/internal/must"
)

// roleOwner makes this program own a lab, print its directory and wait to be killed.
const roleOwner = "latch-lab-owner"

func TestMain(m *testing.M) {
	RunRole()
	if os.Args[0] == roleOwner {
		lab, err := Start()
		if err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		fmt.Println(lab.Dir())
		_, _ = os.Stdin.Read(make([]byte, 1))
		_ = lab.Close()
		return
	}
	m.Run()
}

func TestLabSurvivesOutagesAndEndsWithItsOwner(t *testing.T) {
	owner := &exec.Cmd{Path: "/proc/self/exe", Args: []string{roleOwner}, Stderr: os.Stderr}
	_, err := owner.StdinPipe()
	must.NoError(t, err)
	stdout, err := owner.StdoutPipe()
	must.NoError(t, err)
	must.NoError(t, owner.Start())
	defer kill(owner)
	dir, err := bufio.NewReader(stdout).ReadString('\n')
	must.NoError(t, err)
	lab, err := Open(strings.TrimSpace(dir))
	must.NoError(t, err)
	defer lab.Close()
	node := lab.Nodes()[1]

	t.Run("no route out", func(t *testing.T) {
		pid, err := lab.pid(node.Name)
		must.NoError(t, err)
		for _, outside := range []string{"203.0.113.7:9", "[2001:db8::7]:9"} {
			// Connecting a UDP socket looks up a route and sends nothing.
			err := inNetns(fmt.Sprintf("/proc/%d/ns/net", pid), func() error {
				_, err := net.Dial("udp", outside)
				return err
			})
			if !errors.Is(err, syscall.ENETUNREACH) {
				t.Errorf("route to %s: got %v, want none", outside, err)
			}
		}
	})

	t.Run("reboot keeps the disk and loses /run", func(t *testing.T) {
		_, err := node.Run("touch", "/opt/cni/bin/kept", "/run/lost")
		must.NoError(t, err)
		must.NoError(t, node.Reboot())
		if _, err := node.Run("test", "-e", "/opt/cni/bin/kept", "-a", "!", "-e", "/run/lost"); err != nil {
			t.Error(err)
		}
		if _, err := os.Stat("/opt/cni/bin/kept"); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("the node's file on the machine: got %v, want none", err)
		}
	})

	t.Run("API server stops and returns", func(t *testing.T) {
		must.NoError(t, lab.StopAPIServer())
		if _, err := lab.Kubectl("get", "--raw", "/readyz"); err == nil {
			t.Error("the stopped API server answers")
		}
		must.NoError(t, lab.StartAPIServer())
		_, err := lab.Kubectl("get", "node", node.Name)
		must.NoError(t, err)
	})

	t.Run("a pod runs on the rebooted node", func(t *testing.T) {
		must.Within(t, Patience, func() error {
			_, err := lab.Kubectl("run", "pod", "--image", standinImage, "--overrides", fmt.Sprintf(`{"spec":{"nodeName":%q}}`, node.Name))
			return err
		})
		_, err := lab.Kubectl("wait", "--for=condition=Ready", "pod/pod", "--timeout", Patience.String())
		must.NoError(t, err)
	})

	t.Run("a killed owner leaves nothing", func(t *testing.T) {
		remains := []string{lab.Dir()}
		for _, name := range []string{"", "node-1", "node-2"} {
			pid, err := lab.pid(name)
			must.NoError(t, err)
			cgroups, err := lab.dir.cgroups(name)
			must.NoError(t, err)
			remains = append(append(remains, cgroups...), fmt.Sprintf("/proc/%d/ns/net", pid))
		}
		kill(owner)
		must.Within(t, Patience, func() error {
			for _, path := range remains {
				if _, err := os.Stat(path); err == nil {
					return fmt.Errorf("%s is left", path)
				}
			}
			return nil
		})
	})
}
