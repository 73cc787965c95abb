package faults_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestOnlyRootReachesTheDaemon(t *testing.T) {
	r := newRig(t)
	for _, dir := range []string{r.RunDir, r.BPFDir} {
		must.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
			if info, _ := entry.Info(); info != nil && info.Mode().Perm()&0o077 != 0 && !strings.HasSuffix(path, ".debug") {
				t.Errorf("%s has the mode %s", path, info.Mode())
			}
			return err
		}))
	}
	// Without --metrics-address it listens on those two files alone: no port, and no abstract socket.
	must.NoError(t, r.Do(func() error {
		for table, listening := range map[string]string{"tcp": " 0A ", "tcp6": " 0A ", "udp": " 07 ", "udp6": " 07 ", "unix": " @"} {
			if text, err := os.ReadFile("/proc/thread-self/net/" + table); err != nil || strings.Contains(string(text), listening) {
				return fmt.Errorf("the node has these %s sockets (%w):\n%s", table, err, text)
			}
		}
		return nil
	}))

	// A pod's user is given the directory, as by a hostPath, and then the socket itself.
	statusAs := func(uid uint32) lab.Output {
		cmd := exec.Command(lab.Build(t, lab.Latchctl), "--run-dir", r.RunDir, "status")
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
		return r.untrusted.ExecCmd(cmd)
	}
	const nobody = 65534
	must.NoError(t, errors.Join(os.Chmod(r.lab.Dir, 0o755), os.Chmod(r.RunDir, 0o777)))
	if out := statusAs(nobody); out.Code <= 0 || !strings.Contains(out.Stderr, "permission denied") {
		t.Errorf("status as nobody: %s", out)
	}
	must.NoError(t, os.Chmod(api.AdminSocket(r.RunDir), 0o666))
	if out := statusAs(nobody); out.Code <= 0 || strings.Contains(out.Stderr, "permission denied") || strings.Contains(out.Stdout, r.Name) {
		t.Errorf("status as nobody, on an open socket: %s", out)
	}
	if out := statusAs(0); out.Code != 0 {
		t.Errorf("status as root: %s", out)
	}

	r.Stop()
	r.expectRefusal(r.RunDir, r.BPFDir, "another user could replace the sockets")
	must.NoError(t, os.Chmod(r.RunDir, 0o755))
	r.Start()
	r.expectRecovery()
}

// get asks for a page on a new connection, which stays open.
func get(t *testing.T, from *lab.Host, to netip.Addr, page string) (body string, err error) {
	var conn net.Conn
	if err := from.Do(func() error {
		conn, err = net.DialTimeout("tcp", netip.AddrPortFrom(to, 9847).String(), must.Patience())
		return err
	}); err != nil {
		return "", err
	}
	t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(must.Patience()))
	fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: node\r\n\r\n", page)
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return string(text), err
}

func TestAPodCannotExhaustTheMetricsPort(t *testing.T) {
	const share = 8
	r := newRig(t, "--metrics-address=:9847")
	node, loopback := r.Addr(lab.IPv4), netip.MustParseAddr("127.0.0.1")
	for range share {
		page, err := get(t, r.untrusted.Host, node, "/metrics")
		must.NoError(t, err)
		if !strings.Contains(page, "latch_endpoints 3") || strings.Contains(page, "untrusted") || strings.Contains(page, "10.244.") {
			t.Fatalf("the metrics must count the pods, and name none:\n%s", page)
		}
	}
	if _, err := get(t, r.untrusted.Host, node, "/metrics"); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("a connection past the pod's share: %v, want it closed at once", err)
	}
	if page, err := get(t, r.server.Host, node, "/debug/pprof/"); err != nil || !strings.Contains(page, "404") {
		t.Errorf("another pod, asking for another page: %q, %v", page, err)
	}
	// Nor can it use up the limit on concurrent scrapes.
	greedy := r.AddPod(spec("greedy"))
	var scrapers []net.Conn
	for range share {
		must.NoError(t, greedy.Do(func() error {
			conn, err := net.Dial("tcp", netip.AddrPortFrom(node, 9847).String())
			if err == nil {
				scrapers = append(scrapers, conn)
				go func() { _, _ = io.Copy(io.Discard, conn) }()
				_, err = io.WriteString(conn, strings.Repeat("GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n", 100))
			}
			return err
		}))
	}
	for range 3 {
		if page, err := get(t, r.server.Host, node, "/metrics"); !strings.Contains(page, "latch_endpoints 4") {
			t.Errorf("a scrape beside a pod that asks without pause: %.100q, %v", page, err)
		}
	}
	for _, conn := range scrapers {
		conn.Close()
	}
	must.NoError(t, greedy.Delete())
	for range 2 * share {
		_, err := get(t, r.Host, loopback, "/healthz")
		must.NoError(t, err)
	}
	r.expectRecovery()
}

// These are the two times at which the daemon reads the addresses of a pod that is already running.
func TestAPodThatTakesAnothersAddressGetsNoneOfItsRights(t *testing.T) {
	r := newRig(t)
	clients := r.client.Addr(lab.IPv4)
	alone := netip.PrefixFrom(clients, clients.BitLen())
	adopted := r.unchained("adopted")
	must.NoError(t, errors.Join(adopted.AddAddr("eth0", alone), adopted.Publish()))
	r.awaitHealth("adopted")

	must.NoError(t, errors.Join(lab.Veth(r, "second", r.untrusted, "eth1"), r.untrusted.AddAddr("eth1", alone)))
	r.awaitLog("a veth that was added after ADD")
	r.awaitHealth("adopted")
	r.awaitState(r.untrusted, "Enforced", "")

	for _, e := range r.Endpoints() {
		if slices.Contains(e.Addresses, clients) != (e.Name == "client") {
			t.Errorf("%s has the addresses %s, and the client's is %s", e.Name, e.Addresses, clients)
		}
	}
	server := lab.Serve(t, r.server, lab.UDP(7004))
	for _, pod := range []*lab.Pod{adopted, r.untrusted} {
		lab.Probe{From: pod, Source: clients, To: r.server.Addr(lab.IPv4), Port: lab.UDP(7004), Wait: lab.Silence()}.Run()
	}
	if sources, spoofed := server.Sources(), r.Status().Counters["spoofed"]; len(sources) > 0 || spoofed < 2 {
		t.Errorf("the server heard from %s, and %d packets were dropped as spoofed", sources, spoofed)
	}
	r.expectRecovery("adopted")
}
