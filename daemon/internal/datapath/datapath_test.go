package datapath

import (
	"errors"
	"github.com/cilium/ebpf"
	"log/slog"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/sandboxed"
)

func TestMain(m *testing.M) { sandboxed.Main(m) }

func TestLoad(t *testing.T) {
	for _, h := range []Hook{Auto, XtBPF} {
		c := DefaultConfig()
		c.VerdictHook = h
		c.Dir = sandboxed.BPFDir(t)
		d, err := Open(c, slog.Default())
		var ve *ebpf.VerifierError
		if errors.As(err, &ve) {
			t.Fatalf("%v\n%-40v", err, ve)
		}
		if err != nil {
			t.Fatal(err)
		}
		t.Log(d.Hooks())
		for range 2 {
			m, err := d.AttachVerdict()
			if m || err != nil {
				t.Fatal(m, err)
			}
		}
		for n, p := range d.programs {
			i, _ := p.Info()
			v, _ := i.VerifiedInstructions()
			t.Log(n, v)
		}
		t.Log(d.now())
		t.Log(d.Maps())
		d.Close()
		if err := Teardown(c.Dir); err != nil {
			t.Fatal(err)
		}
	}
}
