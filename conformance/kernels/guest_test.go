package main

import (
	"io"
	"strings"
	"testing"
)

func TestOnlyAGuestThatPassedItsTestsSucceeds(t *testing.T) {
	const noTests = "testing: warning: no tests to run\r\nPASS\r\n"
	for name, c := range map[string]struct {
		console string
		passed  bool
	}{
		"all passed":              {"PASS\r\nPASS\r\nguest exit status 0\r\n", true},
		"pattern matches one":     {noTests + "PASS\r\nguest exit status 0\r\n", true},
		"pattern matches nothing": {noTests + noTests + "guest exit status 0\r\n", false},
		"one failed":              {"PASS\r\nFAIL\r\nguest exit status 1\r\n", false},
		"kernel panic":            {"PASS\r\nKernel panic - not syncing\r\n", false},
		"silence":                 {"", false},
	} {
		if err := relay(strings.NewReader(c.console), io.Discard); (err == nil) != c.passed {
			t.Errorf("%s: got %v, want passed = %v", name, err, c.passed)
		}
	}
}

func TestUnknownKernelIsRefused(t *testing.T) {
	for _, list := range []string{"", "4.19", "5.10,6"} {
		if picked, err := pickKernels(list); err == nil {
			t.Errorf("%q picked %v", list, picked)
		}
	}
}
