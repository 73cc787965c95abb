package cli

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/latch-policy/latch/internal/must"
)

// TestMain lets a script run this test binary as latchctl.
func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "latchctl" {
		os.Exit(Run(context.Background(), "test", os.Args, os.Stdin, os.Stdout, os.Stderr))
	}
	m.Run()
}

func TestTheRecipeInTheDocsGatesAPullRequest(t *testing.T) {
	page := must.Get(os.ReadFile("../../../docs/analysis.md"))
	recipe := regexp.MustCompile("(?s)## Gate a pull request.*?```sh\n(.*?)```").FindSubmatch(page)
	if recipe == nil {
		t.Fatal("the page has no recipe")
	}
	bin, repository := t.TempDir(), t.TempDir()
	must.NoError(t, os.Symlink(must.Get(os.Executable()), filepath.Join(bin, "latchctl")))
	sh := func(script string) (string, error) {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", script)
		cmd.Dir, cmd.Env = repository, []string{"PATH=" + bin + ":" + os.Getenv("PATH"), "HOME=" + bin, "TMPDIR=" + bin}
		out, err := cmd.CombinedOutput()
		return string(out), err
	}
	write := func(name, text string) {
		must.NoError(t, os.MkdirAll(filepath.Join(repository, filepath.Dir(name)), 0o700))
		must.NoError(t, os.WriteFile(filepath.Join(repository, name), []byte(text), 0o600))
	}
	write("manifests/shop.yaml", frontedShop(t))
	write("policy-tests.yaml", `[{from: shop/web, to: "service:shop/api", port: 80, expect: allow}, {from: shop/api, to: shop/web, port: 8080, expect: deny}]`)
	if out, err := sh("git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm base && git update-ref refs/remotes/origin/main HEAD"); err != nil {
		t.Fatal(out, err)
	}

	for _, tt := range []struct {
		name, old, new string
		passes         bool
		report, want   string
	}{
		{"an image changes", "image: api", "image: api:2", true, "diff.md", "Nothing opens or closes."},
		{"a port closes", "{port: 8080}, {port: 8443}", "{port: 8080}", true, "diff.md", "| `shop/web` | closes | 8443/TCP |"},
		{"a port opens", "{port: 8080}, {port: 8443}", "{port: 8080}, {port: 8443}, {port: 22}", false, "diff.md", "| `shop/web` | **opens** | 22/TCP |"},
		{"a rule is repeated", "{port: 9000}]\n", "{port: 9000}]\n    - {from: [podSelector: {matchLabels: {app: web}}], ports: [port: 9000]}\n", false, "lint.sarif", `"ruleId": "shadowed"`},
		{"the Service loses its backends", "selector: {app: api}", "selector: {app: apj}", false, "tests.xml", "<failure"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			write("manifests/shop.yaml", frontedShop(t, tt.old, tt.new))
			out, err := sh(string(recipe[1]))
			report, _ := os.ReadFile(filepath.Join(repository, tt.report))
			if (err == nil) != tt.passes || !strings.Contains(string(report), tt.want) {
				t.Errorf("want passing to be %t, and %q in %s: %v\n%s\n%s", tt.passes, tt.want, tt.report, err, out, report)
			}
		})
	}
}
