package manifest

import (
	"reflect"
	"strings"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model/modeltest"
	"github.com/latch-policy/latch/internal/must"
)

// Two of these items make a list too large to parse whole. Their text looks like structure.
var (
	bulk     = strings.Repeat("x", maxObjectSize/2)
	bulkYAML = asItem("kind: Secret\napiVersion: v1\na: |\n  ---\n  items:\n  - " + bulk)
	bulkJSON = `{"kind": "Secret", "apiVersion": "v1", "a": "\"]}, \\", "b": "` + bulk + `"}`
)

func longYAML(items ...string) string {
	return bulkYAML + "# A comment.\n\n" + bulkYAML + strings.Join(items, "")
}

func TestALongListReadsLikeAShortOne(t *testing.T) {
	want, err := loadText(clean, LoadOptions{})
	must.NoError(t, err)
	items := longYAML(asItem(cleanPod), asItem(cleanPolicy))
	array := "[" + strings.Join([]string{bulkJSON, "null", podJSON, bulkJSON, policyJSON}, " ,\n") + "]"
	untyped := strings.TrimPrefix(cleanPod, "apiVersion: v1\nkind: Pod\n")
	for name, text := range map[string]string{
		"kubectl":      "apiVersion: v1\nitems:\n" + items + "kind: List\nmetadata:\n  resourceVersion: \"\"\n",
		"indented":     strings.ReplaceAll("---\nkind: List\napiVersion: v1\nitems: # All.\n  "+strings.ReplaceAll(items, "\n", "\n  ")+"\n...\n", "\n", "\r\n"),
		"typed":        "items:\n" + longYAML(asItem(untyped)) + "apiVersion: v1\nkind: PodList\n---\n" + cleanPolicy,
		"bare":         "---\n" + items,
		"bare, titled": "--- # All.\n" + items,
		"a % in text":  "kind: Secret\napiVersion: v1\na: \"b\n%c\"\n---\n" + clean,
		"kubectl JSON": `{"apiVersion":"v1","items":` + array + `,"kind":"List","metadata":{}}`,
		"JSON array":   array,
	} {
		if got, err := loadText(text, LoadOptions{}); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %s, %v, or objects that differ", name, modeltest.Summary(got), err)
		}
	}
}

func TestAFaultInALongListIsRefusedWithItsPlace(t *testing.T) {
	const head = "apiVersion: v1\nkind: List\nitems:\n" // and 14 lines of bulk
	array := "[" + bulkJSON + ",\n" + bulkJSON + ",\n"
	for _, c := range []struct{ text, want string }{
		{head + longYAML(asItem(strings.Replace(cleanPolicy, "from:", "form:", 1))), `line 28: NetworkPolicy default/web: unknown field`},
		{head + longYAML("- a: 1\n b: 2\n"), `line 19: did not find expected`},
		{head + longYAML("- {kind: Secret, apiVersion: v1, a: '\n", asItem(cleanPod), "- '}\n"), `line 18: found unexpected end of stream`},
		{head + longYAML() + "items: []\n", `line 18: duplicate key "items", first at line 3`},
		{head + "  " + strings.ReplaceAll(longYAML(), "\n", "\n  ") + "\n" + asItem(cleanPolicy), `line 19: an item is indented unlike`},
		{"# A comment.\r- {kind: Secret, apiVersion: v1}\r\n" + longYAML(), `a list this long must be laid out`},
		{strings.TrimSuffix(policyJSON, "}") + `, "items": [` + strings.Repeat(" ", maxObjectSize) + "]}", `more than 8 MiB in one object`},
		{head + longYAML() + "kind: List\n", `line 18: duplicate key "kind", first at line 2`},
		{head + longYAML() + "item: []\n", `line 18: List: unknown field "item"`},
		{head + longYAML() + "metadata: " + bulk, `only 4 KiB beside its items`},
		{"a: '\n" + head + longYAML() + "'", `found unexpected end of stream`},
		{cleanPod + "items:\n" + longYAML(), `line 8: Pod default/web: unknown field "items"`},
		{longYAML() + cleanPolicy, `line 15: expected an item of the list`},
		{array + strings.Replace(policyJSON, `"from"`, `"form"`, 1) + "]", `line 4: NetworkPolicy default/web: unknown field`},
		{array + policyJSON + "}", `line 4: invalid character '}' after array element`},
		{`{"items": ` + array + `{}], "items": []}`, `line 3: duplicate key "items", first at line 1`},
		{`{"item": ` + array + `{}]}`, `line 1: more than 8 MiB in one object`},
	} {
		if _, err := loadText(c.text, LoadOptions{}); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got  %v\nwant %s", err, c.want)
		}
	}
}
