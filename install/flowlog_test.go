//go:build e2e

package install_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/internal/must"
)

const extraVolume = `
extraVolumes: [{name: logs, emptyDir: {sizeLimit: 1Gi}}]
extraVolumeMounts: [{name: logs, mountPath: /logs}]
`

func TestTheFlowLogGetsItsFlagsAndVolume(t *testing.T) {
	const defaultSize = " --flow-log-max-bytes=104857600"
	for values, want := range map[string]struct{ flags, hostDir string }{
		"":                            {},
		"flowLog: {verdicts: [deny]}": {},
		"flowLog: {path: '-', verdicts: [deny, cut]}":                {"--flow-log=- --flow-log-verdicts=deny,cut", ""},
		"flowLog: {path: /var/log/latch/flows.jsonl}":                {"--flow-log=/var/log/latch/flows.jsonl" + defaultSize, "/var/log/latch"},
		"flowLog: {path: /run/latch2/f, maxBytes: 0}":                {"--flow-log=/run/latch2/f --flow-log-max-bytes=0", "/run/latch2"},
		"flowLog: {path: /run/latch/f}":                              {"--flow-log=/run/latch/f" + defaultSize, ""},
		"flowLog: {path: /logs/f}" + extraVolume:                     {"--flow-log=/logs/f" + defaultSize, ""},
		"latchd: {extraArgs: [--flow-log=-]}":                        {"--flow-log=-", ""},
		"latchd: {extraArgs: [--flow-log=/dev/stdout]}":              {"--flow-log=/dev/stdout", ""},
		"latchd: {extraArgs: [--flow-log=/var/run/latch/f]}":         {"--flow-log=/var/run/latch/f", ""},
		"latchd: {extraArgs: [--flow-log, /logs/a/f]}" + extraVolume: {"--flow-log", ""},
	} {
		pod := podOf(t, "daemonset.yaml", values)
		latchd := pod.Containers[0]
		flags := slices.DeleteFunc(latchd.Args, func(arg string) bool { return !strings.HasPrefix(arg, "--flow-log") })
		var hostDir, mountPath string
		for _, volume := range pod.Volumes {
			if volume.Name == "flow-log" && *volume.HostPath.Type == corev1.HostPathDirectoryOrCreate {
				hostDir = volume.HostPath.Path
			}
		}
		for _, mount := range latchd.VolumeMounts {
			if mount.Name == "flow-log" && !mount.ReadOnly {
				mountPath = mount.MountPath
			}
		}
		if strings.Join(flags, " ") != want.flags || hostDir != want.hostDir || mountPath != want.hostDir {
			t.Errorf("%s: flags %q, and %q mounted at %q; want %+v", values, flags, hostDir, mountPath, want)
		}
	}
}

func TestAFlowLogThatCannotWorkIsRefused(t *testing.T) {
	const readOnly = "\nextraVolumeMounts: [{name: logs, mountPath: /logs, readOnly: true}]"
	for values, want := range map[string]string{
		"latchd: {extraArgs: [--flow-log=/var/log/f]}":         "set flowLog.path",
		"latchd: {extraArgs: [--flow-log, /var/log/f]}":        "set flowLog.path",
		"latchd: {extraArgs: [--flow-log=flows.jsonl]}":        "set flowLog.path",
		"latchd: {extraArgs: [--flow-log=/run/latch/../f]}":    "set flowLog.path",
		"latchd: {extraArgs: [--flow-log=/logs/f]}" + readOnly: "set flowLog.path",
		"flowLog: {path: flows.jsonl}":                         "path",
		"flowLog: {path: /var/log/latch/}":                     "path",
		"flowLog: {path: /flows.jsonl}":                        "a directory of its own",
		"flowLog: {path: /run/flows.jsonl}":                    "a directory of its own",
		"flowLog: {path: /usr/bin/flows.jsonl}":                "a directory of its own",
		"flowLog: {verdicts: [drop]}":                          "verdicts",
		"flowLog: {maxBytes: 100Mi}":                           "maxBytes",
	} {
		if out, err := template(t, "chart", values).CombinedOutput(); err == nil || !strings.Contains(string(out), want) {
			t.Errorf("%s: got error %v and %.200s, want a refusal with %q", values, err, out, want)
		}
	}
}

func TestExtraVolumesReachLatchd(t *testing.T) {
	pod := podOf(t, "daemonset.yaml", extraVolume)
	mounts := pod.Containers[0].VolumeMounts
	volume, mount := pod.Volumes[len(pod.Volumes)-1], mounts[len(mounts)-1]
	if volume.Name != "logs" || volume.EmptyDir.SizeLimit.String() != "1Gi" || mount.Name != "logs" || mount.MountPath != "/logs" {
		t.Errorf("the last volume is %v, and the last mount is %v", volume, mount)
	}
}

// `helm upgrade --reuse-values` replaces the chart's defaults with those of the installed release.
func TestTheChartRendersWithoutTheseDefaults(t *testing.T) {
	chart := filepath.Join(t.TempDir(), "chart")
	must.NoError(t, os.CopyFS(chart, os.DirFS("chart")))
	var values map[string]any
	must.NoError(t, yaml.Unmarshal(must.Get(os.ReadFile("chart/values.yaml")), &values))
	for _, key := range []string{"flowLog", "extraVolumes", "extraVolumeMounts"} {
		delete(values, key)
	}
	must.NoError(t, os.WriteFile(chart+"/values.yaml", must.Get(yaml.Marshal(values)), 0o644))
	for _, given := range []string{"", "flowLog: {path: /var/log/latch/f, maxBytes: 104857600}"} {
		if got, want := render(t, chart, "daemonset.yaml", given), render(t, "chart", "daemonset.yaml", given); !slices.Equal(got, want) {
			t.Errorf("%q: got\n%s\nwant\n%s", given, got, want)
		}
	}
}
