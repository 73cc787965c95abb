package input_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/conformance/internal/bigcluster"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// The kernel ends a program that uses more. It counts CPU time, which a busy machine does not stretch.
const (
	memoryCap  = 512 << 20
	secondsCap = 15
)

// capped runs a program under the caps, and wants an answer in few words.
func capped(t *testing.T, host *lab.Host, stdin io.Reader, code int, want string, argv ...string) {
	t.Helper()
	script := fmt.Sprintf(`ulimit -d %d && ulimit -t %d && exec "$@"`, memoryCap>>10, secondsCap)
	cmd := exec.Command("sh", append([]string{"-c", script, "sh"}, argv...)...)
	cmd.Stdin = stdin
	if out := host.ExecCmd(cmd); out.Code != code || !strings.Contains(out.String(), want) || len(out.String()) > 4096 {
		t.Errorf("%q: want exit %d and %q, got %.1000s", argv, code, want, out)
	}
}

// endless repeats a byte for ever.
type endless byte

func (e endless) Read(p []byte) (int, error) {
	for i := range p {
		p[i] = byte(e)
	}
	return len(p), nil
}

// An excess makes an input that is past a limit.
type excess struct {
	make func(t *testing.T, path string)
	want string
}

func holding(text string) func(*testing.T, string) {
	return func(t *testing.T, path string) { write(t, path, text) }
}

func terabyte(t *testing.T, path string) {
	write(t, path, "")
	must.NoError(t, os.Truncate(path, 1<<40))
}

func pipe(t *testing.T, path string) { must.NoError(t, unix.Mkfifo(path, 0o644)) }

func nested(depth int) string { return strings.Repeat("[", depth) + strings.Repeat("]", depth) }

func TestAManifestPastALimitIsRefusedUnderTheCaps(t *testing.T) {
	s := newSite(t)
	s.node.Write("p.yaml", policy(8001))
	latchctl, file := lab.Build(t, lab.Latchctl), s.node.ManifestDir+"/big.yaml"
	// The daemon's time counts from its start.
	must.NoError(t, unix.Prlimit(s.node.Daemon.Pid, unix.RLIMIT_CPU, &unix.Rlimit{Cur: 3 * secondsCap, Max: 3 * secondsCap}, nil))
	must.NoError(t, unix.Prlimit(s.node.Daemon.Pid, unix.RLIMIT_DATA, &unix.Rlimit{Cur: memoryCap, Max: memoryCap}, nil))

	aliases, merges := "a0: &a0 [x, x]\n", "a0: &a0 {x: 1}\n"
	for i := range 40 {
		aliases += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
		merges += fmt.Sprintf("a%d: &a%[1]d {<<: [*a%d, *a%[2]d]}\n", i+1, i)
	}
	for _, c := range []excess{
		{terabyte, "larger than 128 MiB"},
		{holding(aliases), "excessive aliasing"},
		{holding(merges), "excessive aliasing"},
		{holding("a: &a [*a]"), "contains itself"},
		{holding(nested(101)), "nested more than 10 deep"},
		{holding("a: " + nested(1<<16)), "exceeded max depth"},
		{holding(nested(1 << 20)), "exceeded max depth"},
		{holding(strings.Replace(policy(1), "name: server", "name: "+strings.Repeat("x", 4<<20), 1)), "must be no more than 253"},
		{pipe, "not a regular file"},
	} {
		c.make(t, file+".new")
		must.NoError(t, os.Rename(file+".new", file))
		if problems := s.problems(); !strings.HasPrefix(problems, file+": ") || !strings.Contains(problems, c.want) || len(problems) > 4096 {
			t.Errorf("the daemon says %.1000q, want %q", problems, c.want)
		}
		capped(t, s.node.Host, nil, 2, c.want, latchctl, "lint", "-f", s.node.ManifestDir)
	}
	capped(t, s.node.Host, endless('#'), 2, "standard input: larger than 128 MiB", latchctl, "lint", "-f", "-")

	s.server = s.node.AddPod(lab.Spec("late", "app=server"))
	must.NoError(t, s.enforces(8001))
}

var dumpPods = flag.Int("dump.pods", 2000, "how many pods the dumps hold; at 10000 the YAML one needs more than the memory cap")

// dumpedPod takes 4 kB as kubectl prints it in YAML, and 9 kB in JSON.
func dumpedPod() *corev1.Pod {
	var pod *corev1.Pod
	bigcluster.New(bigcluster.Size{Pods: 10, Namespaces: 5, Nodes: 2}).Objects(func(object runtime.Object) {
		if p, ok := object.(*corev1.Pod); ok && p.Status.PodIP != "" {
			pod = p.DeepCopy()
		}
	})
	pod.Namespace, pod.Name, pod.ManagedFields = "default", "NAME", nil
	pod.Spec.Containers, pod.Status.ContainerStatuses = pod.Spec.Containers[1:], pod.Status.ContainerStatuses[1:]
	return pod
}

func TestADumpOfPodsIsReadUnderTheCaps(t *testing.T) {
	t.Parallel()
	host, latchctl := lab.New(t).NewHost("host"), lab.Build(t, lab.Latchctl)
	asYAML, err := yaml.Marshal([]*corev1.Pod{dumpedPod()})
	must.NoError(t, err)
	asJSON, err := json.MarshalIndent(dumpedPod(), "        ", "    ")
	must.NoError(t, err)
	last := fmt.Sprint("default/pod-", *dumpPods-1)
	for _, form := range []struct{ head, item, between, tail string }{
		{"apiVersion: v1\nitems:\n", string(asYAML), "", "kind: List\n"},
		{`{"apiVersion": "v1", "items": [`, string(asJSON), ",\n", `], "kind": "List"}`},
	} {
		items := make([]string, *dumpPods)
		for i := range items {
			items[i] = strings.Replace(form.item, "NAME", fmt.Sprint("pod-", i), 1)
		}
		dump := strings.NewReader(form.head + strings.Join(items, form.between) + form.tail)
		capped(t, host, dump, 0, last, latchctl, "explain", "-f", "-", "--from", "default/pod-0", "--to", last, "--port", "80")
	}
}

func TestARecordPastALimitIsRefusedUnderTheCaps(t *testing.T) {
	t.Parallel()
	host := lab.New(t).NewHost("host")
	for _, stdin := range []io.Reader{io.MultiReader(strings.NewReader(`{"node": "`), endless('x')), endless('[')} {
		capped(t, host, stdin, 2, "larger than 1 MiB", lab.Build(t, lab.Latchctl), "suggest", "-n", "shop", "-f", t.TempDir(), "--flows", "-")
	}
}

func TestAConflistPastALimitIsRefusedUnderTheCaps(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	host, plugin := l.NewHost("host"), lab.Build(t, lab.Latch)
	installer := lab.Build(t, "github.com/latch-policy/latch/install/cmd/latch-install")
	entry := fmt.Sprintf(`{"cniVersion": "1.1.0", "name": "pods", "type": "latch", "runDir": %q, `, l.Dir)
	run := func(verb string) []string {
		return []string{"env", "CNI_COMMAND=" + verb, "CNI_PATH=/", "CNI_CONTAINERID=a", "CNI_IFNAME=eth0", "NETCONFPATH=" + l.Dir, plugin}
	}
	for _, c := range []excess{
		{terabyte, "larger than 1 MiB"},
		{holding(`{"a": ` + nested(20000) + `}`), "line 1: invalid character '[' exceeded max depth"},
		{pipe, "not a regular file"},
	} {
		file := l.Dir + "/10-a.conflist"
		c.make(t, file)
		capped(t, host, nil, 1, file+": "+c.want, installer, "once", "--conf-dir", l.Dir, "--bin-dir", l.Dir+"/bin", "--run-dir", l.Dir, "--plugin", plugin)
		// The plugin looks through the directory for the file to blame.
		capped(t, host, strings.NewReader(entry+`"timeout": "`+strings.Repeat("x", 1<<20)+`"}`), 1, "must be a duration", run("STATUS")...)
		must.NoError(t, os.Remove(file))
	}
	capped(t, host, endless(' '), 1, "larger than 8 MiB", run("STATUS")...)
	capped(t, host, strings.NewReader(entry+`"args": `+nested(1<<20)+`}`), 1, "exceeded max depth", run("STATUS")...)
	capped(t, host, endless(' '), 0, "larger than 8 MiB", run("DEL")...)
}
