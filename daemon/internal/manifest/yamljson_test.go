package manifest

import (
	"bytes"
	"testing"

	"sigs.k8s.io/yaml"
)

func FuzzPlainJSONIsWhatKubectlReads(f *testing.F) {
	for text, plain := range map[string]bool{
		"b: {z: [], a: {}, m: [1, {k: ~}]}\na: x":                                     true,
		"a: [80.0, 1e3, 0x10, 010, 1_0, 18446744073709551615, yes, 'no', 2030-01-02]": true,
		"a: \"<\\t\\u2028\\\"é&\"\n'': |\n  x\n":                                      true,
		"a: &x {b: 1}\nc: *x":                                                         true,
		"a: {b: 1, b: 2}":                                                             false,
		"a: [{1: x}]":                                                                 false,
		"on: x":                                                                       false,
		"a: .nan":                                                                     false,
		"a: {b: 1, <<: {b: 2}}":                                                       false,
		"a: !!binary gA==":                                                            false,
		"[a]":                                                                         false,
	} {
		f.Add(text)
		if tree, err := parseYAML([]byte(text)); err != nil || (plainJSON([]byte(text), tree) != nil) != plain {
			f.Errorf("%q: want plain to be %t: %v", text, plain, err)
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		tree, _ := parseYAML([]byte(text))
		if got := plainJSON([]byte(text), tree); got != nil {
			if want, err := yaml.YAMLToJSON([]byte(text)); err != nil || !bytes.Equal(got, want) {
				t.Errorf("got %s, want %s: %v", got, want, err)
			}
		}
	})
}
