package wire

import (
	"testing"

	"google.golang.org/protobuf/encoding/prototext"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/internal/must"
)

func TestFilters(t *testing.T) {
	flow := &adminv1.Flow{
		Verdict: "allow", Direction: "egress", Protocol: "TCP", Service: "10.96.0.9:90", Audit: &adminv1.Decision{Verdict: "deny"},
		Source:      &adminv1.Party{Kind: "pod", Address: "10.0.0.1", Port: 40000, Namespace: "shop", Pod: "web-1", Workload: "Deployment/web", Node: "a"},
		Destination: &adminv1.Party{Kind: "node", Address: "192.0.2.2", Port: 7000, Node: "b"},
	}
	for want, specs := range map[string][]string{
		"match": {
			``, `from:"shop/web-1"`, `from:"shop/web"`, `either:"shop/deployment/web"`, `to:"node:b"`, `to:"10.96.0.9"`, `either:"192.0.2.0/24"`,
			`namespace:"shop"`, `port:7000`, `port:90 protocol:"tcp"`, `protocol:"6"`, `direction:"egress"`, `verdicts:["deny","audit"]`, `verdicts:"allow"`,
		},
		"miss": {
			`to:"shop/web"`, `from:"ops/web"`, `from:"shop/we"`, `from:"node:a"`, `from:"10.96.0.9"`, `either:"::/0"`, `namespace:"ops"`, `port:40000`,
			`port:90 protocol:"udp"`, `direction:"ingress"`, `verdicts:["deny","cut"]`,
		},
		"error": {`from:"web"`, `to:"10.0.0.0/33"`, `either:"shop/"`, `port:65536`, `protocol:"tpc"`, `direction:"in"`, `verdicts:"drop"`},
	} {
		for _, text := range specs {
			spec := &adminv1.FlowFilter{}
			must.NoError(t, prototext.Unmarshal([]byte(text), spec))
			got := "miss"
			if f, err := NewFilter(spec); err != nil {
				got = "error"
			} else if f.Flow(flow) {
				got = "match"
			}
			if got != want {
				t.Errorf("%s: %s, want %s", text, got, want)
			}
		}
	}
}
