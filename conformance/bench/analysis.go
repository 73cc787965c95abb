package main

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// cost is what runs of latchctl took, in CPU seconds and at most in MiB.
type cost struct {
	cpu  sample
	peak float64
}

func (c cost) String() string { return fmt.Sprintf("%s s, %.0f MiB", c.cpu.spread(2), c.peak) }

// A question is a command line, its exit code, and a part of its output that shows it was answered.
type question struct {
	args []string
	exit int
	want string
}

// ask runs latchctl on each question in turn, for some rounds.
func ask(t lab.T, questions ...question) []cost {
	latchctl, costs := lab.Build(t, lab.Latchctl), make([]cost, len(questions))
	for range size(5, 1) {
		for i, q := range questions {
			var out, errOut bytes.Buffer
			cmd := exec.Command(latchctl, q.args...)
			cmd.Stdout, cmd.Stderr = &out, &errOut
			if err := cmd.Run(); cmd.ProcessState.ExitCode() != q.exit || !strings.Contains(out.String(), q.want) {
				t.Fatalf("latchctl %s: want exit %d and %q: %v\n%.2000s%.2000s", q.args, q.exit, q.want, err, &errOut, &out)
			}
			const kibibytesInOne = 1024
			costs[i].cpu = append(costs[i].cpu, (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds())
			costs[i].peak = max(costs[i].peak, float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)/kibibytesInOne)
		}
	}
	return costs
}

func analysisRows(t lab.T) (rows []row) {
	dir, err := os.MkdirTemp("", "latch-analysis")
	must.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })

	workloads := size(5000, 200)
	for _, shape := range []struct {
		name     string
		isolated int
	}{{"a fifth isolated", 5}, {"all isolated", 1}} {
		full := writeRepository(t, filepath.Join(dir, fmt.Sprint("full", shape.isolated)), workloads, shape.isolated)
		tenth := writeRepository(t, filepath.Join(dir, fmt.Sprint("tenth", shape.isolated)), workloads/10, shape.isolated)
		var growth []string
		var most float64
		for i, c := range []struct {
			command string
			seconds float64
		}{{"`diff` of one policy", 2}, {"`lint`", 3}, {"`matrix` as text", 5}} {
			costs := ask(t, full[i], tenth[i])
			bound := atMost(costs[0].cpu.median(), c.seconds, "s")
			if c.command == "`matrix` as text" {
				memory := atMost(costs[0].peak, 400, "MiB")
				bound = target{bound.bound + ", " + memory.bound, bound.met && memory.met}
			}
			rows = append(rows, row{fmt.Sprintf("%s, %d workloads, %s", c.command, workloads, shape.name), costs[0].String(), "a tenth: " + costs[1].String(), bound})
			ratio := costs[0].cpu.over(costs[1].cpu).median()
			growth, most = append(growth, fmt.Sprintf("%.1f", ratio)), max(most, ratio)
		}
		rows = append(rows, row{measure: "Growth of those three from a tenth", latch: strings.Join(growth, ", "), target: atMost(most, 15, "times")})
	}

	ports := size(20_000, 200)
	suggest := ask(t, writeRecording(t, filepath.Join(dir, "recording"), ports))[0]
	return append(rows, row{measure: fmt.Sprintf("`suggest`, %d distinct ports", ports), latch: suggest.String(), target: atMost(suggest.cpu.median(), 1, "s")})
}

func writeFile(t lab.T, path string, fill func(io.Writer)) {
	var text bytes.Buffer
	fill(&text)
	must.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	must.NoError(t, os.WriteFile(path, text.Bytes(), 0o600))
}

// writeRecording writes two workloads, and flow records of one's connections to many ports of the other.
func writeRecording(t lab.T, dir string, ports int) question {
	const record = `{"time":"2030-01-02T03:04:05Z","verdict":"allow","direction":"egress","protocol":"UDP",` +
		`"source":{"kind":"pod","address":"10.0.0.1","port":4000,"namespace":"media","pod":"client-1","workload":"Deployment/client"},` +
		`"destination":{"kind":"pod","address":"10.0.0.2","port":%d,"namespace":"media","pod":"relay-1","workload":"Deployment/relay"}}` + "\n"
	manifests, flows := filepath.Join(dir, "media.yaml"), filepath.Join(dir, "flows.jsonl")
	writeFile(t, manifests, func(w io.Writer) {
		for _, name := range []string{"client", "relay"} {
			must.NoError(t, manifestTemplates.ExecuteTemplate(w, "workload", &application{Namespace: "media", Name: name, Team: "media", Tier: "backend", Port: 80}))
		}
	})
	writeFile(t, flows, func(w io.Writer) {
		// Each port comes once, and out of order, since the stride is a prime.
		const first, stride = 20_000, 7919
		for i := range ports {
			fmt.Fprintf(w, record, first+i*stride%ports)
		}
	})
	return question{[]string{"suggest", "-n", "media", "-f", manifests, "--flows", flows}, 0, "endPort"}
}
