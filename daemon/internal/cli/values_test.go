package cli

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/explain"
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
		answer := q.Answer()
		if answer.Target != nil {
			return // A name has no address to ask about.
		}
		said := &adminv1.ExplainRequest{From: partyName(answer.From), To: partyName(answer.To), Port: "proto:" + answer.Protocol, Ipv6: strings.Contains(answer.From.Address+answer.To.Address, ":")}
		if answer.To.Port != 0 {
			said.Port = fmt.Sprintf("%d/%s", answer.To.Port, answer.Protocol)
		}
		again, err := explain.Parse(state, said)
		if errors.Is(err, explain.ErrNotFound) && strings.Contains(err.Error(), ": node ") {
			return // The file does not describe a hostNetwork pod's node.
		}
		if err != nil || again.Answer().Protocol != answer.Protocol || again.Answer().To.Port != answer.To.Port || again.Answer().Verdict != answer.Verdict {
			t.Fatalf("%q %q %q is reported as %v, which gives %+v, %v", from, to, port, said, again, err)
		}
		filter := &adminv1.FlowFilter{}
		if setPort(filter, port) == nil && (filter.Port != answer.To.Port || filter.Protocol != "" && filter.Protocol != answer.Protocol) {
			t.Fatalf("%q is %s to explain, and %v to flows", port, said.Port, filter)
		}
	})
}
