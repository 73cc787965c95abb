package primaries_test

import (
	"bytes"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func (r runtime) chainWithoutDropIn(t *testing.T) {
	t.Helper()
	runInstaller(t, r.Node, "once", "--plugin", lab.Build(t, lab.Latch), "--drop-in=false")
}

// expectRetry wants a new pod to be refused for now, and to leave no lease.
func (r runtime) expectRetry(t *testing.T, list *libcni.NetworkConfigList, name, reason string) {
	t.Helper()
	leases := must.Get(filepath.Glob(r.Dir + "/ipam/*/10.*"))
	err := r.add(t, list, r.NewPod(lab.PodSpec{Name: name}))
	if failure, ok := errors.AsType[*types.Error](err); !ok || failure.Code != types.ErrTryAgainLater || !strings.Contains(err.Error(), reason) {
		t.Errorf("%s: got %v, want code 11 and %q", name, err, reason)
	}
	if now := must.Get(filepath.Glob(r.Dir + "/ipam/*/10.*")); len(now) != len(leases) {
		t.Errorf("%s: the leases were %q and are %q", name, leases, now)
	}
}

func withMTU(text []byte) []byte {
	return bytes.Replace(text, []byte(`"ipam"`), []byte(`"mtu":1300,"ipam"`), 1)
}

func expectNewMTU(t *testing.T, pod *lab.Pod) {
	t.Helper()
	must.NoError(t, pod.Link("eth0", func(link netlink.Link) error {
		if link.Attrs().MTU != 1300 {
			return errors.New("the pod has the primary's outdated MTU")
		}
		return nil
	}))
}

func TestAfterARewritePodsStartEnforcedOrWait(t *testing.T) {
	for _, name := range []string{"10-ptp.conflist", "10-ptp.conf"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t)
			r, file, text := newRuntime(t, l, name)
			l.Write("policies.yaml", policies)
			r.Start()
			r.chainWithoutDropIn(t)

			must.NoError(t, os.WriteFile(file, append(text, '\n'), 0o644))
			client, server, other := r.start(t, "client", "client"), r.start(t, "server", "server"), r.start(t, "other", "server")
			lab.Expect(t, lab.Allow(client, server, both(7000)...), lab.Deny(server, other, both(7000)...))

			must.NoError(t, os.Remove(file))
			r.expectRetry(t, r.network(t), "removed", "has removed its configuration")
			must.NoError(t, os.WriteFile(file, text[:20], 0o644))
			r.expectRetry(t, r.network(t), "half", file+" has changed")
			must.NoError(t, os.WriteFile(file, withMTU(text), 0o644))
			outdated := r.network(t)
			r.expectRetry(t, outdated, "changed", file+" has changed")
			must.NoError(t, r.stop(other))

			r.chainWithoutDropIn(t)
			r.expectRetry(t, outdated, "before-the-reload", file+" has changed")
			renewed := r.start(t, "renewed", "server")
			expectNewMTU(t, renewed)
			lab.Expect(t, lab.Allow(client, renewed, both(7000)...), lab.Deny(server, renewed, both(7000)...))
		})
	}
}

func TestANewPrimaryWithAnEarlierFileDoesNotUnchain(t *testing.T) {
	t.Parallel()
	r, _, text := newRuntime(t, lab.New(t), "10-ptp.conflist")
	r.Start()
	r.chainWithoutDropIn(t)
	earlier := r.Dir + "/net.d/05-new.conflist"
	must.NoError(t, os.WriteFile(earlier, withMTU(text), 0o644))
	r.expectRetry(t, r.network(t), "early", earlier+" has changed")
	r.chainWithoutDropIn(t)
	expectNewMTU(t, r.start(t, "late", "none"))
}

func TestBreakGlassStartsPodsWithoutTheInstaller(t *testing.T) {
	t.Parallel()
	r, file, text := newRuntime(t, lab.New(t), "10-ptp.conflist")
	r.Start()
	r.chainWithoutDropIn(t)
	r.Kill()
	must.NoError(t, os.WriteFile(file, withMTU(text), 0o644))
	succeed(t, r.Subcommand("disable"))
	r.expectRetry(t, r.network(t), "first", "the copy is deleted")
	expectNewMTU(t, r.start(t, "second", "none"))
}

// Istio and thin Multus copy the first file once, and may never read it again.
func TestAnotherProgramsCopyOfTheEntryDoesNotBlockPodsForEver(t *testing.T) {
	t.Parallel()
	r, file, text := newRuntime(t, lab.New(t), "10-ptp.conflist")
	r.Start()
	r.chainWithoutDropIn(t)
	theirs := r.Dir + "/net.d/02-theirs.conflist"
	taken := r.network(t).Bytes
	must.NoError(t, errors.Join(os.WriteFile(theirs, taken, 0o644), os.WriteFile(file, withMTU(text), 0o644)))
	r.expectRetry(t, r.network(t), "early", file+" has changed")

	// Their plugin is not at hand, so the installer meets only the primary's file.
	must.NoError(t, os.Remove(theirs))
	r.chainWithoutDropIn(t)
	must.NoError(t, os.WriteFile(theirs, taken, 0o644))
	r.start(t, "late", "none")
	if e := r.Endpoints(); len(e) != 1 || e[0].Adopted {
		t.Errorf("endpoints = %+v, want one from ADD", e)
	}
}

func TestAPodThatWaitsForTheDaemonMeetsALaterRewrite(t *testing.T) {
	t.Parallel()
	r, file, text := newRuntime(t, lab.New(t), "10-ptp.conflist")
	r.chainWithoutDropIn(t)
	// The plugin's first call shows that it is past its first look at the file.
	must.NoError(t, os.MkdirAll(r.RunDir, 0o700))
	socket := must.Get(net.Listen("unix", api.CNISocket(r.RunDir)))
	patient := bytes.Replace(r.network(t).Bytes, []byte(`"type":"latch"`), []byte(`"type":"latch","timeout":"2m"`), 1)
	pod, done := r.NewPod(lab.PodSpec{Name: "waiting"}), make(chan error, 1)
	go func() { done <- r.add(t, must.Get(libcni.NetworkConfFromBytes(patient)), pod) }()
	must.NoError(t, errors.Join(must.Get(socket.Accept()).Close(), socket.Close(), os.WriteFile(file, withMTU(text), 0o644)))
	r.Start()
	if err := <-done; err == nil || !strings.Contains(err.Error(), file+" has changed") {
		t.Errorf("got %v, want a refusal", err)
	}
}
