package main

import (
	"testing"
	"time"
)

// The rest is tested from outside, in conformance/cni, which never uses the machine's own run folder.
func TestBareEntryHasTheDocumentedDefaults(t *testing.T) {
	c, err := parseConfig([]byte(`{"cniVersion": "1.0.0", "name": "pods", "type": "latch"}`))
	if err != nil {
		t.Fatal(err)
	}
	if c.runDir != "/run/latch" || c.timeout != 10*time.Second {
		t.Errorf("runDir = %s and timeout = %s, want /run/latch and 10s", c.runDir, c.timeout)
	}
}
