package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"unicode"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

const suggestLine = "suggest -n shop --flows -" + onShop

// recordAt is a connection from web to a port of api, at a time of one day.
func recordAt(clock string, port int) string {
	return strings.NewReplacer(`{"verdict"`, `{"time":"2030-01-02T`+clock+`Z","verdict"`, "9000", fmt.Sprint(port)).Replace(webToAPI)
}

func indented(record string) string {
	var out bytes.Buffer
	_ = json.Indent(&out, []byte(record), "", "  ")
	return out.String()
}

func TestRecordingsAsPeopleSaveThemSuggestTheSame(t *testing.T) {
	first, second := recordAt("03:00:00", 9000), recordAt("03:00:01", 9001)
	both := first + second
	want := wantRun(t, both, suggestLine, 0, "port: 9000", "port: 9001")
	for name, text := range map[string]string{
		"CRLF and a mark":  "\ufeff" + strings.ReplaceAll(both, "\n", "\r\n"),
		"UTF-16":           "\xff\xfe" + strings.Join(strings.Split(both, ""), "\x00") + "\x00",
		"jq":               indented(first) + indented(second),
		"one line":         strings.ReplaceAll(both, "\n", ""),
		"no final newline": "\n\n" + strings.TrimSpace(both),
		"newest first":     second + first,
		"repeated":         strings.Repeat(both, 2*maxRecordSize/len(both)),
	} {
		if got, errOut, _ := runLine(t, text, "latchctl "+suggestLine); got != want || strings.Contains(errOut, "skipped") {
			t.Errorf("%s gives\n%s%s", name, got, errOut)
		}
	}

	before := indented(webToAPI) + "\n"
	place := fmt.Sprintf("standard input:%d: ", strings.Count(before, "\n")+1)
	for text, cause := range map[string]string{
		strings.Replace(second, `"workload"`, `"worklaod"`, 1):     `unknown field "worklaod"`,
		strings.Replace(second, `{`, `{"verdict":"deny",`, 1):      `duplicate field "verdict"`,
		strings.Replace(second, `"kind":"pod"`, `"kind":"Pod"`, 1): `unknown kind "Pod"`,
		strings.Replace(second, "9001", "70000", 1):                "port 70000 is not valid",
		"[" + second + "]": "it is a list",
		`{"node":"` + strings.Repeat("x", maxRecordSize) + `"}` + "\n": "larger than 1 MiB",
	} {
		wantRun(t, before+text, suggestLine, 2, place, cause)
	}
}

func TestSuggestReadsLogsAndSaysWhatItSkipped(t *testing.T) {
	const message = `time=2030-01-02T03:00:00.000Z level=INFO msg="read {it}" endpoints=3` + "\n"
	first, second, lost := recordAt("03:00:00", 9000), recordAt("03:00:01", 9001), recordAt("03:00:02", 22)
	prefixed := func(prefix string) string { return prefix + message + prefix + first + prefix + second }
	want := wantRun(t, first+second, suggestLine, 0)
	for name, c := range map[string]struct{ text, skipped string }{
		"kubectl logs":         {message + first + message + second, "latchd's own messages on lines 1, 3\n"},
		"--prefix":             {prefixed("[pod/latch-x2x9q/latchd] "), "latchd's own messages on line 1\n"},
		"--timestamps":         {prefixed("[pod/latch-x2x9q/latchd] 2030-01-02T03:00:00.123456789Z "), "latchd's own messages on line 1\n"},
		"the runtime's file":   {prefixed("2030-01-02T03:00:00.123456789+01:00 stdout F "), "latchd's own messages on line 1\n"},
		"kubectl's remarks":    {`Defaulted container "latchd" out of: latchd, install (init)` + "\n" + first + second, "text that is no whole record on line 1\n"},
		"a crash's zeros":      {first + lost[:90] + "\x00\x00\x00" + second, "text that is no whole record on line 2\n"},
		"commented out":        {first + "# " + lost + second, "text that is no whole record on line 2\n"},
		"torn after indenting": {indented(first) + indented(lost)[:70] + "\n" + indented(second), "text that is no whole record on lines 23, 24, 25 and 1 more\n"},
	} {
		t.Run(name, func(t *testing.T) {
			if got := wantRun(t, c.text, suggestLine, 0, "note: standard input: skipped "+c.skipped); got != want {
				t.Errorf("it suggests\n%s", got)
			}
		})
	}

	path := filepath.Join(t.TempDir(), "flows.txt")
	must.NoError(t, os.WriteFile(path, []byte("2030-01-02T03:00:00.000Z node1 allow egress TCP shop/web -> shop/api\n"), 0o600))
	wantRun(t, first, suggestLine+"--flows "+path, 1, "warning: "+path+" has no flow record")
}

func TestARecordTornAnywhereCostsNoOther(t *testing.T) {
	first, second, lost := recordAt("03:00:00", 9000), recordAt("03:00:01", 9001), recordAt("03:00:02", 22)
	for cut := 1; cut < len(lost)-1; cut++ {
		for _, text := range []string{
			first + lost[:cut] + "\n" + second, first + lost[:cut] + second, first + second + lost[:cut], lost[cut:] + first + second,
		} {
			var file flowFile
			var ports []uint32
			err := file.read(iotest.HalfReader(strings.NewReader(text)), func(flow *adminv1.Flow) error {
				ports = append(ports, flow.Destination.GetPort())
				return nil
			})
			if err != nil || fmt.Sprint(ports) != "[9000 9001]" || file.unreadable.count != 1 {
				t.Fatalf("read the ports %v, and skipped %s, of\n%s%v", ports, &file.unreadable, text, err)
			}
		}
	}
}

// FuzzRecording checks that what is read from a file can be written and read again.
func FuzzRecording(f *testing.F) {
	f.Add(webToAPI + "\r\n" + indented(webToAPI))
	f.Add(`{"time":"2030-01-02T03:04:05.678Z","isolating":[{"name":"a\u001b"}],"audit":{"verdict":"deny"}}{} {`)
	f.Fuzz(func(t *testing.T, text string) {
		var read []*adminv1.Flow
		var written []byte
		var file, again flowFile
		_ = file.read(strings.NewReader(text), func(flow *adminv1.Flow) error {
			out, err := wire.Line(flow)
			read, written = append(read, flow), append(written, out...)
			if err != nil || bytes.ContainsFunc(out[:len(out)-1], unicode.IsControl) {
				t.Fatalf("%v is written as %q, %v", flow, out, err)
			}
			return nil
		})
		if file.line < 0 || file.line > 1+strings.Count(text, "\n") {
			t.Fatalf("it ended on line %d", file.line)
		}
		err := again.read(bytes.NewReader(written), func(flow *adminv1.Flow) error {
			if !proto.Equal(flow, read[0]) {
				t.Fatalf("%s became %s", protojson.Format(read[0]), protojson.Format(flow))
			}
			read = read[1:]
			return nil
		})
		if err != nil || len(read) > 0 || again.unreadable.count > 0 {
			t.Fatalf("%q: %d records are left on line %d: %v", written, len(read), again.line, err)
		}
	})
}
