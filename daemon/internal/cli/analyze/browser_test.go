//go:build e2e

package analyze

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/latch-policy/latch/internal/must"
)

// browser is a tab of headless Chromium, driven over its DevTools pipe.
type browser struct {
	t        *testing.T
	commands *os.File
	replies  *bufio.Reader
	session  string
	lastID   int
	// events holds the events that Chromium has sent, by method.
	events map[string][]string
}

type params map[string]any

// startBrowser runs the program that CHROMIUM names, or else chromium.
func startBrowser(t *testing.T, width, height int) *browser {
	program := os.Getenv("CHROMIUM")
	if program == "" {
		program = "chromium"
	}
	// Not t.TempDir, which fails the test if a dying child process still writes to it.
	home := must.Get(os.MkdirTemp("", "chromium"))
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update",
		"--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe", "--user-data-dir=" + home + "/profile",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox")
	}
	theirIn, commands, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	replies, theirOut, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(os.Environ(), "HOME="+home, "TMPDIR="+home)
	cmd.ExtraFiles, cmd.SysProcAttr = []*os.File{theirIn, theirOut}, &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	t.Cleanup(func() {
		cancel()
		_ = cmd.Wait()
		_, _, _ = commands.Close(), replies.Close(), os.RemoveAll(home)
	})
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	_, _ = theirIn.Close(), theirOut.Close()

	b := &browser{t: t, commands: commands, replies: bufio.NewReader(replies), events: map[string][]string{}}
	var tab struct{ TargetID, SessionID string }
	b.call("Target.createTarget", params{"url": "about:blank"}, &tab)
	b.call("Target.attachToTarget", params{"targetId": tab.TargetID, "flatten": true}, &tab)
	b.session = tab.SessionID
	for _, domain := range []string{"Page", "Runtime", "Log", "Network"} {
		b.call(domain+".enable", params{}, nil)
	}
	b.call("Emulation.setDeviceMetricsOverride", params{"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false}, nil)
	return b
}

type message struct {
	ID                    int
	Method                string
	Params, Result, Error json.RawMessage
}

func (b *browser) receive() (m message) {
	b.t.Helper()
	raw, err := b.replies.ReadBytes(0)
	if err == nil {
		err = json.Unmarshal(raw[:len(raw)-1], &m)
	}
	if err != nil {
		b.t.Fatalf("read from Chromium: %v", err)
	}
	b.events[m.Method] = append(b.events[m.Method], string(m.Params))
	return m
}

func (b *browser) call(method string, arguments params, result any) {
	b.t.Helper()
	b.lastID++
	command := params{"id": b.lastID, "method": method, "params": arguments}
	if b.session != "" {
		command["sessionId"] = b.session
	}
	if _, err := b.commands.Write(append(must.Get(json.Marshal(command)), 0)); err != nil {
		b.t.Fatal(err)
	}
	m := b.receive()
	for m.ID != b.lastID {
		m = b.receive()
	}
	if m.Error != nil || result != nil && json.Unmarshal(m.Result, result) != nil {
		b.t.Fatalf("%s: %s%s", method, m.Error, m.Result)
	}
}

func (b *browser) open(path string) {
	clear(b.events)
	b.call("Page.navigate", params{"url": "file://" + path}, nil)
	for !evaluateIn[bool](b, `location.protocol == "file:" && document.readyState == "complete"`) {
		time.Sleep(100 * time.Millisecond)
	}
}

func evaluateIn[T any](b *browser, format string, args ...any) T {
	b.t.Helper()
	var reply struct {
		Result           struct{ Value T }
		ExceptionDetails json.RawMessage
	}
	b.call("Runtime.evaluate", params{"expression": fmt.Sprintf(format, args...), "returnByValue": true}, &reply)
	if reply.ExceptionDetails != nil {
		b.t.Fatalf("%s\n%s", reply.ExceptionDetails, b.events["Runtime.exceptionThrown"])
	}
	return reply.Result.Value
}

// clickAt clicks the mouse at the point, as [x, y], that a script yields.
func (b *browser) clickAt(format string, args ...any) {
	b.t.Helper()
	point := evaluateIn[[2]float64](b, format, args...)
	for _, kind := range []string{"mouseMoved", "mousePressed", "mouseReleased"} {
		b.call("Input.dispatchMouseEvent", params{"type": kind, "x": point[0], "y": point[1], "button": "left", "clickCount": 1}, nil)
	}
}

// click clicks the middle of the first element that matches and has the text.
func (b *browser) click(selector, text string) {
	b.t.Helper()
	b.clickAt(`{
		const element = [...document.querySelectorAll(%q)].find((e) => e.textContent.includes(%q));
		element.scrollIntoView({block: "nearest"});
		const box = element.getBoundingClientRect();
		[box.x + box.width / 2, box.y + box.height / 2]
	}`, selector, text)
}
