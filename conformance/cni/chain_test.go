package cni_test

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
	"github.com/latch-policy/latch/internal/nldump"
	"github.com/latch-policy/latch/internal/settings"
)

// eachPlace runs a test behind each primary, with latch before and after another plugin.
func eachPlace(t *testing.T, other lab.Plugin, flags []string, test func(*testing.T, *rig)) {
	t.Parallel()
	for name, primary := range primaries {
		for place, index := range map[string]int{"latch last": 1, "latch first": 2} {
			t.Run(name+", "+place, func(t *testing.T) {
				r := newRig(t, lab.NodeConfig{Primary: primary, Flags: flags})
				r.Chain = slices.Insert(r.Chain, index, other)
				test(t, r)
			})
		}
	}
}

var portmap = lab.Plugin{"type": "portmap", "capabilities": lab.Plugin{"portMappings": true}}

func TestBesidePortmap(t *testing.T) {
	eachPlace(t, portmap, nil, func(t *testing.T, r *rig) {
		pod := r.AddPod(lab.PodSpec{Name: "web"})
		r.expectEnforced(pod)
		must.NoError(t, pod.Check())
		must.NoError(t, pod.Del())
		r.expectEndpoints()
	})
}

func TestBesideBandwidth(t *testing.T)           { besideBandwidth(t) }
func TestBesideBandwidthWithClsact(t *testing.T) { besideBandwidth(t, "--tc-hook=clsact") }

func besideBandwidth(t *testing.T, flags ...string) {
	bandwidth := lab.Plugin{
		"type": "bandwidth", "ingressRate": 80_000_000, "ingressBurst": 8_000_000, "egressRate": 80_000_000, "egressBurst": 8_000_000,
	}
	eachPlace(t, bandwidth, flags, func(t *testing.T, r *rig) {
		pod := r.NewPod(lab.PodSpec{Name: "web"})
		err := pod.Add()
		if r.Chain[1]["type"] == "latch" && r.Status().TCHook == "clsact" {
			// The shaper insists on adding a qdisc where clsact already is. No pod starts, so none is unenforced.
			expectError(t, err, types.ErrInternal, "ingress qdisc")
			must.NoError(t, pod.Del())
			r.expectEndpoints()
			return
		}
		must.NoError(t, err)
		r.expectEnforced(pod)
		must.NoError(t, pod.Check())

		// The shaper works by turning the pod's packets through an ifb device.
		const echoes = 20
		before := r.shapedPackets()
		held := lab.Hold(t, pod, r.outside, lab.IPv4, open)
		for range echoes {
			must.NoError(t, held.Alive())
		}
		if shaped := r.shapedPackets() - before; shaped < echoes {
			t.Errorf("the shaper saw %d packets of %d echoes", shaped, echoes)
		}
		must.NoError(t, pod.Del())
		r.expectEndpoints()
	})
}

func (r *rig) shapedPackets() (packets uint64) {
	r.t.Helper()
	must.NoError(r.t, r.Do(func() error {
		links, err := nldump.Whole(netlink.LinkList)
		for _, link := range links {
			if link.Type() == "ifb" {
				packets += link.Attrs().Statistics.RxPackets
			}
		}
		return err
	}))
	return packets
}

func TestAsADropIn(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	entry, err := json.Marshal(r.entry())
	must.NoError(t, err)
	r.Chain = r.Chain[:1]
	conflist, err := r.Conflist()
	must.NoError(t, err)
	must.NoError(t, os.Mkdir(filepath.Join(r.Dir, lab.NetworkName), 0o700))
	must.NoError(t, os.WriteFile(filepath.Join(r.Dir, lab.NetworkName, "latch.conf"), entry, 0o600))
	must.NoError(t, os.WriteFile(filepath.Join(r.Dir, "10-lab.conflist"), conflist, 0o600))
	list, err := libcni.LoadNetworkConf(r.Dir, lab.NetworkName)
	must.NoError(t, err)

	pod := r.NewPod(lab.PodSpec{Name: "web"})
	must.NoError(t, r.CNI(func(cni *libcni.CNIConfig, _ *libcni.NetworkConfigList) error {
		_, err := cni.AddNetworkList(context.Background(), list, pod.Runtime)
		return err
	}))
	r.expectEndpoints("web")

	// Some runtimes leave drop-ins out of DEL.
	must.NoError(t, pod.Del())
	r.awaitNoEndpoints()
}

func TestStatusOutlastsARestartButNotAnOutage(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	age := func(by time.Duration) {
		then := time.Now().Add(-by)
		must.NoError(t, os.Chtimes(settings.LastReadyFile(r.RunDir), then, then))
	}
	must.NoError(t, r.status())
	r.Stop()
	must.NoError(t, r.status())
	age(4 * time.Minute)
	must.NoError(t, r.status())
	age(6 * time.Minute)
	expectError(t, r.status(), codeNotAvailable, "latchd")

	r.Start()
	must.NoError(t, r.status())
	r.Kill()
	must.NoError(t, r.status())
}
