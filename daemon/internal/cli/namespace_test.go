package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/latch-policy/latch/internal/must"
)

// useContexts sets a kubeconfig whose current context is in the namespace shop. Nothing dials its server.
func useContexts(t *testing.T) {
	path := filepath.Join(t.TempDir(), "kubeconfig")
	must.NoError(t, os.WriteFile(path, []byte(`{apiVersion: v1, kind: Config, current-context: here,
		clusters: [{name: c, cluster: {server: "https://cluster.invalid"}}],
		contexts: [{name: here, context: {cluster: c, namespace: shop}}, {name: there, context: {cluster: c, namespace: trial}}]}`), 0o600))
	t.Setenv("KUBECONFIG", path)
}

func TestEveryCommandTakesKubectlsFlags(t *testing.T) {
	for _, program := range []string{"latchctl", "kubectl-latch"} {
		for _, cmd := range (&app{}).root().Commands() {
			for _, line := range []string{cmd.Name() + " -n shop -A -o wide", "-A -n shop -o wide " + cmd.Name()} {
				if _, errOut, code := runLine(t, "", program+" "+line+" --help"); code != 0 {
					t.Errorf("%s %s: %s", program, line, errOut)
				}
			}
		}
		for _, command := range []string{"matrix", "lint", "diff testdata/shop.yaml", "explain --from shop/api --to shop/db --port 5432"} {
			line := program + " " + command + onShop
			want, _, _ := runLine(t, "", line)
			for _, flags := range []string{"-A", "-n absent -A", "-o wide"} {
				if got, errOut, code := runLine(t, "", line+flags); got != want || code != 0 {
					t.Errorf("%s%s: exit %d\n%s%s", line, flags, code, got, errOut)
				}
			}
		}
	}
}

func TestABareNameIsInTheCurrentNamespace(t *testing.T) {
	useContexts(t)
	const ask = " explain --from api --to db --port 5432" + onShop
	for line, want := range map[string]string{
		"kubectl-latch" + ask:                                      "allow shop/api",
		"kubectl-latch" + ask + "--context there":                  `"trial/api" not found`,
		"kubectl-latch" + ask + "--context there -n shop":          "allow shop/api",
		"kubectl-latch" + ask + "--context nowhere":                "nowhere",
		"kubectl-latch" + ask + "--default-namespace other":        `"other/api" not found`,
		"kubectl-latch" + ask + "-A":                               `"api" could be in any namespace`,
		"kubectl-latch" + ask + "-n other --from shop/api":         `"other/db" not found`,
		"kubectl-latch" + ask + "--to 203.0.113.7":                 "-> 203.0.113.7 ",
		"kubectl-latch" + ask + "--to service:absent":              "shop/absent",
		"latchctl" + ask:                                           `"default/api" not found`,
		"latchctl" + ask + "-n shop":                               "allow shop/api",
		"latchctl" + ask + "--default-namespace shop":              "allow shop/api",
		"latchctl" + ask + "-n shop,data":                          "not the name of one namespace",
		"kubectl-latch suggest --flows -" + onShop:                 "name: suggested-web\n  namespace: shop\n",
		"kubectl-latch suggest --flows - --context there" + onShop: `namespace "trial" not found`,
		"latchctl suggest --flows - -A" + onShop:                   "name: suggested-web\n  namespace: shop\n",
	} {
		if out, errOut, _ := runLine(t, webToAPI, line); !strings.Contains(out+errOut, want) {
			t.Errorf("%s: no %q in\n%s%s", line, want, out, errOut)
		}
	}
}

func TestVersionAnswersWithoutADaemon(t *testing.T) {
	for _, program := range []string{"latchctl", "kubectl-latch"} {
		if out, errOut, code := runLine(t, "", program+" version --client"); out != "Client: test\n" || errOut != "" || code != 0 {
			t.Errorf("%s: exit %d\n%s%s", program, code, out, errOut)
		}
	}
	wantRun(t, "", "version -o json --run-dir "+t.TempDir(), 0, `"client": "test"`, `"daemons": []`, "warning: cannot reach latchd")
}
