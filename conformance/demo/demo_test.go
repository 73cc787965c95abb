package main

import (
	"os/exec"
	"strings"
	"testing"
)

// The demo compares packets with explain. This pins what both must say.
func TestDemoTellsItsStory(t *testing.T) {
	out, err := exec.Command("go", "run", ".").CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	rest := strings.Join(strings.Fields(string(out)), " ")
	for _, line := range []string{
		"passed playground/toy -> shop/db 5432/tcp no policy isolates either end",
		"passed external -> shop/web 80/tcp by policy web ingress[0]",
		"passed shop/web -> shop/api 8080/tcp by policy web egress[0] and api ingress[0]",
		"passed shop/api -> payments 443/tcp by policy api egress[1]",
		"DROPPED shop/web -> shop/db 5432/tcp no rule lets it out of web",
		"DROPPED playground/toy -> shop/db 5432/tcp no rule lets it into db",
		"deny playground/toy",
		"passed shop/api-2 -> shop/db",
		"DROPPED shop/api-2 -> external",
		"DROPPED shop/api-2 -> shop/db",
		"All 22 connections went as latchctl explain said.",
	} {
		var found bool
		_, rest, found = strings.Cut(rest, line)
		if !found {
			t.Fatalf("%q is missing or out of order in:\n%s", line, out)
		}
	}
}
