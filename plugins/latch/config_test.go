package main

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/types/create"

	"github.com/latch-policy/latch/internal/settings"
)

// The rest is tested from outside, in conformance/cni, which never uses the machine's own run directory.
func TestBareEntryHasTheDocumentedDefaults(t *testing.T) {
	c, err := parseConfig([]byte(`{"cniVersion": "1.0.0", "name": "pods", "type": "latch"}`))
	if err != nil {
		t.Fatal(err)
	}
	if c.runDir != "/run/latch" || c.timeout != 10*time.Second {
		t.Errorf("runDir = %s and timeout = %s, want /run/latch and 10s", c.runDir, c.timeout)
	}
}

// FuzzConfig checks that ADD's input gives either a result that the runtime can read, or a CNI error.
func FuzzConfig(f *testing.F) {
	f.Setenv("NETCONFPATH", f.TempDir())
	for _, previous := range []string{
		`null`, `{}`, `{"cniVersion": "1.0.0", "interfaces": [{"name": "eth0"}], "ips": [{"interface": 0, "address": "10.0.0.2/24"}], "own": 1.50}`,
		`{"cniVersion": "0.3.1", "ips": [{"version": "6", "address": "fd00::2/64"}], "routes": [{"dst": "::/0"}]}`,
		`{"cniVersion": "0.2.0", "ip4": {"ip": "10.0.0.2/24"}}`,
		`{"cniVersion": "0.4.0", "interfaces": [null], "ips": [null], "routes": [null]}`,
		`{"cniVersion": "0.2.0", "ip4": {}}`, `{"cniVersion": "0.4.0", "ips": [{}]}`, `{"cniVersion": "0.4.0", "routes": [{}]}`,
	} {
		f.Add([]byte(`{"cniVersion": "1.0.0", "name": "pods", "type": "latch", "timeout": "5s", "prevResult": ` + previous + `}`))
	}
	f.Fuzz(func(t *testing.T, stdin []byte) {
		c, err := parseConfig(stdin)
		var printed []byte
		if err == nil {
			printed, err = c.result()
		}
		if err != nil {
			if fault, ok := errors.AsType[*types.Error](err); !ok || !slices.Contains([]uint{2, 6, 7}, fault.Code) {
				t.Fatalf("got %#v, want code 2, 6 or 7", err)
			}
			return
		}
		if !slices.Contains(settings.Versions, c.CNIVersion) {
			return // skel has refused it before
		}
		if _, err := create.Create(c.CNIVersion, printed); err != nil {
			t.Fatalf("a runtime cannot read %s as version %s: %v", printed, c.CNIVersion, err)
		}
		c.PrevResult = printed
		if again, err := c.result(); err != nil || !bytes.Equal(again, printed) {
			t.Fatalf("a second entry turns %s into %s, %v", printed, again, err)
		}
	})
}
