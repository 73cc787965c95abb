package cli

import (
	"encoding/xml"
	"fmt"
	"strings"

	"github.com/latch-policy/latch/internal/printable"
)

// testReport is the output of test.
type testReport struct {
	Passed  int          `json:"passed"`
	Failed  int          `json:"failed"`
	Errors  int          `json:"errors"`
	Results []testResult `json:"results"`
}

func (t *testReport) add(r testResult) {
	switch {
	case r.Error != "":
		r.Result = "error"
		t.Errors++
	case r.Failures > 0:
		r.Result = "fail"
		t.Failed++
	default:
		r.Result = "pass"
		t.Passed++
	}
	t.Results = append(t.Results, r)
}

// details are the lines that follow a result.
func (r testResult) details() string {
	text := r.Explanation
	if r.Failures > mostExplained {
		text += fmt.Sprintf("and %d more of the %d pairs of ends\n", r.Failures-mostExplained, r.Pairs)
	}
	if r.Failures == 0 {
		for _, assumption := range r.Assumptions {
			text += "note: " + printable.Text(assumption) + "\n"
		}
	}
	return text
}

func (p *printer) testReport(f format, report testReport) {
	switch f {
	case formatJSON:
		p.document(report)
	case formatJUnit:
		text, err := xml.MarshalIndent(junitOf(report), "", "  ")
		p.write([]byte(xml.Header+string(text)+"\n"), err)
	default:
		for _, r := range report.Results {
			p.linef("%-5s %s:%d: %s", strings.ToUpper(r.Result), r.File, r.Line, r.expectation)
			for line := range strings.Lines(r.details()) {
				p.linef("      %s", strings.TrimSuffix(line, "\n"))
			}
		}
		p.linef("%d passed, %d failed, %d could not be checked", report.Passed, report.Failed, report.Errors)
	}
}

type junitReport struct {
	XMLName xml.Name `xml:"testsuites"`
	Suite   struct {
		Name     string      `xml:"name,attr"`
		Tests    int         `xml:"tests,attr"`
		Failures int         `xml:"failures,attr"`
		Errors   int         `xml:"errors,attr"`
		Cases    []junitCase `xml:"testcase"`
	} `xml:"testsuite"`
}

type junitCase struct {
	Name    string        `xml:"name,attr"`
	Class   string        `xml:"classname,attr"`
	File    string        `xml:"file,attr"`
	Line    int           `xml:"line,attr"`
	Failure *junitProblem `xml:"failure"`
	Error   *junitProblem `xml:"error"`
	Output  string        `xml:"system-out,omitempty"`
}

type junitProblem struct {
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

func junitOf(report testReport) (out junitReport) {
	suite := &out.Suite
	suite.Name, suite.Tests, suite.Failures, suite.Errors = "latchctl test", len(report.Results), report.Failed, report.Errors
	for _, r := range report.Results {
		file := printable.Text(r.File)
		c := junitCase{Name: printable.Text(r.String()), Class: file, File: file, Line: r.Line}
		switch {
		case r.Error != "":
			c.Error = &junitProblem{Message: printable.Text(r.Error)}
		case r.Failures > 0:
			first, _, _ := strings.Cut(r.Explanation, "\n")
			c.Failure = &junitProblem{Message: first, Text: r.details()}
		default:
			c.Output = r.details()
		}
		suite.Cases = append(suite.Cases, c)
	}
	return out
}
