package cni_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestMalformedEntryIsNamed(t *testing.T) {
	r := newRig(t, lab.NodeConfig{NoDaemon: true})
	pod := r.wired("web")
	// These sort first, and are not the file at fault.
	must.NoError(t, os.WriteFile(r.Dir+"/00-junk.conflist", []byte("{"), 0o600))
	must.NoError(t, os.WriteFile(r.Dir+"/05-other.conflist", []byte(`{"name":"other","plugins":[{"type":"latch","timeout":1}]}`), 0o600))
	file := r.Dir + "/10-lab.conflist"

	for _, bad := range []struct {
		key   string
		value any
		hint  string
	}{
		{"rundir", r.RunDir, `"runDir"`},
		{"timeuot", "5s", `"5s"`},
		{"runDir", "run/latch", "absolute"},
		{"runDir", "", "absolute"},
		{"runDir", 7, "absolute"},
		{"runDir", nil, "absolute"},
		{"runDir", r.Dir + "/" + strings.Repeat("x", 100), "too long"},
		{"timeout", 10, "duration"},
		{"timeout", "soon", "duration"},
		{"timeout", "0s", `"1s"`},
		{"timeout", "1h", `"2m"`},
	} {
		r.Chain[1] = r.LatchPlugin()
		r.entry()[bad.key] = bad.value
		conflist, err := r.Conflist()
		must.NoError(t, err)
		must.NoError(t, os.WriteFile(file, conflist, 0o600))
		code := types.ErrUnsupportedField
		if bad.key == "runDir" || bad.key == "timeout" {
			code = types.ErrInvalidNetworkConfig
		}
		for _, verb := range []string{"ADD", "CHECK", "GC", "STATUS"} {
			expectError(t, r.alone(verb, pod), code,
				file, `network "lab"`, `entry "latch"`, `field "`+bad.key+`"`, bad.hint)
		}
		must.NoError(t, r.alone("DEL", pod))
	}
}

func TestMalformedDropInIsNamed(t *testing.T) {
	r := newRig(t, lab.NodeConfig{NoDaemon: true})
	r.entry()["verbose"] = true
	expectError(t, r.alone("STATUS", nil), types.ErrUnsupportedField, `network "lab", entry "latch": field "verbose" is unknown`)

	file := filepath.Join(r.Dir, lab.NetworkName, "latch.conf")
	must.NoError(t, os.Mkdir(filepath.Dir(file), 0o700))
	must.NoError(t, os.WriteFile(file, []byte(`{"type":"latch","verbose":true}`), 0o600))
	expectError(t, r.alone("STATUS", nil), types.ErrUnsupportedField, file+": ")
}

func TestARepeatedKeyIsRefusedUnlessLibcniHidesIt(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	entry := fmt.Sprintf(`"type": "latch", "runDir": %q, "runDir": %q`, r.Dir+"/nowhere", r.RunDir)
	_, err := r.invoke("STATUS", nil, []byte(`{"cniVersion": "1.1.0", "name": "lab", `+entry+`}`))
	expectError(t, err, types.ErrInvalidNetworkConfig, `field "runDir" is given twice`)

	list, err := libcni.NetworkConfFromBytes([]byte(`{"cniVersion": "1.1.0", "name": "lab", "plugins": [{` + entry + `}]}`))
	must.NoError(t, err)
	must.NoError(t, r.CNI(func(cni *libcni.CNIConfig, _ *libcni.NetworkConfigList) error {
		return cni.GetStatusNetworkList(t.Context(), list)
	}))
}

func TestPodsStopAfterTheEntryIsBroken(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	pod := r.AddPod(lab.PodSpec{Name: "web"})
	r.entry()["timeout"] = "never"
	r.expectEnforced(pod)
	_, err := r.invoke("DEL", pod, []byte("not JSON"))
	must.NoError(t, err)
	must.NoError(t, pod.Del())
	r.awaitNoEndpoints()
}

func TestKeysThatRuntimesAddAreAccepted(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	pod := r.wired("web")
	_, err := r.invoke("ADD", pod, r.config(pod, lab.Plugin{
		"capabilities":   lab.Plugin{"portMappings": true},
		"runtimeConfig":  lab.Plugin{"io.kubernetes.cri.pod-annotations": lab.Plugin{"a": "b"}},
		"args":           lab.Plugin{"cni": lab.Plugin{"labels": []string{}}},
		"ipam":           lab.Plugin{},
		"dns":            lab.Plugin{},
		"cni.dev/future": 1,
	}))
	must.NoError(t, err)
	r.expectEndpoints("web")
}
