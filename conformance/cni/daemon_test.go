package cni_test

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestWithoutTheDaemonOnlyDelSucceeds(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	running := r.AddPod(lab.PodSpec{Name: "running"})
	r.Kill()

	r.entry()["timeout"] = "1s"
	pod := r.NewPod(lab.PodSpec{Name: "new"})
	start := time.Now()
	expectError(t, pod.Add(), types.ErrTryAgainLater, api.CNISocket(r.RunDir), "check that latchd runs")
	if waited := time.Since(start); waited < 800*time.Millisecond {
		t.Errorf("ADD gave up after %s of its second", waited)
	}
	expectError(t, running.Check(), types.ErrTryAgainLater, "latchd")
	r.expectEnforced(running)

	// None of these may sit out the timeout.
	r.entry()["timeout"] = "2m"
	start = time.Now()
	expectError(t, r.status(), codeNotAvailable, "latchd")
	expectError(t, r.alone("GC", nil), types.ErrTryAgainLater, "latchd")
	must.NoError(t, pod.Del())
	must.NoError(t, running.Del())
	if waited := time.Since(start); waited >= 2*time.Minute {
		t.Errorf("STATUS, GC and DEL waited %s for a daemon that is away", waited)
	}
	if leases, _ := filepath.Glob(r.Dir + "/ipam/*/10.*"); len(leases) > 0 {
		t.Errorf("the primary still holds %v", leases)
	}

	r.Start()
	must.NoError(t, r.status())
	r.awaitNoEndpoints()
}

func TestAHungDaemonHoldsNothingUpForEver(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	pod := r.wired("web")
	must.NoError(t, r.Daemon.Signal(syscall.SIGSTOP))
	r.entry()["timeout"] = "1s"
	expectError(t, r.alone("ADD", pod), types.ErrTryAgainLater, "latchctl status")
	expectError(t, r.status(), codeNotAvailable)
	must.NoError(t, pod.Del())
}

func TestAddFailsForAPodTheDaemonDoesNotKnow(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	r.entry()["timeout"] = min(must.Scale(3*time.Second), time.Minute).String()
	untrusted, err := r.NewSandbox(lab.PodSpec{Name: "untrusted"})
	must.NoError(t, err)
	expectError(t, untrusted.Add(), types.ErrTryAgainLater, "default/untrusted")
	must.NoError(t, untrusted.Del())

	expectError(t, r.alone("ADD", r.wired("web"), "CNI_ARGS=K8S_POD_NAMESPACE=default;K8S_POD_NAME=web;K8S_POD_UID=stale"),
		types.ErrTryAgainLater, "default/web", "stale")
	r.expectEndpoints()
}

// startAdd begins the ADD of a pod whose object is not written yet.
func (r *rig) startAdd() (*lab.Pod, <-chan error) {
	r.t.Helper()
	r.entry()["timeout"] = "2m"
	pod, err := r.NewSandbox(lab.PodSpec{Name: "web"})
	must.NoError(r.t, err)
	done := make(chan error, 1)
	go func() { done <- pod.Add() }()
	return pod, done
}

// awaitCaller returns once the plugin has a connection to the daemon.
func (r *rig) awaitCaller() {
	r.t.Helper()
	must.Eventually(r.t, func() error {
		return r.Do(func() error {
			sockets, err := os.ReadFile("/proc/thread-self/net/unix")
			for line := range strings.Lines(string(sockets)) {
				const connected = "03"
				if fields := strings.Fields(line); len(fields) == 8 && fields[5] == connected && strings.HasPrefix(fields[7], r.RunDir) &&
					!strings.Contains(fields[7], filepath.Base(api.AdminSocket(""))) {
					return nil
				}
			}
			return errors.Join(err, errors.New("the plugin has not called"))
		})
	})
}

func TestAddWaitsForTheDaemon(t *testing.T) {
	r := newRig(t, lab.NodeConfig{NoDaemon: true})
	pod, done := r.startAdd()
	must.Eventually(t, func() error { return pod.Link("eth0", func(netlink.Link) error { return nil }) })
	must.NoError(t, pod.WriteObject())
	r.Start()
	must.NoError(t, <-done)
	r.expectEnforced(pod)
}

func TestAddWaitsForThePod(t *testing.T) {
	t.Parallel()
	for name, meanwhile := range map[string]func(*rig){
		"with one daemon":  func(*rig) {},
		"across a restart": func(r *rig) { r.Restart() },
		"across a crash":   func(r *rig) { r.Kill(); r.Start() },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, lab.NodeConfig{})
			pod, done := r.startAdd()
			r.awaitCaller()
			meanwhile(r)
			must.NoError(t, pod.WriteObject())
			must.NoError(t, <-done)
			r.expectEnforced(pod)
		})
	}
}

func TestPodsStartWithoutTheDaemonWhileDisabled(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	r.Kill()
	waiting, done := r.startAdd()
	must.Eventually(t, func() error { return waiting.Link("eth0", func(netlink.Link) error { return nil }) })
	if out := r.Subcommand("disable"); out.Code != 0 {
		t.Fatalf("disable: %s", out)
	}
	must.NoError(t, <-done)

	pod := r.AddPod(lab.PodSpec{Name: "new"})
	must.NoError(t, pod.Check())
	must.NoError(t, r.status())
	must.NoError(t, r.collect(pod, waiting))
	lab.Expect(t, lab.Allow(pod, r.outside, shut))

	if out := r.Subcommand("enable"); out.Code != 0 {
		t.Fatalf("enable: %s", out)
	}
	expectError(t, r.status(), codeNotAvailable)
	r.Start()
	must.Eventually(t, func() error { return lab.Verify(lab.Deny(pod, r.outside, shut)) })
}

func TestPodAddedWhileDisabledIsEnforcedOnceEnabled(t *testing.T) {
	r := newRig(t, lab.NodeConfig{Flags: []string{"--check-interval=1h"}})
	if out := r.Subcommand("disable"); out.Code != 0 {
		t.Fatalf("disable: %s", out)
	}
	pod := r.NewPod(lab.PodSpec{Name: "web"})
	must.NoError(t, pod.Add())
	lab.Expect(t, lab.Allow(pod, r.outside, shut))
	if out := r.Subcommand("enable"); out.Code != 0 {
		t.Fatalf("enable: %s", out)
	}
	r.expectEnforced(pod)
}

func TestCheckFailsWhenAHookIsLost(t *testing.T) {
	r := newRig(t, lab.NodeConfig{Flags: []string{"--check-interval=1h", "--tc-hook=clsact"}})
	pod := r.AddPod(lab.PodSpec{Name: "web"})
	must.NoError(t, pod.Check())
	clsact := &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: pod.HostVeth().Attrs().Index, Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0),
	}}
	must.NoError(t, r.Do(func() error { return netlink.QdiscDel(clsact) }))
	// CHECK waits for a repair, and this daemon makes none.
	timeout := r.entry()["timeout"]
	r.entry()["timeout"] = min(must.Scale(2*time.Second), time.Minute).String()
	expectError(t, pod.Check(), types.ErrTryAgainLater, pod.HostVeth().Attrs().Name)
	r.entry()["timeout"] = timeout
	must.NoError(t, r.alone("ADD", pod))
	must.NoError(t, pod.Check())
	r.expectEnforced(pod)
}

// awaitNoEndpoints returns once the daemon has no endpoint, nor a pin or record of one.
func (r *rig) awaitNoEndpoints() {
	r.t.Helper()
	must.Eventually(r.t, func() error {
		pins, _ := filepath.Glob(r.BPFDir + "/*/links/*-pod-*")
		records, _ := filepath.Glob(r.RunDir + "/endpoints/*")
		if left := slices.Concat(r.endpoints(), pins, records); len(left) > 0 {
			return fmt.Errorf("still there: %q", left)
		}
		return nil
	})
}

func TestEndpointOfADeadVethIsClearedAway(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	unplugged, vanished := r.AddPod(lab.PodSpec{Name: "unplugged"}), r.AddPod(lab.PodSpec{Name: "vanished"})
	r.expectEndpoints("unplugged", "vanished")
	must.NoError(t, unplugged.Link("eth0", netlink.LinkDel))
	vanished.Destroy()
	r.awaitNoEndpoints()
	must.NoError(t, unplugged.Del())
	must.NoError(t, vanished.Del())
}

func TestOnlyRootCanOpenTheSockets(t *testing.T) {
	r := newRig(t, lab.NodeConfig{})
	// The sockets must hold by themselves, in a run directory that all may enter.
	control, err := net.Listen("unix", r.RunDir+"/control.sock")
	must.NoError(t, err)
	defer control.Close()
	for _, path := range []string{r.lab.Dir, r.RunDir, control.Addr().String()} {
		must.NoError(t, os.Chmod(path, 0o777))
	}
	must.NoError(t, dialAsNobody(control.Addr().String()))
	for _, socket := range []string{api.CNISocket(r.RunDir), api.AdminSocket(r.RunDir)} {
		if err := dialAsNobody(socket); !errors.Is(err, os.ErrPermission) {
			t.Errorf("dial %s as nobody: %v, want permission denied", socket, err)
		}
	}
}

// dialAsNobody changes who one thread is to the file system, for one dial.
func dialAsNobody(path string) (err error) {
	const nobody = 65534
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer func() { err = errors.Join(err, unix.Setfsuid(0), unix.Setfsgid(0)) }()
	if err := errors.Join(unix.Setfsgid(nobody), unix.Setfsuid(nobody)); err != nil {
		return err
	}
	conn, err := net.Dial("unix", path)
	if err != nil {
		return err
	}
	return conn.Close()
}
