package input_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func asJSON(text string) string {
	out, _ := yaml.YAMLToJSON([]byte(text))
	return string(out)
}

// savedForms turn a clean manifest into another that means the same.
var savedForms = map[string]func(string) string{
	"CRLF and a byte-order mark": func(text string) string { return "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") },
	"UTF-16": func(text string) string {
		text, _ = unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		return text
	},
	"Helm's output, with unrelated kinds": func(text string) string {
		return "---\n# Source: empty.yaml\n---\n\n---\n{apiVersion: v1, kind: Service, metadata: {name: server}}\n--- # policy\n" + text + "---\n"
	},
	"anchors, and no namespace": strings.NewReplacer("  namespace: default\n", "  labels: &own {app: server}\n", "matchLabels: {app: server}", "matchLabels: {<<: *own}").Replace,
	"kubectl's List": func(text string) string {
		text = strings.Replace(text, "spec:", "  creationTimestamp: \"2030-01-02T03:04:05Z\"\n  generation: 1\n  resourceVersion: \"7\"\nspec:", 1)
		return "apiVersion: v1\nitems:\n- " + strings.ReplaceAll(text, "\n", "\n  ") + "\nkind: List\nmetadata:\n  resourceVersion: \"\"\n"
	},
	"a typed list in JSON": func(text string) string {
		return fmt.Sprintf(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicyList", "items": [%s]}`, asJSON(text[strings.Index(text, "metadata:"):]))
	},
}

// agrees checks that the daemon and latchctl -f both take the directory for policy(port).
func (s *site) agrees(name string, port int) {
	s.t.Helper()
	if problems := s.problems(); problems != "" {
		s.t.Errorf("%s: %s", name, problems)
	}
	if err := s.enforces(port); err != nil {
		s.t.Errorf("%s: %v", name, err)
	}
	allowed, denied := s.node.Ctl(explainArgs("client", port, s.node.ManifestDir)...), s.node.Ctl(explainArgs("other", port, s.node.ManifestDir)...)
	if allowed.Code != 0 || denied.Code != 1 {
		s.t.Errorf("%s: latchctl -f gives %s\nand %s", name, allowed, denied)
	}
}

func TestManifestsAsPeopleSaveThemGiveTheSameVerdicts(t *testing.T) {
	s := newSite(t)
	objects, err := filepath.Glob(s.node.ManifestDir + "/*")
	must.NoError(t, err)
	dir, port := s.node.ManifestDir+"/team/shop/", 8000
	for _, temporary := range []string{".p.yaml.swp", "p.yaml~", "#p.yaml#", "p.yaml.orig", "._p.yaml", "4913"} {
		write(t, dir+temporary, "not: [a manifest")
	}
	must.NoError(t, os.Symlink("user@host.1234", dir+".#p.yaml"))
	for name, save := range savedForms {
		// Each has a port of its own, so the one before cannot pass for it.
		port++
		write(t, dir+"p.yaml", save(policy(port)))
		s.agrees(name, port)

		for from, want := range map[string]int{"client": 0, "other": 1} {
			cmd := exec.Command(lab.Build(t, lab.Latchctl), explainArgs(from, port, append(objects, "-")...)...)
			cmd.Stdin = strings.NewReader(save(policy(port)))
			if out := s.node.ExecCmd(cmd); out.Code != want {
				t.Errorf("%s on standard input, from %s: %s", name, from, out)
			}
		}
	}
}

func TestAConfigMapVolumeIsFollowedThroughItsSwaps(t *testing.T) {
	s := newSite(t)
	dir := s.node.ManifestDir + "/volume/"
	for port := 8001; port <= 8003; port++ {
		version := fmt.Sprint("..", port)
		write(t, dir+version+"/p.yaml", policy(port))
		must.NoError(t, os.Symlink(version, dir+"..data_tmp"))
		must.NoError(t, os.Rename(dir+"..data_tmp", dir+"..data"))
		if port == 8001 {
			must.NoError(t, os.Symlink("..data/p.yaml", dir+"p.yaml"))
		}
		must.NoError(t, os.RemoveAll(fmt.Sprint(dir, "..", port-1)))
		s.agrees(version, port)
	}
}

func TestAMistakeIsRefusedInTheSameWordsByBothPrograms(t *testing.T) {
	s := newSite(t)
	file := s.node.ManifestDir + "/p.yaml"
	write(t, file, policy(8001))
	s.agrees("the clean file", 8001)
	const object = "NetworkPolicy default/server: "
	for _, c := range []struct{ old, typo, want string }{
		{"- from:", "- form:", object + `unknown field "spec.ingress[0].form"`},
		{"      ports:", "      from: []\n      ports:", object + `duplicate field "spec.ingress[0].from"`},
		{"8000", "80/TCP", object + `spec.ingress[0].ports[0].port: Invalid value: "80/TCP"`},
		{"      ports:", "     ports:", `document at line 1: yaml: line 12: did not find expected`},
		{"apiVersion", "\tapiVersion", `document at line 1: yaml: found character that cannot start any token`},
	} {
		write(t, file, strings.Replace(policy(8000), c.old, c.typo, 1))
		want := file + ": " + c.want
		if problems := s.problems(); !strings.Contains(problems, want) {
			t.Errorf("the daemon says %q, want %s", problems, want)
		}
		if out := s.node.Ctl(explainArgs("client", 8000, s.node.ManifestDir)...); out.Code != 2 || !strings.Contains(out.Stderr, want) {
			t.Errorf("latchctl -f gives %s, want %s", out, want)
		}
	}
	must.NoError(t, s.enforces(8001))
	s.restartIsBlockedBy(file, "document at line 1: yaml: found character")
	must.NoError(t, s.enforces(8001))
}

func TestAnEmptiedManifestStaysInForceUntilItIsDeleted(t *testing.T) {
	s := newSite(t)
	file := s.node.ManifestDir + "/p.yaml"
	write(t, file, policy(8001))
	s.agrees("the whole file", 8001)
	for _, c := range []struct{ text, want string }{
		{"error: You must be logged in to the server\n", "the file no longer holds Kubernetes objects"},
		{" \n", "the file is empty"},
		{"", "the file is empty"},
	} {
		write(t, file, c.text)
		// The status waits for any removal that is under way.
		if problems := s.problems(); !strings.Contains(problems, file+": "+c.want) {
			t.Errorf("%q: the daemon says %q, want %s", c.text, problems, c.want)
		}
		must.NoError(t, s.enforces(8001))
	}
	open := lab.Allow(s.other, s.server, lab.TCP(8000))
	must.NoError(t, os.Remove(file))
	s.node.Status()
	must.NoError(t, lab.Verify(open))

	write(t, file, policy(8002))
	s.agrees("the restored file", 8002)
	write(t, file, "null\n")
	s.restartIsBlockedBy(file, "the file no longer holds Kubernetes objects")
	write(t, file, "")
	s.restartIsBlockedBy(file, "the file is empty")
	must.NoError(t, s.enforces(8002))
	must.NoError(t, os.Remove(file))
	must.Eventually(t, func() error { return lab.Verify(open) })
}

// restartIsBlockedBy checks that a new daemon names the file in its status, and fails ADD with the cause.
func (s *site) restartIsBlockedBy(file, cause string) {
	t := s.t
	// A new daemon cannot know what the file would forbid a new pod.
	s.node.Stop()
	s.node.Launch()
	must.Eventually(t, func() error {
		if out := s.node.Ctl("status"); out.Code != 1 || !strings.Contains(out.Stdout, file) {
			return fmt.Errorf("the status does not blame %s: %s", file, out)
		}
		return nil
	})
	s.node.Chain[len(s.node.Chain)-1]["timeout"] = "2s"
	if err := s.node.NewPod(lab.Spec("late", "app=server")).Add(); err == nil || !strings.Contains(err.Error(), file+": "+cause) {
		t.Errorf("ADD gives %v, want %s", err, cause)
	}
}
