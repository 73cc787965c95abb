package faults_test

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// expectRefusal runs latchd with these directories, and wants it to give up and say why.
func (r *rig) expectRefusal(runDir, bpfDir, words string, args ...string) {
	r.t.Helper()
	if args == nil {
		// It knows no pod, so one that went ahead would soon show.
		args = []string{"--node-name", r.Name, "--manifests", r.t.TempDir()}
	}
	daemon := r.lab.Spawn(r, exec.Command(lab.Build(r.t, lab.Latchd), append(args, "--run-dir", runDir, "--bpf-dir", bpfDir)...))
	must.Become(r.t, "latchd gave up", daemon.Exited)
	if daemon.End(0) == nil || !strings.Contains(daemon.Log(), words) {
		r.t.Errorf("latchd %s said %q, want a failure with %q", args[0], daemon.Log(), words)
	}
	r.traffic.Flow(r.t)
}

func TestASecondDaemon(t *testing.T) {
	r := newRig(t, "--tc-hook=clsact")
	for _, runDir := range []string{r.RunDir, r.Dir + "/other"} {
		for _, bpfDir := range []string{r.BPFDir, r.BPFDir + "/other"} {
			r.expectRefusal(runDir, bpfDir, "another latchd is running")
			r.expectRefusal(runDir, bpfDir, "another latchd is running", "teardown")
		}
	}
	// This claim needs no tap, which some runtimes deny the daemon.
	r.expectRefusal(r.Dir+"/other", r.BPFDir+"/other", "NFLOG group", "teardown")
	must.NoError(t, r.AddPod(spec("client-2")).Delete())
	r.expectRecovery()
}

func TestFormatsFromTheFuture(t *testing.T) {
	r := newRig(t)
	r.Stop()
	present, future := filepath.Join(r.BPFDir, "v1"), filepath.Join(r.BPFDir, "v2")
	must.NoError(t, os.Rename(present, future))
	r.expectRefusal(r.RunDir, r.BPFDir, "pins of format v2")
	r.expectRefusal(r.RunDir, r.BPFDir, "pins of format v2", "teardown")
	must.NoError(t, os.Rename(future, present))

	path, text := r.recordOf("server")
	fields, _, _ := bytes.Cut(bytes.Replace(text, []byte(`"format":1`), []byte(`"format":2`), 1), []byte(`,"sum":`))
	must.NoError(t, os.WriteFile(path, fmt.Appendf(nil, `%s,"sum":%d}`, fields, crc32.ChecksumIEEE(fields)), 0o600))
	r.expectRefusal(r.RunDir, r.BPFDir, path+" has format 2")
	must.NoError(t, os.WriteFile(path, text, 0o600))

	r.Start()
	r.expectRecovery()
}
