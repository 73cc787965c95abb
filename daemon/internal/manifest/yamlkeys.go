package manifest

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	goyaml "go.yaml.in/yaml/v2"
)

// parseYAML covers the two ways in which YAMLToJSON loses text: it stops
// after the first value, and keeps only the last of two equal keys. Its strict
// form will not do, since that refuses duplicates in objects that Latch skips,
// and any key that overrides one from a merge key.
func parseYAML(text []byte) (tree any, _ error) {
	decoder := goyaml.NewDecoder(bytes.NewReader(text))
	var root keyTree
	if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	if err := decoder.Decode(new(keyTree)); !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("%w: is a line of --- missing?", cmp.Or(err, errors.New("two documents run together")))
	}
	return root.value, nil
}

// keyTree decodes every mapping as a MapSlice, which keeps duplicate keys.
type keyTree struct{ value any }

func (t *keyTree) UnmarshalYAML(unmarshal func(any) error) error {
	var items []keyTree
	if err := unmarshal(&items); !isTypeError(err) {
		list := make([]any, len(items))
		for i, item := range items {
			list[i] = item.value
		}
		t.value = list
		return err
	}
	var mapping goyaml.MapSlice
	if err := unmarshal(&mapping); !isTypeError(err) {
		t.value = mapping
		return err
	}
	return nil
}

func isTypeError(err error) bool {
	_, ok := errors.AsType[*goyaml.TypeError](err)
	return ok
}

// appendKeys writes a tree as JSON, with every duplicate key and with null for each scalar.
func appendKeys(out []byte, value any) []byte {
	comma := []byte(",")
	switch value := value.(type) {
	case goyaml.MapSlice:
		out = append(out, '{')
		for _, item := range value {
			key, _ := json.Marshal(fmt.Sprint(item.Key)) // A string always encodes.
			out = append(append(out, key...), ':')
			out = append(appendKeys(out, item.Value), ',')
		}
		return append(bytes.TrimSuffix(out, comma), '}')
	case []any:
		out = append(out, '[')
		for _, item := range value {
			out = append(appendKeys(out, item), ',')
		}
		return append(bytes.TrimSuffix(out, comma), ']')
	}
	return append(out, "null"...)
}
