package faults_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// flowNode is a node whose only traffic is what the test sends, so that records can be counted.
type flowNode struct {
	*lab.Node
	t              testing.TB
	sender, server *lab.Pod
	sent           int
}

func newFlowNode(t testing.TB, flags ...string) *flowNode {
	l := lab.New(t)
	l.Write("policies.yaml", policies)
	node := l.AddNode(lab.NodeConfig{Flags: append(flags, "--event-rate=1000000", "--metrics-address=127.0.0.1:9847")})
	return &flowNode{Node: node, t: t, sender: node.AddPod(spec("other")), server: node.AddPod(spec("server"))}
}

// send makes flows that each have two records: the sender's egress allows them, and the server's ingress denies them.
func (n *flowNode) send(flows int) {
	n.t.Helper()
	must.NoError(n.t, n.sender.Do(func() error {
		conn, err := net.ListenUDP("udp4", nil)
		if err != nil {
			return err
		}
		defer conn.Close()
		for range flows {
			n.sent++
			if _, err := conn.WriteToUDPAddrPort(nil, netip.AddrPortFrom(n.server.Addr(lab.IPv4), uint16(n.sent))); err != nil {
				return err
			}
		}
		return nil
	}))
}

// awaitProblem waits for a problem with these words, or for none if they are empty.
func (n *flowNode) awaitProblem(words string) {
	n.t.Helper()
	must.Eventually(n.t, func() error {
		problems := strings.Join(n.Status().Problems, "\n")
		if !strings.Contains(problems, words) || words == "" && problems != "" {
			return fmt.Errorf("the problems are %q, want %q", problems, words)
		}
		return nil
	})
}

// wholeLines counts a log's lines, and ends the test if one is not a record.
func wholeLines(t *testing.T, path string) (count int) {
	t.Helper()
	for line := range strings.Lines(string(must.Get(os.ReadFile(path)))) {
		if !strings.HasSuffix(line, "\n") || !json.Valid([]byte(line)) {
			t.Fatalf("line %d of %s is torn: %q", count+1, path, line)
		}
		count++
	}
	return count
}

func TestAFlowLogOnAFullDisk(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	must.NoError(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	path, filler := dir+"/flows.jsonl", dir+"/filler"
	n := newFlowNode(t, "--flow-log", path, "--flow-log-verdicts=deny")
	n.send(1)
	must.Become(t, "a record is written", func() bool { return strings.HasSuffix(string(must.Get(os.ReadFile(path))), "\n") })
	if err := os.WriteFile(filler, make([]byte, 1<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("filling the disk: %v", err)
	}
	lost := func() (count int) {
		page, err := get(t, n.Host, netip.MustParseAddr("127.0.0.1"), "/metrics")
		must.NoError(t, err)
		_, value, _ := strings.Cut(page, `latch_flow_records_lost_total{stage="log"}`)
		must.Get(fmt.Sscan(value, &count))
		return count
	}

	n.send(300)
	must.Become(t, "records count as lost", func() bool { return lost() > 0 })
	wholeLines(t, path)
	n.awaitProblem("flow log: write " + path + ": no space left")
	lab.Expect(t, lab.Allow(n.AddPod(spec("client")), n.server, open...))
	n.awaitProblem("no space left")

	// No new record is needed to end the problem.
	must.NoError(t, os.Remove(filler))
	n.awaitProblem("")
	n.send(10)
	must.Become(t, "every record is written or counted", func() bool {
		return strings.Count(string(must.Get(os.ReadFile(path))), "\n")+lost() == n.sent
	})
	written := wholeLines(t, path)

	// A daemon that is killed in a write leaves part of a line.
	n.Kill()
	must.NoError(t, os.Truncate(path, must.Get(os.Stat(path)).Size()-20))
	n.Start()
	must.Become(t, "the partial line is gone", func() bool { return strings.HasSuffix(string(must.Get(os.ReadFile(path))), "\n") })
	if left := wholeLines(t, path); left != written-1 {
		t.Errorf("%d of %d lines are left, want all but the last", left, written)
	}
}

func TestAFlowLogThatCannotBeOpenedIsReportedAndRetried(t *testing.T) {
	t.Parallel()
	dir := t.TempDir() + "/missing"
	n := newFlowNode(t, "--flow-log", dir+"/flows.jsonl")
	n.awaitProblem("flow log: open " + dir + "/flows.jsonl: no such file")
	lab.Expect(t, lab.Deny(n.sender, n.server, lab.UDP(7000)))
	must.NoError(t, os.Mkdir(dir, 0o700))
	n.awaitProblem("")
	n.Stop()
	if wholeLines(t, dir+"/flows.jsonl") == 0 {
		t.Error("the log is empty")
	}
}

// BenchmarkStalledFlowReaders reports how much the daemon's resident memory
// grows for each `flows --follow` whose output nobody reads. Give it -benchtime 1x.
func BenchmarkStalledFlowReaders(b *testing.B) {
	const readers = 32
	for _, history := range []int{8192, 32768} {
		b.Run(fmt.Sprint("history=", history), func(b *testing.B) {
			n := newFlowNode(b, fmt.Sprint("--flow-history=", history))
			for n.sent < history {
				n.send(512)
				time.Sleep(100 * time.Millisecond)
			}
			if held := strings.Count(n.Ctl("flows").Stdout, "\n"); held < 2*history {
				b.Fatalf("the history has %d records, want %d", held, 2*history)
			}
			daemon := must.Get(procfs.NewProc(n.Daemon.Pid))
			before := must.Get(daemon.Stat()).ResidentMemory()
			for range readers {
				cmd := exec.Command(lab.Build(b, lab.Latchctl), "--run-dir", n.RunDir, "flows", "--follow")
				out := must.Get(cmd.StdoutPipe())
				must.NoError(b, cmd.Start())
				b.Cleanup(func() { _ = cmd.Process.Kill(); _ = cmd.Wait() })
				must.Get(out.Read(make([]byte, 1)))
			}
			time.Sleep(2 * time.Second)
			b.ReportMetric(float64(must.Get(daemon.Stat()).ResidentMemory()-before)/readers/(1<<20), "MiB/reader")
			b.ReportMetric(0, "ns/op")
		})
	}
}
