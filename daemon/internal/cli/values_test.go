package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"unicode"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

func TestValuesAsPeopleTypeThemGiveTheSameQuery(t *testing.T) {
	ask := func(from, port, domain string) string {
		var out bytes.Buffer
		argv := []string{"latchctl", "explain", "-f", explainFile, "--from", from, "--to", "203.0.113.7", "--port", port, "--domain", domain}
		if code := Run(t.Context(), "test", argv, nil, &out, &out); code != 0 {
			t.Errorf("%q: exit %d: %s", argv, code, &out)
		}
		return out.String()
	}
	want := ask("shop/web", "443", "api.example.com")
	for _, typed := range [][3]string{
		{"shop/web", "443/TCP", "API.Example.com."},
		{"shop/web\r", "443/tcp\r", "other.test, api.example.com"},
		{" shop/web ", " 0443/6", "api.example.com"},
	} {
		if got := ask(typed[0], typed[1], typed[2]); got != want {
			t.Errorf("%q gives\n%s\nwant\n%s", typed, got, want)
		}
	}

	filter := &adminv1.FlowFilter{Namespace: "shop\r", Protocol: "udp", Direction: "Egress", Verdicts: []string{"Deny", " cut"}}
	tidy := &adminv1.FlowFilter{Namespace: "shop", Protocol: "UDP", Direction: "egress", Verdicts: []string{"deny", "cut"}, Port: 53}
	if setPort(filter, "53/UDP") != nil || checkFilter(filter) != nil || !proto.Equal(filter, tidy) {
		t.Errorf("got %v, want %v", filter, tidy)
	}
}

// FuzzQuery checks that the ends and the port, as an answer prints them, give
// the same query again, and that flows reads a port as explain does.
func FuzzQuery(f *testing.F) {
	for _, tt := range explained {
		f.Add(tt.from, tt.to, tt.port)
	}
	f.Add("::ffff:10.0.0.2", "fe80::1%eth0", "sql/TCP")
	state, err := (&modelSource{app: &app{}, files: []string{explainFile}}).load(f.Context())
	if err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, from, to, port string) {
		q, err := explain.Parse(state, &adminv1.ExplainRequest{From: from, To: to, Port: port})
		if err != nil {
			return
		}
		answer := q.Answer(state)
		said := &adminv1.ExplainRequest{From: partyName(answer.From), To: partyName(answer.To), Port: "proto:" + answer.Protocol, Ipv6: q.From.Addr.Is6() || q.To.Addr.Is6()}
		if answer.To.Port != 0 {
			said.Port = fmt.Sprintf("%d/%s", answer.To.Port, answer.Protocol)
		}
		again, err := explain.Parse(state, said)
		if errors.Is(err, explain.ErrNotFound) && strings.Contains(err.Error(), ": node ") {
			return // The file does not describe a hostNetwork pod's node.
		}
		if err != nil || again.Protocol != q.Protocol || again.Port != q.Port || again.Answer(state).Verdict != answer.Verdict {
			t.Fatalf("%q %q %q is reported as %v, which gives %+v, %v", from, to, port, said, again, err)
		}
		filter := &adminv1.FlowFilter{}
		if setPort(filter, port) == nil && (filter.Port != uint32(q.Port) || filter.Protocol != "" && filter.Protocol != answer.Protocol) {
			t.Fatalf("%q is %s to explain, and %v to flows", port, said.Port, filter)
		}
	})
}

func indented(record string) string {
	var out bytes.Buffer
	_ = json.Indent(&out, []byte(record), "", "  ")
	return out.String()
}

func TestRecordingsAsPeopleSaveThemSuggestTheSame(t *testing.T) {
	const line = "suggest -n shop --flows -" + onShop
	second := strings.Replace(webToAPI, "9000", "9001", 1)
	both := webToAPI + second
	want := wantRun(t, both, line, 0, "port: 9000", "port: 9001")
	for name, text := range map[string]string{
		"CRLF and a mark":  "\ufeff" + strings.ReplaceAll(both, "\n", "\r\n"),
		"UTF-16":           "\xff\xfe" + strings.Join(strings.Split(both, ""), "\x00") + "\x00",
		"jq":               indented(webToAPI) + indented(second),
		"no final newline": "\n\n" + strings.TrimSpace(both),
		"long":             strings.Repeat(both, 2*maxRecordSize/len(both)),
	} {
		if got := wantRun(t, text, line, 0); got != want {
			t.Errorf("%s gives\n%s", name, got)
		}
	}

	before := indented(webToAPI) + "\n"
	place := fmt.Sprintf("standard input:%d: ", strings.Count(before, "\n")+1)
	for text, cause := range map[string]string{
		strings.Replace(second, `"workload"`, `"worklaod"`, 1):     `unknown field "worklaod"`,
		strings.Replace(second, `{`, `{"verdict":"deny",`, 1):      `duplicate field "verdict"`,
		strings.Replace(second, `"kind":"pod"`, `"kind":"Pod"`, 1): `unknown kind "Pod"`,
		strings.Replace(second, "9001", "70000", 1):                "port 70000 is not valid",
		second[:50]:                      "unexpected EOF",
		"[" + second + "]":               "it is a list",
		"warning: 3 records were lost\n": "invalid character 'w'",
		`{"node":"` + strings.Repeat("x", maxRecordSize) + `"}` + "\n": "larger than 1 MiB",
	} {
		wantRun(t, before+text, line, 2, place, cause)
	}
}

// FuzzRecording checks that what is read from a file can be written and read again.
func FuzzRecording(f *testing.F) {
	f.Add(webToAPI + "\r\n" + indented(webToAPI))
	f.Add(`{"time":"2030-01-02T03:04:05.678Z","isolating":[{"name":"a\u001b"}],"audit":{"verdict":"deny"}}{} {`)
	f.Fuzz(func(t *testing.T, text string) {
		var read []*adminv1.Flow
		var written []byte
		line, _ := eachRecord(strings.NewReader(text), func(flow *adminv1.Flow) error {
			out, err := wire.Line(flow)
			read, written = append(read, flow), append(written, out...)
			if err != nil || bytes.ContainsFunc(out[:len(out)-1], unicode.IsControl) {
				t.Fatalf("%v is written as %q, %v", flow, out, err)
			}
			return nil
		})
		if line < 1 || line > 1+strings.Count(text, "\n") {
			t.Fatalf("it ended on line %d", line)
		}
		line, err := eachRecord(bytes.NewReader(written), func(flow *adminv1.Flow) error {
			if !proto.Equal(flow, read[0]) {
				t.Fatalf("%s became %s", protojson.Format(read[0]), protojson.Format(flow))
			}
			read = read[1:]
			return nil
		})
		if err != nil || len(read) > 0 || line != 1+bytes.Count(written, []byte("\n")) {
			t.Fatalf("%q: %d records are left on line %d: %v", written, len(read), line, err)
		}
	})
}
