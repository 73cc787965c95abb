//go:build e2e

package release

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

var arches = flag.String("arches", runtime.GOARCH, "the architectures to build, this machine's among them")

var programs = []string{"latch", "latchd", "latchctl", "latch-hub", "latch-install"}

const policy = `
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: server}
spec:
  podSelector: {matchLabels: {app: server}}
  ingress:
    - from: [{podSelector: {matchLabels: {app: client}}}]
      ports: [{port: 80}]
`

// build clones the last commit into a new directory, runs `make dist` there, and returns its dist directory.
func build(t *testing.T, name, umask, timeZone string) string {
	t.Helper()
	source, err := filepath.Abs(checkout)
	must.NoError(t, err)
	dir := filepath.Join(t.TempDir(), name)
	run(t, "", "sh", "-ec", `umask $1; export TZ=$2; git clone --quiet --depth 1 "$3" "$4"; make -C "$4" dist ARCHES="$5"`,
		"sh", umask, timeZone, "file://"+source, dir, *arches)
	return filepath.Join(dir, "dist")
}

func TestDist(t *testing.T) {
	// CI sets this for all builds, which would hide its loss from the Makefile.
	goflags := os.Getenv("GOFLAGS")
	t.Setenv("GOFLAGS", strings.ReplaceAll(goflags, "-trimpath", ""))
	dist := build(t, "latch", "022", "UTC")
	var chart struct{ Version, AppVersion string }
	must.NoError(t, yaml.Unmarshal([]byte(read(t, dist+"/../install/chart/Chart.yaml")), &chart))
	name := "latch-" + chart.AppVersion
	version := chart.AppVersion + "+" + run(t, checkout, "git", "rev-parse", "HEAD")[:12]

	t.Run("the checksums cover every file", func(t *testing.T) {
		var want string
		for arch := range strings.FieldsSeq(*arches) {
			want += fmt.Sprintf("%s-linux-%s.tar.gz: OK\n", name, arch)
		}
		want += "latch-" + chart.Version + ".tgz: OK\nlatch.tar: OK\n"
		if got := run(t, dist, "env", "LC_ALL=C", "sha256sum", "--check", "SHA256SUMS"); got != want {
			t.Errorf("got\n%swant\n%s", got, want)
		}
	})

	t.Run("a build elsewhere has the same bytes", func(t *testing.T) {
		first, second := read(t, dist+"/SHA256SUMS"), read(t, build(t, "some other/place", "077", "XYZ-9")+"/SHA256SUMS")
		if first != second {
			t.Errorf("first\n%sthen\n%s", first, second)
		}
		t.Log("\n" + first)
	})

	t.Run("Helm takes the chart", func(t *testing.T) {
		helm, err := controlplane.Tool("helm")
		must.NoError(t, err)
		out := run(t, dist, helm, "template", "latch", name+".tgz", "--kube-version=1.31.0", "--set=clusterNetworkPolicy.installCRD=true")
		for _, want := range []string{"kind: CustomResourceDefinition", "localhost/latch:" + chart.AppVersion} {
			if !strings.Contains(out, want) {
				t.Errorf("it renders no %q", want)
			}
		}
	})

	t.Run("the image has the licences of what it links", func(t *testing.T) {
		root := unpackImage(t, dist+"/latch.tar")
		holdsLicences(t, root+"/usr/bin", root+"/usr/share/licenses")
	})

	elsewhere := t.TempDir()
	run(t, elsewhere, "tar", "--extract", "--file", fmt.Sprintf("%s/%s-linux-%s.tar.gz", dist, name, runtime.GOARCH))
	must.NoError(t, os.RemoveAll(filepath.Dir(dist)))
	bin := filepath.Join(elsewhere, name)

	t.Run("every program knows its version", func(t *testing.T) {
		for _, program := range programs {
			if out := run(t, bin, "./"+program, "--version"); !slices.Contains(strings.Fields(out), version) {
				t.Errorf("%s says %q, want %s", program, out, version)
			}
		}
	})

	t.Run("the archive has the licences of what it links", func(t *testing.T) { holdsLicences(t, bin, bin+"/licenses") })

	t.Run("no promised name has gone", func(t *testing.T) { keepsNames(t, bin) })

	t.Run("the unpacked programs enforce a policy", func(t *testing.T) {
		t.Setenv("GOFLAGS", goflags)
		lab.Build(t, lab.ReferencePlugins...)
		for _, plugin := range lab.ReferencePlugins {
			must.NoError(t, os.Symlink(filepath.Join(lab.BinDir(), filepath.Base(plugin)), filepath.Join(bin, filepath.Base(plugin))))
		}
		t.Setenv("LATCH_BIN_DIR", bin)
		t.Chdir(elsewhere)

		l := lab.New(t)
		node := l.AddNode(lab.NodeConfig{})
		if log := node.Daemon.Log(); !strings.Contains(log, "version="+version) {
			t.Errorf("another daemon runs:\n%s", log)
		}
		pod := func(app string) *lab.Pod { return node.AddPod(lab.PodSpec{Name: app, Labels: lab.Labels{"app": app}}) }
		server, client, other := pod("server"), pod("client"), pod("other")
		lab.Expect(t, lab.Allow(other, server, lab.TCP(80)))
		l.Apply("policy.yaml", policy)
		lab.Expect(t, lab.Allow(client, server, lab.TCP(80)), lab.Deny(client, server, lab.TCP(81)), lab.Deny(other, server, lab.TCP(80)))
	})
}
