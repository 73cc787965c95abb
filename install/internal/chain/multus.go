package chain

import (
	"bytes"
	"encoding/json"
	"path/filepath"
	"slices"

	"github.com/latch-policy/latch/internal/settings"
)

func isMultus(kind string) bool { return kind == "multus" || kind == "multus-shim" }

// delegation is how Multus names the primary.
type delegation struct {
	Delegates      []json.RawMessage // thin Multus embeds its configuration
	ClusterNetwork string            // thick Multus has its path
}

func delegations(text []byte) []delegation {
	var file struct {
		delegation
		Plugins []delegation
	}
	_ = json.Unmarshal(text, &file) // what cannot be decoded delegates nothing
	return append(file.Plugins, file.delegation)
}

// delegatedKinds returns the types of the plugins that Multus runs for every pod.
func delegatedKinds(text []byte, later []string) (kinds []string) {
	for _, d := range delegations(text) {
		for _, file := range later {
			if filepath.Base(file) == filepath.Base(d.ClusterNetwork) {
				s, _ := readAtMost(file, settings.MaxFileSize)
				d.Delegates = append(d.Delegates, s.text)
			}
		}
		for _, delegate := range d.Delegates {
			if kind, err := pluginKind(delegate); err == nil {
				kinds = append(kinds, kind)
			} else if c, err := parseConflist(delegate); err == nil {
				kinds = append(kinds, c.kinds()...)
			}
		}
	}
	return kinds
}

// unchainedDelegates takes our entry out of the lists that Multus embeds. Any other text stays as it is.
func unchainedDelegates(text []byte) []byte {
	for _, d := range delegations(text) {
		for _, delegate := range d.Delegates {
			if c, err := parseConflist(delegate); err == nil && slices.ContainsFunc(c.plugins, plugin.ours) {
				text = bytes.Replace(text, delegate, c.without(), 1)
			}
		}
	}
	return text
}
