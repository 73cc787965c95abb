package cli

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/latch-policy/latch/internal/must"
)

func TestACronJobIsAnEndWithOrWithoutPods(t *testing.T) {
	lists := map[string]string{
		"namespaces":      `"apiVersion": "v1", "kind": "NamespaceList", "items": [{"metadata": {"name": "shop"}}]`,
		"nodes":           `"apiVersion": "v1", "kind": "NodeList"`,
		"networkpolicies": `"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicyList"`,
		"pods": `"apiVersion": "v1", "kind": "PodList", "items": [{"metadata": {"namespace": "shop", "name": "db"}},
			{"metadata": {"namespace": "shop", "name": "busy-29975325-x", "ownerReferences": [{"kind": "Job", "name": "busy-29975325", "controller": true}]}}]`,
		"cronjobs": `"apiVersion": "batch/v1", "kind": "CronJobList", "items": [{"metadata": {"namespace": "shop", "name": "idle"}}]`,
	}
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		list, served := lists[path.Base(r.URL.Path)]
		if !served {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = fmt.Fprintf(w, "{%s}", list)
	}))
	defer api.Close()
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	must.NoError(t, os.WriteFile(kubeconfig, fmt.Appendf(nil, `{apiVersion: v1, kind: Config, current-context: c,
		clusters: [{name: c, cluster: {server: %q}}], contexts: [{name: c, context: {cluster: c}}]}`, api.URL), 0o600))

	for line, want := range map[string]string{
		"explain --from shop/CronJob/busy --to shop/db --port 80": "allow shop/busy-29975325-x",
		"explain --from shop/CronJob/idle --to shop/db --port 80": "allow shop/CronJob/idle",
		"explain --from shop/db --to shop/CronJob/idle --port 80": "-> shop/CronJob/idle",
		"matrix -o json": `"shop/idle"`,
	} {
		if out, errOut, code := runLine(t, "", "latchctl "+line+" --kubeconfig "+kubeconfig); code != 0 || !strings.Contains(out, want) {
			t.Errorf("%s: exit %d, want %q in:\n%s%s", line, code, want, out, errOut)
		}
	}
}
