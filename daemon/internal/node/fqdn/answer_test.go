package fqdn

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"github.com/latch-policy/latch/internal/must"
)

// answer is packed by another library than the one that reads it.
func answer(t testing.TB, name string, records ...string) *dns.Msg {
	t.Helper()
	m := new(dns.Msg).SetQuestion(name, dns.TypeA)
	m.Response, m.Compress = true, true
	for _, text := range records {
		record, err := dns.NewRR(text)
		must.NoError(t, err)
		m.Answer = append(m.Answer, record)
	}
	return m
}

func pack(t testing.TB, m *dns.Msg) []byte {
	t.Helper()
	message, err := m.Pack()
	must.NoError(t, err)
	return message
}

func describe(found records) string {
	var lines []string
	for _, b := range found.bindings {
		lines = append(lines, fmt.Sprintf("%s %s %.0f", b.name, b.addr, b.ttl.Seconds()))
	}
	slices.Sort(lines)
	return strings.Join(lines, "; ")
}

var answers = []struct {
	name, question string
	records        []string
	want           string
}{
	{"both families", "a.test.", []string{"a.test. 30 A 192.0.2.1", "a.test. 40 AAAA 2001:db8::1"}, "a.test 192.0.2.1 30; a.test 2001:db8::1 40"},
	{"no records", "a.test.", nil, ""},
	{"case", "A.Test.", []string{"a.TEST. 9 CNAME B.test.", "b.tesT. 9 A 192.0.2.1"}, "a.test 192.0.2.1 9; b.test 192.0.2.1 9"},
	{
		"a name lasts as long as the shortest link after it", "a.test.",
		[]string{"c.test. 60 A 192.0.2.1", "b.test. 10 CNAME c.test.", "a.test. 300 CNAME b.test."},
		"a.test 192.0.2.1 10; b.test 192.0.2.1 10; c.test 192.0.2.1 60",
	},
	{"a loop", "a.test.", []string{"a.test. 9 CNAME b.test.", "b.test. 9 CNAME a.test.", "a.test. 9 A 192.0.2.1", "b.test. 9 A 192.0.2.2"}, ""},
	{"an alias that leads nowhere", "a.test.", []string{"a.test. 9 CNAME b.test.", "c.test. 9 A 192.0.2.1"}, ""},
	{
		"unrelated records", "a.test.",
		[]string{"x.test. 9 A 192.0.2.9", "y.test. 9 CNAME a.test.", `a.test. 9 TXT "x"`, `a.test. 9 TYPE999 \# 1 00`, "a.test. 9 A 192.0.2.1"},
		"a.test 192.0.2.1 9",
	},
	{"records without an address", "a.test.", []string{"a.test. 9 A", "a.test. 9 AAAA", "a.test. 9 A 192.0.2.1"}, "a.test 192.0.2.1 9"},
	{"another class", "a.test.", []string{"a.test. 9 CH A 192.0.2.1"}, ""},
	{"a TTL with its top bit set is zero", "a.test.", []string{"a.test. 2147483648 A 192.0.2.1"}, "a.test 192.0.2.1 0"},
	{"a mapped address", "a.test.", []string{"a.test. 9 AAAA ::ffff:192.0.2.1"}, "a.test 192.0.2.1 9"},
	{"a dot inside a label", `a\.good.test.`, []string{`a\.good.test. 9 A 192.0.2.1`}, ""},
	{"control bytes and the Kelvin sign", `\027\226\132\170.test.`, []string{`\027\226\132\170.test. 9 A 192.0.2.1`}, `\027\226\132\170.test 192.0.2.1 9`},
}

func TestWhatAnAnswerTeaches(t *testing.T) {
	for _, c := range answers {
		if got := describe(readAnswer(pack(t, answer(t, c.question, c.records...)))); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestOnlySuccessfulAnswersToOneQuestionTeach(t *testing.T) {
	for name, spoil := range map[string]func(*dns.Msg){
		"a query":            func(m *dns.Msg) { m.Response = false },
		"an update":          func(m *dns.Msg) { m.Opcode = dns.OpcodeUpdate },
		"a failure":          func(m *dns.Msg) { m.Rcode = dns.RcodeNameError },
		"no question":        func(m *dns.Msg) { m.Question = nil },
		"two questions":      func(m *dns.Msg) { m.Question = append(m.Question, m.Question[0]) },
		"additional records": func(m *dns.Msg) { m.Answer, m.Extra = nil, m.Answer },
	} {
		m := answer(t, "a.test.", "a.test. 9 A 192.0.2.1")
		spoil(m)
		if readAnswer(pack(t, m)).bindings != nil {
			t.Errorf("%s taught an address", name)
		}
	}
}

func TestAChainMayHaveSixteenLinks(t *testing.T) {
	for links, want := range map[int]int{16: 17, 17: 0} {
		records := []string{fmt.Sprintf("n%d.test. 9 A 192.0.2.1", links)}
		for i := range links {
			records = append(records, fmt.Sprintf("n%d.test. 9 CNAME n%d.test.", i, i+1))
		}
		if got := readAnswer(pack(t, answer(t, "n0.test.", records...))).bindings; len(got) != want {
			t.Errorf("%d links taught %d names, want %d", links, len(got), want)
		}
	}
}

func TestAMessageCutShortTeachesItsWholeRecords(t *testing.T) {
	message := pack(t, answer(t, "a.test.", "a.test. 9 A 192.0.2.1", "a.test. 9 A 192.0.2.2"))
	const recordSize = 16
	for length := range len(message) {
		want := ""
		if length >= len(message)-recordSize {
			want = "a.test 192.0.2.1 9"
		}
		if got := describe(readAnswer(message[:length])); got != want {
			t.Errorf("%d of %d bytes: got %q, want %q", length, len(message), got, want)
		}
	}
}

func FuzzAnswer(f *testing.F) {
	for _, c := range answers {
		f.Add(pack(f, answer(f, c.question, c.records...)))
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		// Where the other library can read the message, it must find each address among the answers.
		var other dns.Msg
		readable := other.Unpack(message) == nil
		for _, b := range readAnswer(message).bindings {
			listed := slices.ContainsFunc(other.Answer, func(r dns.RR) bool {
				addr, _ := netip.ParseAddr(strings.TrimPrefix(r.String(), r.Header().String()))
				return addr.Unmap() == b.addr && r.Header().Class == dns.ClassINET && b.ttl.Seconds() <= float64(r.Header().Ttl)
			})
			if readable && (!listed || !other.Response || other.Rcode&0xf != dns.RcodeSuccess) {
				t.Errorf("learned %s for %s from\n%s", b.addr, b.ttl, &other)
			}
			unfit := strings.ContainsFunc(b.name, func(r rune) bool { return r <= ' ' || r > '~' || 'A' <= r && r <= 'Z' })
			if unfit || b.ttl < 0 || b.addr == (netip.Addr{}) || b.addr.Is4In6() || !strings.Contains(string(message), string(b.addr.AsSlice())) {
				t.Errorf("learned %q %s for %s", b.name, b.addr, b.ttl)
			}
		}
	})
}
