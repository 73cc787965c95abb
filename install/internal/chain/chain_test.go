package chain

import (
	"encoding/json"
	"errors"
	"flag"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/google/renameio/v2"
	"pgregory.net/rapid"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/internal/must"
)

const flannel = `{
  "name": "cbr0",
  "cniVersion": "0.3.1",
  "x-budget": 18446744073709551615,
  "plugins": [
    {"type": "flannel", "ratio": 1.50, "note": "<é & \u00e9>"},
    {
      "type": "portmap",
      "capabilities": {"portMappings": true}
    }
  ]
}
`

const lone = `{"cniVersion": "1.0.0", "name": "pods", "type": "bridge", "mtu": 1400}`

// TestMain fixes the seed, unless -rapid.seed gives another.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// newNode makes a node whose configuration directory holds the files.
func newNode(t *testing.T, files map[string]string) Node {
	t.Helper()
	root := t.TempDir()
	n := Node{
		ConfDir: root + "/net.d", BinDir: root + "/bin", CacheDir: root + "/cache",
		RunDir: api.DefaultRunDir, Plugin: root + "/plugin", DropIn: true,
	}
	must.NoError(t, errors.Join(os.Mkdir(n.ConfDir, 0o755), os.Mkdir(n.BinDir, 0o755), os.WriteFile(n.Plugin, []byte("program"), 0o644)))
	for name, text := range files {
		write(t, filepath.Join(n.ConfDir, name), text)
	}
	return n
}

func write(t *testing.T, path, text string) {
	t.Helper()
	must.NoError(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)))
}

func content(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must.NoError(t, err)
	return string(text)
}

// tree describes everything under dir.
func tree(t *testing.T, dir string) map[string]string {
	t.Helper()
	files := map[string]string{}
	must.NoError(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		files[path] = info.Mode().String()
		if info.Mode().IsRegular() {
			files[path] += content(t, path)
		}
		return nil
	}))
	return files
}

// loaded returns the plugins that a runtime which reads drop-ins would run.
func loaded(t *testing.T, n Node) string {
	t.Helper()
	files, err := n.confFiles()
	must.NoError(t, err)
	network, err := libcni.NetworkConfFromFile(files[0])
	must.NoError(t, err)
	var kinds []string
	for _, p := range network.Plugins {
		kinds = append(kinds, p.Network.Type)
	}
	return strings.Join(kinds, " ")
}

func TestInstallAddsOneLineAndKeepsModeAndOwner(t *testing.T) {
	n := newNode(t, map[string]string{"10-flannel.conflist": flannel})
	file := n.ConfDir + "/10-flannel.conflist"
	must.NoError(t, errors.Join(os.Chmod(file, 0o640), os.Chown(file, 1001, 1002)))
	if n.Check() == nil {
		t.Error("Check passes before the install")
	}
	must.NoError(t, n.Install())
	must.NoError(t, n.Check())

	got, err := read(file)
	must.NoError(t, err)
	if want := strings.Replace(flannel, "    }\n  ]", "    },\n    {\"type\":\"latch\"}\n  ]", 1); string(got.text) != want {
		t.Errorf("got\n%s\nwant\n%s", got.text, want)
	}
	if owner := got.info.Sys().(*syscall.Stat_t); got.info.Mode() != 0o640 || owner.Uid != 1001 || owner.Gid != 1002 {
		t.Errorf("the mode is %v and the owner %d:%d", got.info.Mode(), owner.Uid, owner.Gid)
	}
	if got := tree(t, n.BinDir)[n.binary()]; got != "-rwxr-xr-xprogram" {
		t.Errorf("binary = %q", got)
	}

	must.NoError(t, n.Install())
	if again, err := os.Stat(file); err != nil || !os.SameFile(again, got.info) {
		t.Errorf("a second install replaced the file (error %v)", err)
	}
}

func TestOwnFilesGetTheirModesBack(t *testing.T) {
	n := newNode(t, map[string]string{"10-a.conf": lone})
	must.NoError(t, errors.Join(os.Chmod(n.ConfDir+"/10-a.conf", 0o660), n.Install()))
	for path, want := range map[string]fs.FileMode{n.binary(): 0o755, n.ConfDir + "/" + earlyCopy: 0o660, n.ConfDir + "/pods/" + dropInName: 0o644} {
		must.NoError(t, errors.Join(os.Chmod(path, 0o400), n.Install()))
		if got := must.Get(os.Stat(path)).Mode(); got != want {
			t.Errorf("%s has mode %v, want %v", path, got, want)
		}
	}
}

func TestAKilledInstallersTemporaryFilesAreNotLoadedAndAreRemoved(t *testing.T) {
	n := newNode(t, map[string]string{"10-a.conf": lone, ".10-a.conf123": "the primary's own"})
	before := tree(t, filepath.Dir(n.ConfDir))
	must.NoError(t, n.Install())
	for _, path := range []string{n.binary(), n.ConfDir + "/" + earlyCopy, n.ConfDir + "/pods/" + dropInName} {
		must.NoError(t, must.Get(renameio.TempFile(filepath.Dir(path), path)).Close())
	}
	must.NoError(t, must.Get(os.CreateTemp(n.ConfDir, tempPattern)).Close())
	if got := loaded(t, n); got != "bridge latch latch" {
		t.Errorf("a runtime loads %q", got)
	}
	must.NoError(t, errors.Join(n.Unchain(), n.RemoveBinary()))
	if after := tree(t, filepath.Dir(n.ConfDir)); !maps.Equal(after, before) {
		t.Errorf("after removal:\n%q\nwant\n%q", after, before)
	}
}

func TestRemovalRestoresEveryLayout(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		want  string
	}{
		"conflist":   {map[string]string{"10-a.conflist": flannel}, "flannel portmap latch latch"},
		"CRLF, tabs": {map[string]string{"10-a.conflist": strings.NewReplacer("\n", "\r\n", "  ", "\t").Replace(flannel)}, "flannel portmap latch latch"},
		"lone .conf": {map[string]string{"10-a.conf": lone, "10-a.conflist": flannel}, "bridge latch latch"},
		"lone .json": {map[string]string{"10-a.json": lone}, "bridge latch latch"},
		"first of several": {
			map[string]string{"00-kubeconfig": "x", "05-a.conflist.bak": "{", "10-a.conflist": flannel, "20-b.conf": lone, "99-c.conflist": "{"},
			"flannel portmap latch latch",
		},
		"others' drop-ins": {
			map[string]string{"10-a.conflist": flannel, "cbr0/50-tuning.conf": `{"type":"tuning"}`},
			"flannel portmap latch tuning latch",
		},
		"only drop-ins": {
			map[string]string{"10-a.conflist": `{"cniVersion":"1.1.0","name":"n"}`, "n/10-ptp.conf": `{"type":"ptp"}`},
			"ptp latch",
		},
		"drop-ins refused": {
			map[string]string{"10-a.conflist": `{"cniVersions":["1.0.0"],"name":"n","loadOnlyInlinedPlugins":true,"plugins":[{"type":"ptp"}]}`},
			"ptp latch",
		},
		"repeated key": {
			map[string]string{"10-a.conflist": `{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"a"}],"plugins":[{"type":"b","plugins":[]}]}`},
			"b latch latch",
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, c.files)
			before := tree(t, filepath.Dir(n.ConfDir))
			must.NoError(t, errors.Join(n.Install(), n.Install(), n.Check()))
			if got := loaded(t, n); got != c.want {
				t.Errorf("a runtime loads %q, want %q", got, c.want)
			}
			must.NoError(t, errors.Join(n.Unchain(), n.RemoveBinary(), n.Unchain(), n.RemoveBinary()))
			if after := tree(t, filepath.Dir(n.ConfDir)); !maps.Equal(after, before) {
				t.Errorf("after removal:\n%q\nwant\n%q", after, before)
			}
		})
	}
}

func TestEntryEndsUpOnceAndLast(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		space := func() string { return rapid.SampledFrom([]string{"", " ", "\n\t", "\r\n  "}).Draw(t, "space") }
		others := []string{`{"type":"ptp","n":1e3}`, `{ "type": "portmap", "s": "]},{\"type\":\"latch\"}" }`}
		ours := []string{`{"type":"latch"}`, `{"runDir": "/old", "type": "latch"}`}
		plugins := rapid.SliceOfN(rapid.SampledFrom(slices.Concat(others, ours)), 0, 5).Draw(t, "plugins")
		plugins = slices.Insert(plugins, rapid.IntRange(0, len(plugins)).Draw(t, "primary"), others[0])
		var padded []string
		for _, p := range plugins {
			padded = append(padded, space()+p+space())
		}
		text := `{"plugins"` + space() + ":" + space() + "[" + strings.Join(padded, ",") + `],"name":"n"}`
		c, err := parseConflist([]byte(text))
		must.NoError(t, err)
		chained := c.with(newEntry("/new"))

		var got struct{ Plugins []json.RawMessage }
		must.NoError(t, json.Unmarshal(chained, &got))
		want := slices.DeleteFunc(slices.Clone(plugins), func(p string) bool { return slices.Contains(ours, p) })
		wasClean := len(want) == len(plugins)
		want = append(want, `{"type":"latch","runDir":"/new"}`)
		if !slices.EqualFunc(got.Plugins, want, func(a json.RawMessage, b string) bool { return string(a) == b }) {
			t.Fatalf("got %s, want plugins %s", chained, want)
		}
		if back, err := unchained(chained); err != nil || wasClean && string(back) != text {
			t.Fatalf("unchained to %q (error %v), want %q", back, err, text)
		}
	})
}

func TestReformattedEntryIsLeftAlone(t *testing.T) {
	text := `{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"ptp"},{ "runDir": "/run/latch", "timeout": "5s", "type": "latch" }]}`
	n := newNode(t, map[string]string{"10-a.conflist": text})
	must.NoError(t, n.Install())
	if got := content(t, n.ConfDir+"/10-a.conflist"); got != text {
		t.Errorf("rewritten to %s", got)
	}
}

func TestEntryMovesOnlyWhenItMustAndKeepsItsSettings(t *testing.T) {
	const ptp, ours, mesh, shaper = `{"type":"ptp"}`, `{"type":"latch","timeout":"5s"}`, `{"type":"istio-cni"}`, `{"type":"bandwidth"}`
	list := func(plugins ...string) string {
		return `{"cniVersion":"1.0.0","name":"n","plugins":[` + strings.Join(plugins, ",") + `]}`
	}
	for text, want := range map[string]string{
		list(ptp, ours, mesh):   list(ptp, ours, mesh),
		list(ptp, ours, shaper): list(ptp, shaper, ours),
		list(ours, ptp):         list(ptp, ours),
		list(ptp, ours, ours):   list(ptp, ours),
	} {
		n := newNode(t, map[string]string{"a.conflist": text})
		must.NoError(t, errors.Join(n.Install(), n.Check()))
		if got := content(t, n.ConfDir+"/a.conflist"); got != want {
			t.Errorf("%s became %s, want %s", text, got, want)
		}
	}
}

func TestMalformedFileIsNamedAndLeftAlone(t *testing.T) {
	list := func(plugins string) string { return `{"cniVersion":"1.0.0","name":"n","plugins":` + plugins + `}` }
	for _, c := range []struct{ file, text, want string }{
		{"a.conflist", "", "the file is empty"},
		{"a.conflist", "\ufeff" + flannel, "byte order mark"},
		{"a.conflist", strings.Replace(flannel, `"0.3.1",`, `"0.3.1"`, 1), "line 4: invalid character"},
		{"a.conflist", flannel[:60], "unexpected end"},
		{"a.conflist", flannel + "{}", "line 13"},
		{"a.conflist", "[]", "want a JSON object"},
		{"a.conflist", "null", "want a JSON object"},
		{"a.conflist", list(`{}`), `"plugins": want a list`},
		{"a.conflist", list(`[]`), `"plugins": the list is empty`},
		{"a.conflist", list(`[{"type":"ptp"},7]`), "plugins[1]: want an object"},
		{"a.conflist", list(`[{"type":"ptp"},{"type":7}]`), `plugins[1]: "type": cannot be a JSON number`},
		{"a.conflist", list(`[{"mtu":1}]`), "plugins[0]: error parsing configuration: missing 'type'"},
		{"a.conflist", list(`[{"type":"latch"}]`), "no primary plugin"},
		{"a.conflist", lone, `network pods: "plugins" is missing`},
		{"a.conflist", strings.Replace(flannel, "cbr0", "../up", 1), `"name" is "../up"`},
		{"a.conflist", strings.Replace(flannel, "cbr0", `a\nb`, 1), `"name" is "a\nb"`},
		{"a.conflist", strings.Replace(flannel, "0.3.1", "0.2.0", 1), `network cbr0: "cniVersion" is "0.2.0"`},
		{"a.conf", `{"name":"n","type":"bridge"}`, `network n: "cniVersion" is ""`},
		{"a.conflist", list(`[{"type":"ptp"},{"type":"latch","timeout":30}]`), `plugins[1]: field "timeout" must be a duration`},
		{"a.conflist", list(`[{"type":"ptp"},{"type":"latch","rundir":"/run/latch"}]`), `plugins[1]: field "rundir" is unknown`},
		{"a.conflist", list(`[{"type":"ptp"},{"type":"latch","timeout":"5s","timeout":"9s"}]`), `plugins[1]: field "timeout" is given twice`},
		{"a.conflist", "{\x00}\x00", "looks like UTF-16"},
		{"a.conf", flannel, "only in a file named *.conflist"},
	} {
		n := newNode(t, map[string]string{c.file: c.text, "z.conflist": flannel})
		before := tree(t, n.ConfDir)
		err := n.Install()
		if err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), n.ConfDir+"/"+c.file) {
			t.Errorf("%s: got %v, want the file's name and %q", c.text, err, c.want)
		}
		if err := n.Check(); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: Check gives %v, want %q", c.text, err, c.want)
		}
		if after := tree(t, n.ConfDir); !maps.Equal(after, before) {
			t.Errorf("%s: the directory changed to %q", c.text, after)
		}
	}
}

func TestARunDirectoryThatThePluginWouldRefuseIsNotChained(t *testing.T) {
	n := newNode(t, map[string]string{"a.conflist": flannel})
	n.RunDir = "/" + strings.Repeat("x", 100)
	if err := n.Install(); err == nil || !strings.Contains(err.Error(), "too long") || loaded(t, n) != "flannel portmap" {
		t.Errorf("got %v, and a runtime loads %q", err, loaded(t, n))
	}
}

func TestLinkedConflistStaysALink(t *testing.T) {
	n := newNode(t, map[string]string{"store/real": flannel})
	link := n.ConfDir + "/10-a.conflist"
	must.NoError(t, errors.Join(os.Symlink("store/real", link), n.Install()))
	if _, err := os.Readlink(link); err != nil || !strings.Contains(content(t, n.ConfDir+"/store/real"), "latch") {
		t.Errorf("want the link kept (error %v) and its target chained", err)
	}
}

func TestDropInOutlastsARewrite(t *testing.T) {
	n := newNode(t, map[string]string{"10-a.conflist": flannel})
	must.NoError(t, n.Install())
	write(t, n.ConfDir+"/10-a.conflist", flannel)
	must.NoError(t, n.removeCopies())
	if got := loaded(t, n); got != "flannel portmap latch" {
		t.Errorf("a runtime loads %q", got)
	}

	n.DropIn = false
	must.NoError(t, n.Install())
	if _, err := os.Stat(n.ConfDir + "/cbr0"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the drop-in directory stays when turned off (error %v)", err)
	}
}

func TestSecondInstallerIsRefused(t *testing.T) {
	n := newNode(t, nil)
	lock, err := n.Lock()
	must.NoError(t, err)
	if _, err := n.Lock(); err == nil || !strings.Contains(err.Error(), "another latch-install") {
		t.Errorf("got %v, want a refusal", err)
	}
	must.NoError(t, lock.Close())
	lock, err = n.Lock()
	must.NoError(t, err)
	must.NoError(t, lock.Close())
}
