package chain

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/latch-policy/latch/internal/must"
)

// multusFile returns what Multus writes for the default network in the file at path.
func multusFile(t *testing.T, name string, thick bool, path string) string {
	t.Helper()
	keys := `"type":"multus","delegates":[` + content(t, path) + `]`
	if thick {
		keys = `"type":"multus-shim","clusterNetwork":"/host/etc/cni/net.d/` + filepath.Base(path) + `"`
	}
	if isList(name) {
		keys = `"plugins":[{` + keys + `}]`
	}
	return `{"cniVersion":"1.0.0","name":"multus-cni-network",` + keys + "}"
}

func TestMultusFileStaysAsItIsAndARestartIsAskedFor(t *testing.T) {
	for _, c := range []struct {
		name  string
		thick bool
	}{{"00-multus.conf", false}, {"00-multus.conflist", false}, {"00-multus.conf", true}} {
		n := newNode(t, map[string]string{"10-a.conflist": version(1)})
		theirs, source, path := n.ConfDir+"/"+c.name, n.ConfDir+"/10-a.conflist", n.ConfDir+"/"+earlyCopy
		expect := func(step string, restart bool) {
			t.Helper()
			before := content(t, theirs)
			for _, err := range []error{n.Install(), n.Check()} {
				if restart && !errors.Is(err, ErrRestartMultus) || !restart && err != nil {
					t.Errorf("%+v, %s: got %v", c, step, err)
				}
			}
			if now := content(t, theirs); now != before {
				t.Errorf("%+v, %s: Multus's file became %s", c, step, now)
			}
			expectFiles(t, n, c.name+" "+earlyCopy+" 10-a.conflist "+networkName([]byte(version(1))))
		}
		write(t, theirs, multusFile(t, c.name, c.thick, source))
		expect("Multus came first", !c.thick)
		write(t, theirs, multusFile(t, c.name, c.thick, path))
		expect("after its restart", false)
		write(t, source, version(2))
		expect("after the primary's change", !c.thick)
		write(t, theirs, multusFile(t, c.name, c.thick, path))
		expect("after another restart", false)

		expectRemoved(t, n)
		if got, want := content(t, theirs), multusFile(t, c.name, c.thick, source); got != want {
			t.Errorf("%+v: got %s, want %s", c, got, want)
		}
	}
}

func TestMultusWithADefaultNetworkThatLacksLatchIsNotReady(t *testing.T) {
	for _, network := range []string{"/etc/cni/net.d/10-a.conf", "/etc/cni/net.d/20-b.conflist", "a-definition"} {
		theirs := `{"cniVersion":"1.0.0","name":"m","type":"multus-shim","clusterNetwork":"` + network + `"}`
		n := newNode(t, map[string]string{"00-multus.conf": theirs, "10-a.conf": lone, "20-b.conflist": flannel})
		for _, err := range []error{n.Install(), n.Check()} {
			if !errors.Is(err, ErrRestartMultus) {
				t.Errorf("%s: got %v", network, err)
			}
		}
	}
}

func TestTheLastReleasesEntryBehindMultusStaysUntilRemoval(t *testing.T) {
	theirs := strings.Replace(listOfKinds("multus latch"), `"multus"`, `"multus","delegates":[`+listOfKinds("ptp")+`]`, 1)
	n := nodeWithoutDropIn(t, map[string]string{"00-multus.conflist": theirs, "10-a.conflist": listOfKinds("ptp")})
	settle(t, n, "multus latch")
	expectRemoved(t, n)
}

func TestMultusBeforeAnUnsupportedPrimaryIsNotChained(t *testing.T) {
	n := newNode(t, map[string]string{"05-cilium.conflist": listOfKinds("cilium-cni")})
	write(t, n.ConfDir+"/00-multus.conf", multusFile(t, "00-multus.conf", true, n.ConfDir+"/05-cilium.conflist"))
	if err := n.Install(); err == nil || !strings.Contains(err.Error(), `"cilium-cni"`) || errors.Is(err, ErrRestartMultus) {
		t.Errorf("got %v", err)
	}
	expectFiles(t, n, "00-multus.conf 05-cilium.conflist")
}

func TestTheCopyBehindMultusStaysWhileThePrimarysFileIsAway(t *testing.T) {
	n := nodeWithoutDropIn(t, map[string]string{"10-a.conflist": version(1)})
	must.NoError(t, n.Install())
	write(t, n.ConfDir+"/00-multus.conf", multusFile(t, "00-multus.conf", true, n.ConfDir+"/"+earlyCopy))
	must.NoError(t, os.Remove(n.ConfDir+"/10-a.conflist"))
	if err := n.Install(); !errors.Is(err, ErrNoNetwork) {
		t.Errorf("got %v, want ErrNoNetwork", err)
	}
	expectFiles(t, n, "00-multus.conf "+earlyCopy)
}
