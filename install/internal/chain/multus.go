package chain

import (
	"bytes"
	"encoding/json"
	"slices"
)

// unchainedDelegates takes our entry out of the lists that thin Multus embeds in
// its own file. Any other text stays as it is.
func unchainedDelegates(text []byte) []byte {
	type delegating struct{ Delegates []json.RawMessage }
	var file struct {
		delegating
		Plugins []delegating
	}
	_ = json.Unmarshal(text, &file) // what cannot be decoded has no delegates
	for _, p := range append(file.Plugins, file.delegating) {
		for _, delegate := range p.Delegates {
			if c, err := parseConflist(delegate); err == nil && slices.ContainsFunc(c.plugins, plugin.ours) {
				text = bytes.Replace(text, delegate, c.without(), 1)
			}
		}
	}
	return text
}
