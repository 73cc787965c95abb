//go:build e2e

package lifecycle

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf/link"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

// node is handled as by an operator who is logged in to it, without the API server.
type node struct{ *clusterlab.Node }

func (n node) run(t *testing.T, argv ...string) string {
	t.Helper()
	out, err := n.Run(argv...)
	must.NoError(t, err)
	return out
}

func (n node) path(t *testing.T, file string) string {
	t.Helper()
	path, err := n.Path(file)
	must.NoError(t, err)
	return path
}

func (n node) conflist(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile(n.path(t, clusterlab.ConflistPath))
	must.NoError(t, err)
	return string(text)
}

func (n node) ctr(args ...string) (string, error) {
	return n.Run(append([]string{"ctr", "--namespace", "k8s.io"}, args...)...)
}

// container returns the ID of the running container of that name.
func (n node) container(name string) (string, error) {
	named, namedErr := n.ctr("containers", "list", "--quiet", `labels."io.kubernetes.container.name"==`+name)
	running, runningErr := n.ctr("tasks", "list", "--quiet")
	for id := range strings.FieldsSeq(named) {
		if strings.Contains(running, id) {
			return id, nil
		}
	}
	return "", errors.Join(fmt.Errorf("%s does not run on %s", name, n.Name), namedErr, runningErr)
}

func (n node) kill(t *testing.T, name string) (id string) {
	t.Helper()
	must.Within(t, clusterlab.Patience, func() (err error) {
		id, err = n.container(name)
		if err == nil {
			_, err = n.ctr("tasks", "kill", "--signal", "SIGKILL", id)
		}
		return err
	})
	return id
}

// latchctl decodes what a command prints, whatever its exit status.
func (n node) latchctl(command string, into proto.Message) error {
	id, err := n.container("latchd")
	if err != nil {
		return err
	}
	out, err := n.ctr("tasks", "exec", "--exec-id", rand.Text(), id, "latchctl", command, "-o", "json")
	if decodeErr := protojson.Unmarshal([]byte(out), into); decodeErr != nil {
		return errors.Join(decodeErr, err)
	}
	return nil
}

func (n node) awaitStatus(t *testing.T, what string, ok func(*adminv1.StatusResponse) bool) {
	t.Helper()
	must.Within(t, clusterlab.Patience, func() error {
		var status adminv1.StatusResponse
		if err := n.latchctl("status", &status); err != nil || ok(&status) {
			return err
		}
		return fmt.Errorf("status on %s = %v, want %s", n.Name, &status, what)
	})
}

// adopted reports whether the daemon found the pod's sandbox by itself, rather than by ADD.
func (n node) adopted(t *testing.T, pod *clusterlab.Pod) (adopted bool) {
	t.Helper()
	must.Within(t, clusterlab.Patience, func() error {
		var list adminv1.ListEndpointsResponse
		err := n.latchctl("endpoints", &list)
		for _, e := range list.GetEndpoints() {
			if e.GetName() == pod.Name && slices.Contains(e.GetAddresses(), pod.Addresses[0].String()) {
				adopted = e.GetAdopted()
				return nil
			}
		}
		return errors.Join(fmt.Errorf("%s does not enforce policy on %s", n.Name, pod.Name), err)
	})
	return adopted
}

// latchdFromImage runs a subcommand the way docs/break-glass.md does for a node without a daemon pod.
func (n node) latchdFromImage(t *testing.T, subcommand string) {
	t.Helper()
	_, err := n.ctr("run", "--rm", "--privileged", "--net-host",
		"--mount", "type=bind,src=/run,dst=/run,options=rbind:rw",
		"--mount", "type=bind,src=/sys/fs/bpf,dst=/sys/fs/bpf,options=rbind:rw",
		clusterlab.ImageRepository+":"+firstTag, "latch-break-glass", "latchd", subcommand)
	must.NoError(t, err)
}

// footprint describes everything on a node that Latch may touch.
func (n node) footprint(t *testing.T) string {
	t.Helper()
	return n.conflist(t) + n.run(t, "sh", "-ec", `
		find /etc/cni /opt/cni /sys/fs/bpf -mindepth 1 -printf '%p %m %u\n' | sort
		find /run -maxdepth 1 -name 'latch*'
		nft list tables | sed -n /latch/p
		{ ip -4 rule; ip -6 rule; } | sed -E '/^(512|1536):/d' # but for those that AWS's plugin adds for a pod
		tc qdisc show | sed -n /clsact/p`)
}

// links returns the kernel's IDs of the links that Latch has pinned.
func (n node) links(t *testing.T) (ids []link.ID) {
	t.Helper()
	for file := range strings.FieldsSeq(n.run(t, "find", "/sys/fs/bpf/latch", "-path", "*/links/*")) {
		pinned, err := link.LoadPinnedLink(n.path(t, file), nil)
		if errors.Is(err, os.ErrNotExist) {
			continue // its pod has just stopped
		}
		must.NoError(t, err)
		info, err := pinned.Info()
		must.NoError(t, errors.Join(err, pinned.Close()))
		ids = append(ids, info.ID)
	}
	if len(ids) == 0 {
		t.Fatalf("%s has no pinned link", n.Name)
	}
	return ids
}

func awaitDetached(t *testing.T, ids []link.ID) {
	t.Helper()
	for _, id := range ids {
		must.Within(t, clusterlab.Patience, func() error {
			found, err := link.NewFromID(id)
			if errors.Is(err, os.ErrNotExist) {
				return nil
			}
			if err != nil {
				return err
			}
			return errors.Join(fmt.Errorf("link %d is still in the kernel", id), found.Close())
		})
	}
}
