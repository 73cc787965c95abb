//go:build e2e

package release

import (
	"flag"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/internal/must"
)

const namesFile = "testdata/names.txt"

var promise = flag.Bool("promise", false, "add the new names to "+namesFile)

// keepsNames checks for every command, flag, chart value and metric that a release has had.
func keepsNames(t *testing.T, bin string) {
	names := slices.Concat(commandNames(t, bin, "latchd"), commandNames(t, bin, "latchctl"), commandNames(t, bin, "latch-hub"), commandNames(t, bin, "latch-install"))
	var values schema
	must.NoError(t, yaml.Unmarshal([]byte(read(t, checkout+"/install/chart/values.schema.json")), &values))
	names = append(names, values.names("value ")...)
	// The admin suite checks this page against what the daemon exports.
	for _, metric := range matches("`(latch_\\w+)`", read(t, checkout+"/docs/monitoring.md")) {
		names = append(names, "metric "+metric)
	}

	for promised := range strings.SplitSeq(strings.TrimSpace(read(t, namesFile)), "\n") {
		if !slices.Contains(names, promised) {
			t.Errorf("%q has gone", promised)
		}
	}
	if *promise && !t.Failed() {
		slices.Sort(names)
		must.NoError(t, os.WriteFile(namesFile, []byte(strings.Join(slices.Compact(names), "\n")+"\n"), 0o644))
	}
}

// commandNames returns a command, its own flags, and the same of its subcommands.
func commandNames(t *testing.T, bin, command string) []string {
	argv := append(strings.Fields(command), "--help")
	help, _, _ := strings.Cut(run(t, bin, "./"+argv[0], argv[1:]...), "\nGlobal Flags:")
	about, flags, _ := strings.Cut(help, "\nFlags:")
	names := []string{command}
	for _, flag := range matches(`(?m)^ +(?:-\w, )?(--[\w-]+)`, flags) {
		if flag != "--help" {
			names = append(names, command+" "+flag)
		}
	}
	_, subcommands, _ := strings.Cut(about, "\nAvailable Commands:")
	for _, sub := range matches(`(?m)^  ([\w-]+)`, subcommands) {
		if sub != "help" && sub != "completion" {
			names = append(names, commandNames(t, bin, command+" "+sub)...)
		}
	}
	return names
}

func matches(pattern, text string) (groups []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		groups = append(groups, match[1])
	}
	return groups
}

type schema struct{ Properties map[string]schema }

func (s schema) names(prefix string) (names []string) {
	for key, child := range s.Properties {
		if len(child.Properties) == 0 {
			names = append(names, prefix+key)
		}
		names = append(names, child.names(prefix+key+".")...)
	}
	return names
}
