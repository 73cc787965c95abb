//go:build e2e

package apiserver

import (
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestSuggestKnowsACronJobWithoutJobsAndTheAPIServer(t *testing.T) {
	ns, dir := newNamespace(t), t.TempDir()
	apply(t, ns, `{apiVersion: batch/v1, kind: CronJob, metadata: {name: backup}, spec: {schedule: "@daily", jobTemplate: {spec: {template: {
		metadata: {labels: {app: nightly}}, spec: {restartPolicy: Never, containers: [{name: main, image: backup}]}}}}}}`)
	config := must.Get(clientcmd.LoadFromFile(must.Get(plane.Kubeconfig("suggester", controlplane.Masters))))
	config.Contexts[config.CurrentContext].Namespace = ns
	inNamespace, plugin := filepath.Join(dir, "kubeconfig"), filepath.Join(dir, "kubectl-latch")
	must.NoError(t, clientcmd.WriteToFile(*config, inNamespace))
	latchctl := lab.Build(t, lab.Latchctl)
	must.NoError(t, os.Symlink(latchctl, plugin))

	api := must.Get(url.Parse(config.Clusters[config.Contexts[config.CurrentContext].Cluster].Server))
	record := fmt.Sprintf(`{"verdict":"allow","direction":"egress","protocol":"TCP","destination":{"kind":"external","address":%q,"port":%s},
		"source":{"kind":"pod","address":"10.244.99.2","port":4000,"namespace":%q,"pod":"backup-29975325-x2x9q","workload":"Job/backup-29975325"}}`,
		planeAddr.Addr(), api.Port(), ns)
	for _, program := range []string{latchctl, plugin} {
		// The API server publishes its own address a moment after it is ready.
		must.Eventually(t, func() error {
			cmd := exec.Command(program, "suggest", "--kubeconfig", inNamespace, "--flows", "-")
			cmd.Stdin = strings.NewReader(record)
			out := planeHost.ExecCmd(cmd)
			for _, want := range []string{"name: suggested-backup\n  namespace: " + ns, "app: nightly", "# the API server: 1 connection\n", "cidr: " + planeAddr.String()} {
				if out.Code != 0 || !strings.Contains(out.Stdout, want) {
					return fmt.Errorf("no %q in %s", want, out)
				}
			}
			for document := range strings.SplitSeq(strings.SplitN(out.Stdout, "---\n", 2)[1], "---\n") {
				remove(t, apply(t, ns, document))
			}
			return nil
		})
	}
}
