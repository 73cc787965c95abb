package faults_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestAFullDisk(t *testing.T) {
	const size = 256 << 10
	r := newIdleRig(t)
	must.NoError(t, os.Mkdir(r.RunDir, 0o700))
	must.NoError(t, unix.Mount("tmpfs", r.RunDir, "tmpfs", 0, "mode=0700,size=256k"))
	t.Cleanup(func() { _ = unix.Unmount(r.RunDir, unix.MNT_DETACH) })
	r.run()
	filler := filepath.Join(r.RunDir, "filler")
	if err := os.WriteFile(filler, make([]byte, size), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("filling the disk: %v", err)
	}

	// Pods start, are adopted and change, though none of it can be recorded.
	added, adopted := r.AddPod(spec("server-added")), r.unchained("server-adopted")
	r.traffic.Forbid(t, r.untrusted, added, lab.UDP(7002))
	must.NoError(t, adopted.Publish())
	must.Eventually(t, func() error { return lab.Verify(lab.Deny(r.untrusted, adopted, open...)) })
	r.traffic.Forbid(t, r.untrusted, adopted, lab.UDP(7002))
	r.client.Relabel(lab.Labels{"app": "client", "edited": "on-a-full-disk"})
	r.awaitProblem("no space left")

	r.Kill()
	r.Start()
	lab.Expect(t, lab.Allow(r.client, added, open...), lab.Allow(r.client, adopted, open...))
	r.awaitProblem("no space left")

	must.NoError(t, os.Remove(filler))
	r.awaitHealth("server-added", "server-adopted")
	if _, text := r.recordOf("client"); !bytes.Contains(text, []byte("on-a-full-disk")) {
		t.Errorf("the record never caught up: %s", text)
	}
	r.expectRecovery("server-added", "server-adopted")
}

func (r *rig) recordOf(pod string) (path string, text []byte) {
	r.t.Helper()
	for _, path := range r.records() {
		if text, _ := os.ReadFile(path); bytes.Contains(text, []byte(`"name":"`+pod+`"`)) {
			return path, text
		}
	}
	r.t.Fatalf("%s has no record among %q", pod, r.records())
	return "", nil
}

func TestDamagedRecords(t *testing.T) {
	r := newRig(t)
	replace := func(pattern, with string) func(string, []byte) error {
		return func(path string, text []byte) error {
			return os.WriteFile(path, regexp.MustCompile(pattern).ReplaceAll(text, []byte(with)), 0o600)
		}
	}
	_, untrustedRecord := r.recordOf("untrusted")
	for _, damages := range []map[string]func(path string, text []byte) error{{
		"client":    func(path string, text []byte) error { return os.Truncate(path, int64(len(text)/2)) },
		"server":    func(path string, text []byte) error { return os.WriteFile(path, make([]byte, len(text)), 0o600) },
		"untrusted": func(path string, _ []byte) error { return errors.Join(os.Remove(path), os.MkdirAll(path+"/a", 0o700)) },
	}, {
		// These are well formed, and untrue.
		"client": replace(`"addresses":\[[^\]]*\]`, `"addresses":[""]`),
		"server": replace(`"index":\d+`, string(regexp.MustCompile(`"index":\d+`).Find(untrustedRecord))),
	}, {
		"client":    replace(`"name":"client"`, `"name":"clienu"`),
		"server":    replace(`"peer":\d+`, `"peer":77`),
		"untrusted": replace(`"format":1`, `"format":3`),
	}} {
		r.Kill()
		for pod, damage := range damages {
			must.NoError(t, damage(r.recordOf(pod)))
		}
		r.Start()
		r.awaitHealth()
		if log := r.Daemon.Log(); strings.Count(log, "damaged endpoint record") != len(damages) {
			t.Errorf("%d records were damaged, and the log says:\n%s", len(damages), log)
		}
	}
	r.expectRecovery()
}
