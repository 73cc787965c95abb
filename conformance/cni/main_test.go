// Package cni_test drives the built plugin as runtimes do, through libcni,
// and by hand where libcni would hide what is being tested.
package cni_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) { lab.Main(m) }

var (
	versions  = []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"}
	primaries = map[string]lab.Primary{"ptp": lab.PTP, "bridge": lab.Bridge}

	open, shut = lab.TCP(80), lab.TCP(81)
)

const (
	codeNotAvailable = 50
	codeUnenforced   = 100
	codeDaemonFailed = 101
)

const onlyPort80 = `
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: only-port-80}
spec:
  podSelector: {}
  ingress: [{ports: [{port: 80}]}]
  egress: [{ports: [{port: 80}]}]
`

// rig is a node whose pods may use port 80 alone, and a host to try that from.
type rig struct {
	*lab.Node
	t       *testing.T
	lab     *lab.Lab
	outside *lab.Host
}

func newRig(t *testing.T, cfg lab.NodeConfig) *rig {
	t.Parallel()
	l := lab.New(t)
	l.Write("policy.yaml", onlyPort80)
	return &rig{Node: l.AddNode(cfg), t: t, lab: l, outside: l.AddOutside("198.51.100.7", "2001:db8::7")}
}

// entry returns latch's entry in the chain.
func (r *rig) entry() lab.Plugin {
	return r.Chain[slices.IndexFunc(r.Chain, func(p lab.Plugin) bool { return p["type"] == "latch" })]
}

// wired returns a pod that the primary has set up and latch has not seen. Its
// status lists no address, so the daemon does not adopt it.
func (r *rig) wired(name string) *lab.Pod {
	r.t.Helper()
	chain := r.Chain
	defer func() { r.Chain = chain }()
	r.Chain = chain[:1]
	pod := r.NewPod(lab.PodSpec{Name: name})
	must.NoError(r.t, pod.Add())
	return pod
}

func (r *rig) expectEnforced(pod *lab.Pod) {
	r.t.Helper()
	lab.Expect(r.t,
		lab.Allow(pod, r.outside, open), lab.Deny(pod, r.outside, shut),
		lab.Allow(r.outside, pod, open), lab.Deny(r.outside, pod, shut))
}

func (r *rig) endpoints() []string {
	r.t.Helper()
	var names []string
	for _, e := range r.Endpoints() {
		names = append(names, e.Name)
	}
	return names
}

func (r *rig) expectEndpoints(want ...string) {
	r.t.Helper()
	if got := r.endpoints(); !slices.Equal(got, want) {
		r.t.Errorf("endpoints = %q, want %q", got, want)
	}
}

func (r *rig) status() error {
	return r.CNI(func(cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.GetStatusNetworkList(context.Background(), list)
	})
}

// config returns what libcni would send latch for a pod, with some keys replaced.
func (r *rig) config(pod *lab.Pod, replace lab.Plugin) []byte {
	r.t.Helper()
	conf := lab.Plugin{"cniVersion": r.CNIVersion, "name": lab.NetworkName}
	if pod != nil && pod.Result != nil {
		conf["prevResult"] = pod.Result
	}
	maps.Copy(conf, r.entry())
	maps.Copy(conf, replace)
	text, err := json.Marshal(conf)
	must.NoError(r.t, err)
	return text
}

// invoke runs latch alone. Later settings in env override those of the pod, which may be nil.
func (r *rig) invoke(verb string, pod *lab.Pod, stdin []byte, env ...string) (string, error) {
	r.t.Helper()
	cmd := exec.Command(lab.Build(r.t, lab.Latch))
	cmd.Stdin = bytes.NewReader(stdin)
	cmd.Env = []string{"CNI_COMMAND=" + verb, "CNI_PATH=" + lab.BinDir(), "NETCONFPATH=" + r.Dir}
	if pod != nil {
		var args []string
		for _, pair := range pod.Runtime.Args {
			args = append(args, pair[0]+"="+pair[1])
		}
		cmd.Env = append(cmd.Env, "CNI_CONTAINERID="+pod.Runtime.ContainerID, "CNI_NETNS="+pod.Runtime.NetNS,
			"CNI_IFNAME="+pod.Runtime.IfName, "CNI_ARGS="+strings.Join(args, ";"))
	}
	cmd.Env = append(cmd.Env, env...)
	out := r.ExecCmd(cmd)
	if out.Code == 0 {
		return out.Stdout, nil
	}
	failure := &types.Error{}
	if err := json.Unmarshal([]byte(out.Stdout), failure); err != nil {
		r.t.Fatalf("%s failed without a CNI error on stdout: %s", verb, out)
	}
	var asked, answered struct{ CNIVersion string }
	if json.Unmarshal(stdin, &asked) == nil && asked.CNIVersion != "" && (json.Unmarshal([]byte(out.Stdout), &answered) != nil || answered != asked) {
		r.t.Errorf("%s failed without the caller's cniVersion, %s: %s", verb, asked.CNIVersion, out)
	}
	return "", failure
}

// alone is invoke with the usual configuration.
func (r *rig) alone(verb string, pod *lab.Pod, env ...string) error {
	r.t.Helper()
	_, err := r.invoke(verb, pod, r.config(pod, nil), env...)
	return err
}

// expectError wants a CNI error with a code, whose text has all the words.
func expectError(t *testing.T, err error, code uint, words ...string) {
	t.Helper()
	var failure *types.Error
	if !errors.As(err, &failure) {
		t.Errorf("got %v, want CNI error %d", err, code)
		return
	}
	if failure.Code != code {
		t.Errorf("got code %d (%v), want %d", failure.Code, failure, code)
	}
	for _, word := range words {
		if !strings.Contains(failure.Error(), word) {
			t.Errorf("error %q does not mention %q", failure, word)
		}
	}
}
