package cli

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	yaml "go.yaml.in/yaml/v3"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/manifest"
)

// expectation is one entry of a test file.
type expectation struct {
	File    string   `json:"file"`
	Line    int      `json:"line"`
	Name    string   `json:"name,omitempty"`
	From    string   `json:"from"`
	To      string   `json:"to"`
	Port    string   `json:"port"`
	Domains []string `json:"domains,omitempty"`
	IPv6    bool     `json:"ipv6,omitempty"`
	Expect  string   `json:"expect"`
}

func (e expectation) String() string {
	text := fmt.Sprintf("%s %s -> %s %s", e.Expect, e.From, e.To, e.Port)
	if e.Name != "" {
		return fmt.Sprintf("%s (%s)", e.Name, text)
	}
	return text
}

const entryForm = "{from: END, to: END, port: PORT, expect: allow or deny}"

// readExpectations reads a YAML or JSON list, or several. name is the file's, for people.
func readExpectations(name string, r io.Reader) (all []expectation, _ error) {
	decoder := yaml.NewDecoder(manifest.UTF8(r))
	for {
		var document yaml.Node
		err := decoder.Decode(&document)
		switch {
		case errors.Is(err, io.EOF) && len(all) == 0:
			return nil, fmt.Errorf("%s has no tests: write a list of %s", name, entryForm)
		case errors.Is(err, io.EOF):
			return all, nil
		case err != nil:
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		list := document.Content[0]
		if list.Kind != yaml.SequenceNode && list.Tag != "!!null" {
			return nil, fmt.Errorf("%s:%d: this is not a list of %s; manifests go after -f", name, list.Line, entryForm)
		}
		for _, entry := range list.Content {
			e, err := parseExpectation(entry)
			if err != nil {
				return nil, fmt.Errorf("%s:%d: %w", name, entry.Line, err)
			}
			e.File, e.Line = name, entry.Line
			all = append(all, e)
		}
	}
}

func parseExpectation(entry *yaml.Node) (e expectation, err error) {
	// As strings, values stay as they were typed: 0443 is not octal, and no is not false.
	var fields map[string]string
	if err := entry.Decode(&fields); err != nil {
		return e, fmt.Errorf("an entry is %s, with one value for each key: %s", entryForm, strings.Join(strings.Fields(err.Error()), " "))
	}
	var domain, ipv6 string
	required := []string{"from", "to", "port", "expect"}
	known := map[string]*string{"from": &e.From, "to": &e.To, "port": &e.Port, "expect": &e.Expect, "name": &e.Name, "domain": &domain, "ipv6": &ipv6}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		if known[key] == nil {
			return e, fmt.Errorf("unknown key %q: use %s, and perhaps name, domain or ipv6", key, strings.Join(required, ", "))
		}
		*known[key] = strings.TrimSpace(fields[key])
	}
	for _, key := range required {
		if *known[key] == "" {
			return e, fmt.Errorf("%s is missing: an entry is %s", key, entryForm)
		}
	}
	e.Expect = strings.ToLower(e.Expect)
	if e.Expect != adminv1.VerdictAllow && e.Expect != adminv1.VerdictDeny {
		return e, fmt.Errorf("expect is allow or deny, not %q", fields["expect"])
	}
	if domain != "" {
		e.Domains = strings.Split(domain, ",")
	}
	e.IPv6, err = strconv.ParseBool(ipv6)
	if err != nil && ipv6 != "" {
		return e, fmt.Errorf("ipv6 is true or false, not %q", ipv6)
	}
	return e, nil
}
