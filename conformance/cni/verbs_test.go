package cni_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestEveryVerbInEveryVersion(t *testing.T) {
	t.Parallel()
	for name, primary := range primaries {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, lab.NodeConfig{Primary: primary})
			for _, version := range versions {
				t.Log("CNI", version)
				r.CNIVersion = version
				must.NoError(t, r.CNI(func(cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
					_, err := cni.ValidateNetworkList(context.Background(), list)
					return err
				}))
				must.NoError(t, r.status())

				pod := r.NewPod(lab.PodSpec{Name: "web"})
				must.NoError(t, pod.Add())
				if pod.Result.Version() != version || len(pod.Addrs) != 2 {
					t.Errorf("ADD returned version %s and addresses %v", pod.Result.Version(), pod.Addrs)
				}
				r.expectEnforced(pod)
				if version >= "0.4.0" {
					must.NoError(t, pod.Check())
				} else {
					expectError(t, r.alone("CHECK", pod), types.ErrIncompatibleCNIVersion)
				}
				if version >= "1.1.0" {
					must.NoError(t, r.collect(pod))
				} else {
					expectError(t, r.alone("GC", nil), types.ErrIncompatibleCNIVersion)
					expectError(t, r.alone("STATUS", nil), types.ErrIncompatibleCNIVersion)
				}
				r.expectEndpoints("web")
				must.NoError(t, pod.Del())
				r.expectEndpoints()
			}
		})
	}
}

func TestVersionsAreReportedAndOthersRefused(t *testing.T) {
	r := newRig(t, lab.NodeConfig{NoDaemon: true})
	must.NoError(t, r.CNI(func(cni *libcni.CNIConfig, _ *libcni.NetworkConfigList) error {
		info, err := cni.GetVersionInfo(context.Background(), "latch")
		if err == nil && !slices.Equal(info.SupportedVersions(), versions) {
			t.Errorf("VERSION lists %v, want %v", info.SupportedVersions(), versions)
		}
		return err
	}))
	if out := r.Exec(lab.Build(t, lab.Latch), "--version"); out.Code != 0 || !strings.HasPrefix(out.Stdout, "latch ") {
		t.Errorf("--version: %s", out)
	}
	pod := r.wired("web")
	for _, r.CNIVersion = range []string{"", "0.2.0", "1.2.0"} {
		expectError(t, r.alone("ADD", pod), types.ErrIncompatibleCNIVersion)
		must.NoError(t, r.alone("DEL", pod))
	}
}

func TestEndpointDescribesTheSandbox(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	pod := r.AddPod(lab.PodSpec{Name: "web"})
	want := []lab.Endpoint{{
		Namespace: "default", Name: "web", UID: string(pod.Object.UID), ContainerID: pod.Runtime.ContainerID,
		Addresses: pod.Addrs, Interfaces: []string{pod.HostVeth().Attrs().Name}, IngressIsolated: true, EgressIsolated: true,
	}}
	if got := r.Endpoints(); fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("endpoints = %+v, want %+v", got, want)
	}
}

func TestPrevResultPassesOnUnchanged(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	pod := r.wired("web")
	// Nothing here names the real veth, and the first interface is where some primaries keep their own data.
	const body = `"interfaces":[{"name":"dummy0","mac":"7","sandbox":"2","vendor":{"big":12345678901234567890}}],` +
		`"ips":[{"version":"4","address":"192.0.2.9/32"}],"dns":{},"future":[1.50,null]`
	add := func(prevResult string) string {
		t.Helper()
		out, err := r.invoke("ADD", pod, r.config(pod, lab.Plugin{"prevResult": json.RawMessage(prevResult)}))
		must.NoError(t, err)
		return out
	}
	for _, r.CNIVersion = range versions {
		prevResult := fmt.Sprintf(`{"cniVersion":%q,%s}`, r.CNIVersion, body)
		if got := add(prevResult); got != prevResult {
			t.Errorf("ADD printed %s, want %s", got, prevResult)
		}
	}
	r.expectEnforced(pod)

	if got := add("{" + body + "}"); !strings.Contains(got, `"cniVersion":"1.1.0"`) || !strings.Contains(got, `"future":[1.50,null]`) {
		t.Errorf("a prevResult without a version became %s", got)
	}
	if got := add(`{"cniVersion":"0.3.1",` + body + "}"); !strings.Contains(got, `"cniVersion":"1.1.0"`) || !strings.Contains(got, "192.0.2.9/32") {
		t.Errorf("a prevResult of an older version became %s", got)
	}
}

func TestRepeatedAndOutOfOrderCalls(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	pod := r.wired("web")
	must.NoError(t, r.alone("DEL", pod))
	expectError(t, r.alone("CHECK", pod), codeDaemonFailed, "attachment not known")

	must.NoError(t, r.alone("ADD", pod))
	held := lab.Hold(t, r.outside, pod, lab.IPv4, open)
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			if err := r.alone("ADD", pod); err != nil {
				t.Errorf("repeated ADD: %v", err)
			}
		})
	}
	wg.Wait()
	must.NoError(t, r.alone("CHECK", pod))
	must.NoError(t, held.Alive())
	r.expectEndpoints("web")

	must.NoError(t, r.alone("DEL", pod, "CNI_CONTAINERID=another"))
	must.NoError(t, r.alone("DEL", pod, "CNI_IFNAME=net1"))
	r.expectEnforced(pod)

	for range 2 {
		must.NoError(t, r.alone("DEL", pod))
		r.expectEndpoints()
	}
	expectError(t, r.alone("CHECK", pod), codeDaemonFailed, "attachment not known")
	must.NoError(t, r.alone("ADD", pod))
	r.expectEnforced(pod)
}

func TestLateDelOfAnOldSandboxSparesTheNewOne(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	old := r.AddPod(lab.PodSpec{Name: "web"})
	fresh, err := r.NewSandbox(lab.PodSpec{Name: "web"})
	must.NoError(t, err)
	fresh.Runtime.Args = old.Runtime.Args
	must.NoError(t, fresh.Add())
	r.expectEnforced(old)
	must.NoError(t, old.Del())
	r.expectEndpoints("web")
	r.expectEnforced(fresh)
}

func TestDelNeedsNeitherNamespaceNorPrevResult(t *testing.T) {
	r := newRig(t, lab.NodeConfig{Flags: []string{"--check-interval=1h"}})
	pod := r.AddPod(lab.PodSpec{Name: "unnamed"})
	_, err := r.invoke("DEL", pod, r.config(nil, nil), "CNI_NETNS=", "CNI_ARGS=")
	must.NoError(t, err)
	r.expectEndpoints()
	must.NoError(t, pod.Delete())

	pod = r.AddPod(lab.PodSpec{Name: "gone"})
	pod.Destroy()
	must.NoError(t, pod.Del())
	r.expectEndpoints()
}

func TestAddRefusesUnusableParameters(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	pod := r.wired("web")
	notNamespace := r.Dir + "/plain"
	must.NoError(t, os.WriteFile(notNamespace, nil, 0o600))

	expectError(t, r.alone("ADD", pod, "CNI_NETNS="), types.ErrInvalidEnvironmentVariables, "CNI_NETNS")
	expectError(t, r.alone("ADD", pod, "CNI_NETNS="+r.Dir+"/none"), types.ErrInvalidEnvironmentVariables, "CNI_NETNS", r.Dir+"/none")
	expectError(t, r.alone("ADD", pod, "CNI_NETNS="+notNamespace), types.ErrInvalidEnvironmentVariables, "CNI_NETNS", notNamespace)
	expectError(t, r.alone("ADD", pod, "CNI_NETNS="+r.NetNS), codeUnenforced, r.NetNS)
	expectError(t, r.alone("ADD", pod, "CNI_ARGS="), types.ErrInvalidEnvironmentVariables, "K8S_POD_NAME")
	_, err := r.invoke("ADD", pod, r.config(nil, nil))
	expectError(t, err, types.ErrInvalidNetworkConfig, "prevResult")
	_, err = r.invoke("ADD", pod, r.config(nil, lab.Plugin{"prevResult": lab.Plugin{"ips": "none"}}))
	expectError(t, err, types.ErrDecodingFailure, "prevResult")
	_, err = r.invoke("ADD", pod, []byte("{"))
	expectError(t, err, types.ErrDecodingFailure)
	r.expectEndpoints()

	// Not every runtime gives a UID or IgnoreUnknown, and some give more.
	must.NoError(t, r.alone("ADD", pod, "CNI_ARGS=K8S_POD_NAME=web;OTHER=a=b;K8S_POD_NAMESPACE=default"))
	r.expectEnforced(pod)
}

func TestAddRefusesAnInterfaceItCannotEnforceOn(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	result := r.wired("other").Result
	for name, makeEth0 := range map[string]func(*lab.Pod) error{
		"not-a-veth": func(pod *lab.Pod) error {
			return pod.Do(func() error { return netlink.LinkAdd(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "eth0"}}) })
		},
		"past-the-node": func(pod *lab.Pod) error { return lab.Veth(pod, "eth0", r.lab.NewHost("elsewhere"), "eth0") },
	} {
		pod := r.NewPod(lab.PodSpec{Name: name})
		pod.Result = result
		must.NoError(t, makeEth0(pod))
		expectError(t, r.alone("ADD", pod), codeUnenforced, "eth0", "cannot be enforced")
		must.NoError(t, r.alone("DEL", pod))
	}
	r.expectEndpoints()
}

func attachments(pods ...*lab.Pod) []types.GCAttachment {
	var list []types.GCAttachment
	for _, pod := range pods {
		list = append(list, types.GCAttachment{ContainerID: pod.Runtime.ContainerID, IfName: pod.Runtime.IfName})
	}
	return list
}

// collect runs the chain's GC.
func (r *rig) collect(keep ...*lab.Pod) error {
	return r.CNI(func(cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.GCNetworkList(context.Background(), list, &libcni.GCArgs{ValidAttachments: attachments(keep...)})
	})
}

func TestGCForgetsWhatIsNotListed(t *testing.T) {
	r := newRig(t, lab.NodeConfig{Flags: []string{"--check-interval=1h"}})
	a, b, c := r.wired("a"), r.wired("b"), r.wired("c")
	for _, pod := range []*lab.Pod{a, b, c} {
		must.NoError(t, r.alone("ADD", pod))
	}
	gc := func(keys lab.Plugin) {
		t.Helper()
		_, err := r.invoke("GC", nil, r.config(nil, keys))
		must.NoError(t, err)
	}

	gc(lab.Plugin{"name": "another-network"})
	r.expectEndpoints("a", "b", "c")

	// Without its cache, libcni sends no DEL of its own first.
	must.NoError(t, os.RemoveAll(r.Dir+"/cni-cache"))
	must.NoError(t, r.collect(a, b))
	r.expectEndpoints("a", "b")

	wrongInterface := types.GCAttachment{ContainerID: b.Runtime.ContainerID, IfName: "net1"}
	gc(lab.Plugin{"cni.dev/attachments": append(attachments(a), wrongInterface)})
	r.expectEndpoints("a")
	r.expectEnforced(a)

	gc(nil)
	r.expectEndpoints()
}

// CRI-O checks every sandbox when it starts, those older than Latch too.
func TestCheckFindsAnAdoptedPodByItsNamespace(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	pod := r.wired("web")
	must.NoError(t, pod.Publish())
	must.Eventually(t, func() error { return r.alone("CHECK", pod) })
	r.expectEnforced(pod)
	expectError(t, r.alone("CHECK", pod, "CNI_IFNAME=net1"), codeDaemonFailed, "attachment not known")
}

func TestVersionAnswersInTheCallersVersion(t *testing.T) {
	r := newRig(t, lab.NodeConfig{NoDaemon: true})
	for input, want := range map[string]string{`{"cniVersion": "0.4.0"}`: "0.4.0", "": "1.1.0"} {
		if out, err := r.invoke("VERSION", nil, []byte(input)); err != nil || !strings.HasPrefix(out, `{"cniVersion":"`+want+`"`) {
			t.Errorf("VERSION with the input %q: %s, %v", input, out, err)
		}
	}
}
