//go:build e2e

package apiserver

import (
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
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

func TestATenantOfTwoNamespacesGetsAllThatItMayReadOfBoth(t *testing.T) {
	names := []string{newNamespace(t), newNamespace(t)}
	slices.Sort(names)
	for i, ns := range names {
		// Only the second lets it read CronJobs.
		apply(t, ns, fmt.Sprintf(`{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: reader}, rules: [
			{apiGroups: ["", networking.k8s.io, discovery.k8s.io, latch-policy.github.io, %s], resources: ["*"], verbs: [get, list]}]}`, []string{"apps", "batch"}[i]))
		apply(t, ns, `{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: reader},
			roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: reader}, subjects: [{kind: User, name: two-namespaces}]}`)
		apply(t, ns, `{apiVersion: v1, kind: Pod, metadata: {name: web, labels: {app: web}}, spec: {containers: [{name: main, image: web}]}}`)
	}
	apply(t, names[1], `{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed}, spec: {podSelector: {}}}`)
	apply(t, names[1], `{apiVersion: batch/v1, kind: CronJob, metadata: {name: backup}, spec: {schedule: "@daily", jobTemplate: {spec: {template: {
		metadata: {labels: {app: nightly}}, spec: {restartPolicy: Never, containers: [{name: main, image: backup}]}}}}}}`)
	kubeconfig := must.Get(plane.Kubeconfig("two-namespaces"))
	expect := func(input, want string, args ...string) {
		t.Helper()
		must.Eventually(t, func() error {
			cmd := exec.Command(lab.Build(t, lab.Latchctl), append(args, "--kubeconfig", kubeconfig)...)
			cmd.Stdin = strings.NewReader(input)
			if out := planeHost.ExecCmd(cmd); !strings.Contains(out.Stdout, want) {
				return fmt.Errorf("no %q in %s", want, out)
			}
			return nil
		})
	}
	expect(fmt.Sprintf(`[{from: %s/web, to: "%s/*", port: 80, expect: deny}]`, names[0], names[1]), `"pairs": 1`, "test", "-o", "json", "-")
	record := fmt.Sprintf(`{"verdict":"allow","direction":"egress","protocol":"TCP","destination":{"kind":"external","address":"203.0.113.7","port":443},
		"source":{"kind":"pod","address":"10.244.99.2","port":4000,"namespace":%q,"pod":"backup-29975325-x2x9q","workload":"Job/backup-29975325"}}`, names[1])
	record += "\n" + strings.NewReplacer(names[1], names[0], "backup-29975325-x2x9q", "web", "Job/backup-29975325", "").Replace(record)
	expect(record, "app: nightly", "suggest", "--flows", "-", "-n", names[0], "-n", names[1])
}
