package cli

import (
	"encoding/json"
	"encoding/xml"
	"strings"
	"testing"

	"github.com/latch-policy/latch/internal/must"
)

const testLine = "latchctl test -f " + servicesFile + " -"

func TestAnExpectationHoldsOnlyForEveryPodAndBackend(t *testing.T) {
	for entry, tt := range map[string]struct {
		code int
		want string
	}{
		"from: shop/web, to: service:shop/stable, port: 80, expect: allow":                  {0, "PASS  standard input:1: allow shop/web -> service:shop/stable 80\n1 passed"},
		"from: shop/web, to: service:shop/stable, port: 80, expect: deny":                   {1, "allow, by NetworkPolicy shop/api ingress[0]"},
		"from: shop/web, to: service:shop/api, port: 80, expect: allow":                     {1, "it depends on the backend"},
		"from: shop/web, to: service:shop/api, port: 80, expect: deny":                      {1, "it depends on the backend"},
		"from: shop/*, to: data/cache, port: 6379, expect: deny":                            {0, "PASS"},
		"from: shop/*, to: data/*, port: 5432, expect: deny":                                {1, "allow to data/db-0"},
		"from: shop/*, to: data/*, port: 1, expect: allow":                                  {1, "and 3 more of the 6 pairs"},
		"from: data/*, to: data/*, port: 5432, expect: deny":                                {0, "PASS"},
		"from: shop/*, to: service:shop/api, port: 80/udp, expect: deny":                    {2, "not among those of Service"},
		"from: shop/batch, to: stable.shop, port: 80, expect: deny":                         {1, "allow to backend"},
		"from: shop/web, to: 10.96.0.99, port: 1, expect: deny":                             {0, "note: if it is a Service's address"},
		"from: shop/web, to: 198.51.100.1, port: 1, domain: pay.example.com, expect: allow": {0, "PASS"},
		"from: shop/web, to: shop/batch, port: 1, ipv6: true, expect: allow":                {2, "do not both have an IPv6 address"},
		"from: shop/web, to: service:shop/empty, port: 80, expect: allow":                   {1, "has no backends"},
		"from: shop/web, to: service:shop/empty, port: 80, expect: deny":                    {2, "so no policy is tested"},
		"from: shpo/*, to: shop/web, port: 80, expect: deny":                                {2, "standard input:1: from: shpo/* matches nothing"},
		"from: shop/web, to: shop/absent, port: 80, expect: deny":                           {2, `"shop/absent" not found`},
		"from: shop/web, to: shop/batch, port: 80":                                          {2, "expect is missing"},
		"from: shop/web, to: shop/batch, port: 80, expect: yes":                             {2, `expect is allow or deny, not "yes"`},
		"from: shop/web, to: shop/batch, port: 80, expect: allow, protocol: udp":            {2, `unknown key "protocol"`},
		"from: shop/web, to: shop/batch, port: [80, 81], expect: allow":                     {2, "one value for each key"},
		"from: shop/web, to: shop/batch, port: 80, expect: allow, expect: deny":             {2, "already defined"},
		`name: "a\e[2J", from: shop/web, to: shop/batch, port: 80, expect: allow`:           {0, `a\x1b[2J (allow`},
	} {
		out, errOut, code := runLine(t, "- {"+entry+"}", testLine)
		if code != tt.code || !strings.Contains(out+errOut, tt.want) {
			t.Errorf("%s: exit %d, want %d and %q\n%s%s", entry, code, tt.code, tt.want, out, errOut)
		}
	}
}

func TestAFileWithoutTestsIsAnError(t *testing.T) {
	for text, want := range map[string]string{
		"": "has no tests", "# Later.\n": "has no tests", "[]": "has no tests", "---\n": "has no tests",
		"kind: Pod\n": "standard input:1: this is not a list", "- a: b\n c": "standard input: yaml: line", "-\n": "from is missing",
	} {
		if _, errOut, code := runLine(t, text, testLine); code != 2 || !strings.Contains(errOut, want) {
			t.Errorf("%q: exit %d, %s", text, code, errOut)
		}
	}
}

const threeTests = `- {from: shop/web, to: "service:shop/stable", port: 80, expect: allow}
- {name: "<a> & b", from: shop/web, to: data/db-1, port: 5432, expect: allow}
- {from: shop/absent, to: shop/web, port: 80, expect: deny}
`

func TestTestFilesAsPeopleSaveThemGiveTheSameReport(t *testing.T) {
	want, _, _ := runLine(t, threeTests, testLine)
	for name, text := range map[string]string{
		"CRLF and a mark": "\ufeff" + strings.ReplaceAll(threeTests, "\n", "\r\n"),
		"UTF-16":          "\xff\xfe" + strings.Join(strings.Split(threeTests, ""), "\x00") + "\x00",
		"case and spaces": strings.ReplaceAll(strings.ReplaceAll(threeTests, "allow", "Allow"), "port: 80", "port: ' 80 '"),
		"an empty end":    threeTests + "---\n",
	} {
		if got, _, code := runLine(t, text, testLine); got != want || code != 2 || !strings.Contains(got, "1 passed, 1 failed, 1 could not") {
			t.Errorf("%s: exit %d\n%s\nwant\n%s", name, code, got, want)
		}
	}
}

func TestResultsComeAsJUnitAndJSON(t *testing.T) {
	out, _, code := runLine(t, threeTests, testLine+" -o junit")
	var junit junitReport
	must.NoError(t, xml.Unmarshal([]byte(out), &junit))
	suite := junit.Suite
	if code != 2 || suite.Tests != 3 || suite.Failures != 1 || suite.Errors != 1 {
		t.Fatalf("exit %d\n%s", code, out)
	}
	passed, failed, broken := suite.Cases[0], suite.Cases[1], suite.Cases[2]
	if passed.Failure != nil || failed.Line != 2 || !strings.HasPrefix(failed.Name, "<a> & b") ||
		!strings.Contains(failed.Failure.Text, "isolated by NetworkPolicy data/closed") || !strings.Contains(broken.Error.Message, "not found") {
		t.Errorf("the cases are wrong:\n%s", out)
	}

	out, _, _ = runLine(t, threeTests, testLine+" -o json")
	var report testReport
	must.NoError(t, json.Unmarshal([]byte(out), &report))
	if report.Passed != 1 || report.Results[1].Result != "fail" || report.Results[1].To != "data/db-1" {
		t.Errorf("the report is wrong:\n%s", out)
	}
}
