package cli

import (
	"bytes"
	"net/netip"
	"os"
	"strings"
	"testing"
	"unicode"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

const explainFile = "testdata/explain.yaml"

// runLine runs a command line, and fails if a terminal could act on its output.
func runLine(t *testing.T, stdin, line string) (stdout, stderr string, code int) {
	t.Helper()
	var out, errOut bytes.Buffer
	code = Run(t.Context(), "test", strings.Fields(line), strings.NewReader(stdin), &out, &errOut)
	if all := out.String() + errOut.String(); strings.ContainsFunc(all, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
		t.Errorf("%s printed a control character: %q", line, all)
	}
	return out.String(), errOut.String(), code
}

var explained = []struct {
	from, to, port, more string
	code                 int
	want                 []string
}{
	{"shop/web", "shop/db-0", "5432", "", 0, []string{
		"allow shop/web -> shop/db-0 (10.0.0.2) 5432/TCP\n",
		"egress from shop/web: allow, no policy isolates it",
		"ingress to shop/db-0: allow, by NetworkPolicy shop/db ingress[0]",
		"note: shop/web has no address",
	}},
	{"shop/web", "10.0.0.2", "5432/tcp", "", 0, []string{"shop/db-0"}},
	{"shop/web", "shop/db", "5432/TCP", "-6", 0, []string{"(fd00::2)", "pod shop/db-0 stands for StatefulSet/db"}},
	{"shop/deployment/web", "shop/db-0", "sql", "", 0, []string{"5432/TCP"}},
	{"shop/web", "shop/db-0", "5432/udp", "", 1, []string{
		"deny, isolated by NetworkPolicy shop/db",
		"shop/db ingress[0] misses on port: it covers sql/TCP (5432/TCP on shop/db-0), not 5432/UDP",
	}},
	{"shop/web", "shop/db-0", "icmp", "", 1, []string{"protocol ICMP passes only by a rule without any"}},
	{"trial/job", "shop/db-0", "5432", "", 1, []string{
		"namespace: it looks only in namespace shop, not trial; and on label: pod trial/job needs app=web but has app=job",
	}},
	{"fd00:1::1", "shop/db-0", "icmp", "", 0, []string{"protocol ICMPv6", "ingress[1]"}},
	{"fd00:1::9", "shop/db-0", "proto:47", "", 1, []string{"protocol 47", "fd00:1::9 is in the exception fd00:1::8/125"}},
	{"node:a", "shop/db-0", "22", "", 0, []string{"a pod always admits its own node"}},
	{"shop/agent", "shop/db-0", "5432", "", 1, []string{"the peer is node b", "on the host's network"}},
	{"shop/db-0", "shop/db-0", "22", "", 0, []string{"from itself"}},
	{"trial/job", "203.0.113.7", "53/udp", "", 0, []string{
		"after audit: deny, isolated by NetworkPolicy trial/no-egress", "the verdict becomes deny", "if it is a Service",
	}},
	{"shop/web", "203.0.113.7", "443", "", 1, []string{`ClusterNetworkPolicy admin egress[1] "no\x1b[2Jexit\u009b" (Admin tier)`, "has not resolved *.example.com"}},
	{"shop/web", "203.0.113.7", "443", "--domain api.example.com", 0, []string{`egress[0] "by-name"`}},
	{"shop/web", "192.0.2.1", "443", "", 1, []string{"node:a", "egress[1]"}},
	{"shop/web", "198.51.100.7", "443", "", 0, []string{"passed on by ClusterNetworkPolicy admin egress[2]"}},
}

func TestExplainGivesVerdictAndReasons(t *testing.T) {
	for _, tt := range explained {
		line := strings.Join([]string{"latchctl explain -f", explainFile, "--from", tt.from, "--to", tt.to, "--port", tt.port, tt.more}, " ")
		verdict := wire.Verdict(tt.code == 0)
		out, errOut, code := runLine(t, "", line)
		if code != tt.code || !strings.HasPrefix(out, verdict+" ") {
			t.Errorf("%s: exit %d, want %d\n%s%s", line, code, tt.code, out, errOut)
		}
		for _, want := range tt.want {
			if !strings.Contains(out, want) {
				t.Errorf("%s: no %q in\n%s", line, want, out)
			}
		}
		out, _, code = runLine(t, "", line+" -o json")
		var resp adminv1.ExplainResponse
		if err := protojson.Unmarshal([]byte(out), &resp); err != nil || code != tt.code || resp.Verdict != verdict {
			t.Errorf("%s -o json: exit %d, %v\n%s", line, code, err, out)
		}
	}
}

func TestExplainReadsStandardInput(t *testing.T) {
	manifests, err := os.ReadFile(explainFile)
	if err != nil {
		t.Fatal(err)
	}
	if out, errOut, code := runLine(t, string(manifests), "latchctl explain -f - --from shop/web --to shop/db --port 1"); code != 1 {
		t.Errorf("exit %d\n%s%s", code, out, errOut)
	}
}

func TestAModelSentOverTheAPIGivesTheSameAnswers(t *testing.T) {
	before, err := (&modelSource{app: &app{}, files: []string{explainFile}}).load(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	db, learned := before.Pod(model.Key{Namespace: "shop", Name: "db-0"}), netip.MustParseAddr("203.0.113.7")
	before.SetSandbox("id", &model.Sandbox{Pod: db, Addrs: before.AddrsOf(db)})
	before.SetResolved(model.Resolution{Pod: db.ID(), Addr: learned}, &model.Names{Fresh: []string{"api.example.com"}})
	before.SetResolved(model.Resolution{Pod: db.ID(), Addr: learned.Next()}, &model.Names{Expired: []string{"old.example.com"}})
	after, err := wire.State(wire.Model(before))
	if err != nil {
		t.Fatal(err)
	}
	if !proto.Equal(wire.Model(before), wire.Model(after)) {
		t.Errorf("the model changed:\n%v\n%v", wire.Model(before), wire.Model(after))
	}
	for to, want := range map[netip.Addr]string{learned: "allow", learned.Next(): "deny"} {
		q, err := explain.Parse(after, &adminv1.ExplainRequest{From: "shop/db-0", To: to.String(), Port: "443"})
		if err != nil || q.Answer().Verdict != want {
			t.Errorf("the verdict for %s, which was learned from DNS, is not %s (%v)", to, want, err)
		}
	}
	for _, tt := range explained {
		req := &adminv1.ExplainRequest{From: tt.from, To: tt.to, Port: tt.port, Domains: []string{"www.example.com"}}
		q1, err1 := explain.Parse(before, req)
		q2, err2 := explain.Parse(after, req)
		if err1 != nil || err2 != nil {
			t.Fatal(err1, err2)
		}
		if want, got := q1.Answer(), q2.Answer(); !proto.Equal(want, got) {
			t.Errorf("got %v\nwant %v", got, want)
		}
	}
}

func TestBadInputExitsTwoAndNamesItsCause(t *testing.T) {
	ask := "explain -f " + explainFile + " --from shop/web --to shop/db-0 --port 80 "
	absent := t.TempDir() + "/absent"
	for line, want := range map[string]string{
		ask + "--from shop/nobody":                                   `from: pod or workload "shop/nobody" not found`,
		ask + "--to node:z":                                          `to: node "z" not found`,
		ask + "--to /web":                                            "is not NAMESPACE/POD",
		ask + "--to 10.0.0.0/8":                                      "one IP address",
		ask + "--from trial/job --to fd00::9":                        "no IP family in common",
		ask + "--from trial/job -6":                                  "do not both have an IPv6 address",
		ask + "--port 0":                                             "from 1 to 65535",
		ask + "--port 65536":                                         "from 1 to 65535",
		ask + "--port http":                                          "a port that the destination names",
		ask + "--port 80/icmp":                                       "tcp, udp or sctp",
		ask + "--port proto:6":                                       "TCP needs a port",
		ask + "-o yaml":                                              "want text, wide or json",
		ask + "-f " + absent:                                         absent,
		ask + "-f " + absent + "\x1b[2J":                             `absent\x1b[2J`,
		ask + "--kubeconfig " + absent:                               "not both",
		"explain --from a/b --to a/b":                                `"port" not set`,
		"status --run-dir " + absent:                                 "cannot reach latchd",
		"flows --follow --run-dir " + absent:                         "cannot reach latchd",
		"flows --verdict maybe --run-dir " + absent:                  `unknown verdict "maybe"`,
		"conntrack --pod web/ --run-dir " + absent:                   "is not NAMESPACE/POD",
		ask + "--port tcp/80":                                        "as in 53/udp",
		ask + "--port 80-90":                                         "not one port",
		ask + "--port 80/":                                           "tcp, udp or sctp",
		ask + "--domain https://api.example.com":                     `domain: "https://api.example.com" is not a name`,
		ask + "--timeout 0":                                          "--timeout must be above zero",
		"flows --port 80/ --run-dir " + absent:                       "tcp, udp or sctp",
		"flows --port 80/icmp --run-dir " + absent:                   "tcp, udp or sctp",
		"flows --port http --run-dir " + absent:                      "only numbers",
		"flows --since -10m --run-dir " + absent:                     "in the future",
		"flows -n shop,data --run-dir " + absent:                     "one namespace",
		"flows --pod shop/* --run-dir " + absent:                     "without wildcards",
		"conntrack --port 53/udp --protocol tcp --run-dir " + absent: "contradicts",
		"explian": "unknown command",
	} {
		if out, errOut, code := runLine(t, "", "latchctl "+line); code != 2 || out != "" || !strings.Contains(errOut, want) {
			t.Errorf("%s: exit %d, want 2 and %q\n%s%s", line, code, want, out, errOut)
		}
	}
}
