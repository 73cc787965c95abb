package chain

import (
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/internal/must"
)

// listOfKinds returns a conflist with plugins of those types.
func listOfKinds(kinds string) string {
	return `{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"` + strings.ReplaceAll(kinds, " ", `"},{"type":"`) + `"}]}`
}

func nodeWithoutDropIn(t *testing.T, files map[string]string) Node {
	t.Helper()
	n := newNode(t, files)
	n.DropIn = false
	return n
}

// settle installs, and wants a second install to change nothing.
func settle(t *testing.T, n Node, wantLoaded string) {
	t.Helper()
	must.NoError(t, errors.Join(n.Install(), n.Check()))
	before := tree(t, n.ConfDir)
	must.NoError(t, n.Install())
	if after := tree(t, n.ConfDir); !maps.Equal(after, before) {
		t.Errorf("a second install turns\n%q\ninto\n%q", before, after)
	}
	expectLoaded(t, n, wantLoaded)
}

func expectLoaded(t *testing.T, n Node, want string) {
	t.Helper()
	if got := loaded(t, n); got != want {
		t.Errorf("a runtime loads %q, want %q", got, want)
	}
}

func expectFiles(t *testing.T, n Node, want string) {
	t.Helper()
	if got := strings.ReplaceAll(strings.Join(must.Get(list(n.ConfDir)), " "), n.ConfDir+"/", ""); got != want {
		t.Errorf("the files are %q, want %q", got, want)
	}
}

func expectRemoved(t *testing.T, n Node) {
	t.Helper()
	must.NoError(t, errors.Join(n.Unchain(), n.RemoveBinary()))
	for path, text := range tree(t, n.ConfDir) {
		if strings.Contains(filepath.Base(path)+text, pluginName) {
			t.Errorf("%s still names Latch: %s", path, text)
		}
	}
}

// asIstio decodes a list, drops Istio's entry, appends it again if join is set, and encodes the list.
func asIstio(t *testing.T, from, to string, join bool) {
	t.Helper()
	var fields map[string]any
	must.NoError(t, json.Unmarshal([]byte(content(t, from)), &fields))
	plugins := slices.DeleteFunc(fields["plugins"].([]any), func(p any) bool { return p.(map[string]any)["type"] == "istio-cni" })
	if join {
		plugins = append(plugins, map[string]string{"type": "istio-cni"})
	}
	fields["plugins"] = plugins
	write(t, to, string(must.Get(json.MarshalIndent(fields, "", "  "))))
}

func TestNoRewriteUnchains(t *testing.T) {
	for name, rewrite := range rewrites {
		t.Run(name, func(t *testing.T) {
			n := nodeWithoutDropIn(t, map[string]string{"10-a.conflist": listOfKinds("ptp portmap")})
			settle(t, n, "ptp portmap latch")
			must.NoError(t, rewrite(n.ConfDir+"/10-a.conflist", listOfKinds("bridge")))
			expectLoaded(t, n, "ptp portmap latch")
			if n.Check() == nil {
				t.Error("Check passes with an outdated copy")
			}
			settle(t, n, "bridge latch")
		})
	}
}

func TestCopyStaysFirstWhileThePrimarysFileIsAway(t *testing.T) {
	n := nodeWithoutDropIn(t, map[string]string{"10-a.conflist": listOfKinds("ptp")})
	settle(t, n, "ptp latch")
	must.NoError(t, os.Remove(n.ConfDir+"/10-a.conflist"))
	if err := n.Install(); !errors.Is(err, ErrNoNetwork) {
		t.Errorf("got %v, want ErrNoNetwork", err)
	}
	expectLoaded(t, n, "ptp latch")

	write(t, n.ConfDir+"/90-b.conf", lone)
	settle(t, n, "bridge latch")
	write(t, n.ConfDir+"/10-a.conflist", listOfKinds("ptp"))
	expectLoaded(t, n, "bridge latch")
	settle(t, n, "ptp latch")

	// A new primary does not displace the copy either, unless its name is unusually early.
	write(t, n.ConfDir+"/05-c.conflist", listOfKinds("calico"))
	expectLoaded(t, n, "ptp latch")
	settle(t, n, "calico latch")
	write(t, n.ConfDir+"/01-d.conflist", listOfKinds("flannel"))
	settle(t, n, "flannel latch")
	expectFiles(t, n, "01-d.by-latch.conflist 01-d.conflist 05-c.conflist 10-a.conflist 90-b.conf")
	expectRemoved(t, n)
}

func TestCopyHasTheEntrysSettingsAndIsRepaired(t *testing.T) {
	n := nodeWithoutDropIn(t, map[string]string{"10-a.conflist": version(0)})
	path := n.ConfDir + "/" + earlyCopy
	settle(t, n, "ptp latch")
	write(t, n.ConfDir+"/10-a.conflist", strings.Replace(chainedVersion(0), `"latch"`, `"latch","timeout":"5s"`, 1))
	settle(t, n, "ptp latch")
	if got := content(t, path); !strings.Contains(got, `"timeout":"5s"`) {
		t.Errorf("the copy is %s", got)
	}
	for _, broken := range []string{"{", version(7), listOfKinds("latch")} {
		write(t, path, broken)
		settle(t, n, "ptp latch")
	}
}

func TestOthersEntriesInTheCopySurvive(t *testing.T) {
	for name, texts := range map[string][2]string{
		"10-a.conflist": {listOfKinds("bridge portmap"), listOfKinds("ptp")},
		"10-a.conf":     {lone, strings.Replace(lone, "bridge", "ptp", 1)},
	} {
		t.Run(name, func(t *testing.T) {
			n := nodeWithoutDropIn(t, map[string]string{name: texts[0]})
			path := n.ConfDir + "/" + earlyCopy
			must.NoError(t, n.Install())
			asIstio(t, path, path, true)
			joined := content(t, path)
			must.NoError(t, errors.Join(n.Check(), n.Install()))
			if got := content(t, path); got != joined {
				t.Errorf("Istio's edit became %s", got)
			}
			write(t, n.ConfDir+"/"+name, texts[1])
			settle(t, n, "ptp istio-cni latch")
			expectRemoved(t, n)
			if isList(name) {
				expectLoaded(t, n, "ptp istio-cni")
			}
		})
	}
}

// Istio follows the first file, so it leaves only the copy when it deletes its binary.
func TestAnEntryThatItsOwnerRemovedStaysOut(t *testing.T) {
	n := nodeWithoutDropIn(t, map[string]string{"10-a.conflist": listOfKinds("ptp istio-cni")})
	path := n.ConfDir + "/" + earlyCopy
	settle(t, n, "ptp istio-cni latch")
	asIstio(t, path, path, false)
	settle(t, n, "ptp latch")
	expectRemoved(t, n)
	expectLoaded(t, n, "ptp")
}

func TestIstiosOwnFileIsChainedButNotCopied(t *testing.T) {
	for _, name := range []string{"02-istio-cni.conflist", "02-mesh.conflist"} {
		n := nodeWithoutDropIn(t, map[string]string{"10-a.conflist": listOfKinds("ptp")})
		owned := n.ConfDir + "/" + name
		asIstio(t, n.ConfDir+"/10-a.conflist", owned, true)
		settle(t, n, "ptp istio-cni latch")

		// At each start, Istio copies the second file.
		for _, kind := range []string{"bridge", "calico"} {
			write(t, n.ConfDir+"/10-a.conflist", listOfKinds(kind))
			must.NoError(t, n.Install())
			asIstio(t, must.Get(n.confFiles())[1], owned, true)
			settle(t, n, kind+" latch istio-cni")
			expectFiles(t, n, name+" "+earlyCopy+" 10-a.conflist")
		}
		expectRemoved(t, n)
		expectLoaded(t, n, "calico istio-cni")
	}
}

func TestUnsupportedPrimaryKeepsStartingPods(t *testing.T) {
	for _, kinds := range []string{"cilium-cni", "aws-cni cilium-cni", "macvlan portmap", "antrea portmap"} {
		// The node starts with another primary, and the file with an entry from an earlier release.
		n := newNode(t, map[string]string{"10-a.conflist": version(0)})
		must.NoError(t, n.Install())
		write(t, n.ConfDir+"/10-a.conflist", listOfKinds(kinds+" latch"))
		for _, err := range []error{n.Install(), n.Check()} {
			if err == nil || !strings.Contains(err.Error(), "10-a.conflist: Latch is not chained and cannot enforce") {
				t.Errorf("%s: got %v", kinds, err)
			}
		}
		expectLoaded(t, n, kinds)
		expectFiles(t, n, "10-a.conflist")
	}
}

func TestEntryFollowsAShaperThatJoinsTheCopy(t *testing.T) {
	n := nodeWithoutDropIn(t, map[string]string{"10-a.conflist": listOfKinds("ptp")})
	path := n.ConfDir + "/" + earlyCopy
	must.NoError(t, n.Install())
	write(t, path, strings.TrimSuffix(content(t, path), "]}")+`,{"type":"bandwidth"}]}`)
	settle(t, n, "ptp bandwidth latch")
}
