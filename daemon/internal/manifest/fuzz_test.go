package manifest

import (
	"encoding/binary"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

func parseText(saved string) (objectSet, error) {
	text, err := readText(strings.NewReader(saved))
	if err != nil {
		return nil, err
	}
	m, err := parseManifest(text, LoadOptions{Workloads: true})
	return m.objects, err
}

// FuzzManifest checks that a file is refused, or gives valid objects that do
// not depend on its encoding and line endings.
func FuzzManifest(f *testing.F) {
	for _, text := range savedForms {
		f.Add(text[:min(len(text), 4096)])
	}
	for _, file := range []string{"pods.yaml", "policies.yaml"} {
		text, err := os.ReadFile("../../../examples/" + file)
		must.NoError(f, err)
		f.Add(string(text))
	}
	f.Add(clusterPolicyText + "  egress: [{action: Accept, to: [domainNames: [a.example]], protocols: [tcp: {destinationPort: {number: 1}}]}]")
	f.Add(strings.Replace(cleanPolicy, "    ports", "   ports", 1))
	indented := "  " + strings.ReplaceAll(asItem(cleanPod), "\n", "\n  ") + "\n"
	f.Add("apiVersion: v1\nkind: List\nitems:\n" + indented + asItem(cleanPolicy))
	f.Add("--- # All.\n" + asItem(cleanPod) + asItem(cleanPolicy))
	f.Add(`{"apiVersion": "v1", "items": [` + podJSON + "," + policyJSON + `], "kind": "List"}`)
	f.Fuzz(func(t *testing.T, text string) {
		objects, err := parseText(text)
		if err != nil {
			return
		}
		for id, object := range objects {
			checkValid(t, id, object)
		}
		if !utf8.ValidString(text) || strings.ContainsAny(text, "\r\ufeff") {
			return
		}
		again, err := parseText(inUTF16("\ufeff"+strings.ReplaceAll(text, "\n", "\r\n"), binary.LittleEndian))
		if err != nil || !reflect.DeepEqual(again, objects) {
			t.Fatalf("in UTF-16 with CRLF it gives other objects, or the error %v", err)
		}
	})
}

func checkValid(t *testing.T, id model.ObjectID, m model.Object) {
	if id.Name == "" || m == (model.Object{}) {
		t.Fatalf("%s is %+v", id, m)
	}
	if m.Policy == nil {
		return
	}
	for _, rule := range slices.Concat(m.Policy.Sides[0].Rules, m.Policy.Sides[1].Rules) {
		backwards := slices.ContainsFunc(rule.Ports, func(p model.Port) bool { return p.First > p.Last })
		raw := slices.ContainsFunc(rule.Peers, func(p model.Peer) bool {
			return p.Block != nil && (!p.Block.Net.IsValid() || p.Block.Net != p.Block.Net.Masked() || p.Block.Net.Addr().Is4In6())
		})
		if backwards || raw || rule.AnyPort != (len(rule.Ports) == 0) {
			t.Fatalf("%s has the rule %+v", id, rule)
		}
	}
}

// TestNoMisspeltFieldIsIgnored misspells each key of a file in turn.
func TestNoMisspeltFieldIsIgnored(t *testing.T) {
	text := clean + "---\n" + clusterPolicyText + `  egress:
  - action: Accept
    to: [{pods: {namespaceSelector: {}, podSelector: {matchExpressions: [{key: a, operator: In, values: [b]}]}}}]
    protocols: [{udp: {destinationPort: {range: {start: 1, end: 2}}}}]
`
	_, err := parseText(text)
	must.NoError(t, err)
	for _, at := range regexp.MustCompile(`\w+:`).FindAllStringIndex(text, -1) {
		key := text[at[0] : at[1]-1]
		if key == "app" {
			continue // A label's name is the author's own.
		}
		for _, typo := range []string{key + "s", key[1:], strings.ToUpper(key[:1]) + key[1:]} {
			if _, err := parseText(text[:at[0]] + typo + text[at[1]-1:]); err == nil {
				t.Errorf("%q for %q on line %d is ignored", typo, key, 1+strings.Count(text[:at[0]], "\n"))
			}
		}
	}
}
