package manifest

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"

	goyaml "go.yaml.in/yaml/v2"
)

// plainJSON converts the tree that was parsed for a document's keys, which saves
// parsing it again. It returns nil unless the document is a mapping without merge
// keys or tags, in which all keys are strings and none is repeated.
func plainJSON(text []byte, tree any) []byte {
	if _, isMapping := tree.(goyaml.MapSlice); !isMapping || bytes.Contains(text, []byte("<<")) || bytes.Contains(text, []byte("!")) {
		return nil
	}
	return appendJSON(make([]byte, 0, len(text)), tree)
}

// appendJSON writes what YAMLToJSON would, or returns nil.
func appendJSON(out []byte, value any) []byte {
	comma := []byte(",")
	switch value := value.(type) {
	case goyaml.MapSlice:
		if slices.ContainsFunc(value, func(item goyaml.MapItem) bool { _, ok := item.Key.(string); return !ok }) {
			return nil
		}
		items := slices.SortedFunc(slices.Values(value), func(a, b goyaml.MapItem) int { return strings.Compare(a.Key.(string), b.Key.(string)) })
		out = append(out, '{')
		for i, item := range items {
			out = appendJSON(append(appendJSON(out, item.Key), ':'), item.Value)
			if out == nil || i > 0 && item.Key == items[i-1].Key {
				return nil
			}
			out = append(out, ',')
		}
		return append(bytes.TrimSuffix(out, comma), '}')
	case []any:
		out = append(out, '[')
		for _, item := range value {
			out = appendJSON(out, item)
			if out == nil {
				return nil
			}
			out = append(out, ',')
		}
		return append(bytes.TrimSuffix(out, comma), ']')
	case string:
		if !strings.ContainsFunc(value, func(r rune) bool {
			return r < ' ' || r > '~' || r == '"' || r == '\\' || r == '<' || r == '>' || r == '&'
		}) {
			return append(append(append(out, '"'), value...), '"')
		}
	}
	scalar, err := json.Marshal(value)
	if err != nil {
		return nil
	}
	return append(out, scalar...)
}
