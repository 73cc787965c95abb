package manifest

import (
	"encoding/binary"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
	"github.com/latch-policy/latch/internal/printable"
)

func parseText(text string) (manifest, error) {
	return parseManifest("f", []byte(text), LoadOptions{Workloads: true})
}

var placed = regexp.MustCompile(`^f: line (\d+): .`)

// FuzzManifest checks that a file is refused with a place, or gives sound
// objects that do not depend on how it was saved.
func FuzzManifest(f *testing.F) {
	for _, text := range savedForms {
		f.Add(text)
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
		checkItemByItem(t, text, objects, err)
		if err != nil {
			place := placed.FindStringSubmatch(err.Error())
			if place == nil || objects != nil || printable.Text(err.Error()) != err.Error() {
				t.Fatalf("got %d objects and the error %q", len(objects), err)
			}
			if line, _ := strconv.Atoi(place[1]); line < 1 || line > len(text)+1 {
				t.Fatalf("the error %q is outside the file", err)
			}
			return
		}
		for id, def := range objects {
			checkSound(t, id, def.Object)
		}

		var asJSON []byte
		must.NoError(t, eachDocument([]byte(text), func(v *value) error {
			asJSON = append(v.appendJSON(append(asJSON, '[')), ']')
			return nil
		}))
		forms := map[string]string{"JSON": string(asJSON)}
		if utf8.ValidString(text) && !strings.ContainsAny(text, "\x00\r\ufeff") {
			forms["CRLF and UTF-16"] = inUTF16("\ufeff"+strings.ReplaceAll(text, "\n", "\r\n"), binary.LittleEndian)
		}
		for name, form := range forms {
			again, err := parseText(form)
			if err != nil && !strings.Contains(err.Error(), "nested more") || err == nil && len(again) != len(objects) {
				t.Fatalf("as %s it gives %d objects, not %d: %v", name, len(again), len(objects), err)
			}
			for id, def := range again {
				if !reflect.DeepEqual(def.Object, objects[id].Object) {
					t.Fatalf("as %s, %s differs", name, id)
				}
			}
		}
	})
}

// checkItemByItem reads each document as if it were a long list. That may fail, but never differ.
func checkItemByItem(t *testing.T, text string, want manifest, refusal error) {
	data, err := toUTF8([]byte(text))
	if err != nil || refusal != nil && strings.Contains(refusal.Error(), "nested more") {
		return
	}
	p := parser{opts: LoadOptions{Workloads: true}, objects: manifest{}}
	docs, list := documents(data), new(yamlReader).list
	if startsAsJSON.Match(data) && checkJSON(data) == nil {
		docs, list = jsonValues(piece{data, 1}, ""), listJSON
	}
	for doc := range docs {
		if list(doc, func(v *value) error { return p.document(v, "", "") }) != nil {
			return
		}
	}
	if refusal != nil || len(p.objects) != len(want) {
		t.Fatalf("item by item it gives %d objects; whole, %d and the error %v", len(p.objects), len(want), refusal)
	}
	for id, def := range p.objects {
		if !def.Equal(want[id].Object) {
			t.Fatalf("item by item, %s differs", id)
		}
	}
}

func checkSound(t *testing.T, id model.ObjectID, m model.Object) {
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

// TestNoMisspeltFieldIsIgnored spoils each key of a file in turn.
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
		for _, slip := range []string{key + "s", key[1:], strings.ToUpper(key[:1]) + key[1:]} {
			if _, err := parseText(text[:at[0]] + slip + text[at[1]-1:]); err == nil {
				t.Errorf("%q for %q on line %d is ignored", slip, key, lineAt([]byte(text), at[0]))
			}
		}
	}
}
