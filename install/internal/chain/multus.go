package chain

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/latch-policy/latch/internal/settings"
)

// ErrRestartMultus means that Latch has done its part, and Multus has yet to read the primary's list again.
var ErrRestartMultus = errors.New("restart Multus's pod on this node, and let it take the first file after its own for the default network")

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

// checkMultus fails if Multus comes first, and would not run the primary's list as the
// plans leave it. Its file is never edited, since Multus writes that anew at each start.
func checkMultus(plans []plan) error {
	first, last := plans[0], plans[len(plans)-1]
	if first.owner != multus {
		return nil
	}
	if c, err := parseFile(first.source, first.old.text); err == nil && c.entry() != nil {
		return nil // release 0.1.0 chained behind Multus, and that holds until Multus restarts
	}
	c, _ := parseConflist(defaultNetwork(plans)) // a single plugin has no entry either
	if c.entry() == nil {
		return fmt.Errorf("%s: Multus starts pods without Latch: %w", first.source, ErrRestartMultus)
	}
	digest, _ := settings.Digest(last.text) // plans has parsed it
	if origin := settings.OriginOf(c.entry()); last.copy != "" && origin.Copy != "" && origin.Digest != digest {
		return fmt.Errorf("%s: Multus has the settings from before %s changed: %w", first.source, last.source, ErrRestartMultus)
	}
	return nil
}

// defaultNetwork returns the list that Multus runs for every pod, or nil if it is in none of the plans.
func defaultNetwork(plans []plan) []byte {
	for _, d := range delegations(plans[0].old.text) {
		if len(d.Delegates) > 0 && d.ClusterNetwork == "" {
			return d.Delegates[0]
		}
		// Multus's container has the directory at another path.
		for _, p := range plans[1:] {
			switch filepath.Join(filepath.Dir(p.source), filepath.Base(d.ClusterNetwork)) {
			case p.source:
				return p.text
			case p.copy:
				return p.copyText
			}
		}
	}
	return nil
}

// multusNeedsPlugin reports whether Multus has recorded a running pod's list with our entry, to stop the pod with it.
func (n Node) multusNeedsPlugin() bool {
	records, _ := list(filepath.Join(n.CacheDir, "multus")) // most nodes have none
	return slices.ContainsFunc(records, func(path string) bool {
		record, _ := read(path) // its subdirectories are no records
		return bytes.Contains(record.text, []byte(`"`+pluginName+`"`))
	})
}

// unchainedDelegates takes our entry out of the lists that Multus embeds. Any other text stays as it is.
func unchainedDelegates(text []byte) []byte {
	for _, d := range delegations(text) {
		for _, delegate := range d.Delegates {
			if c, err := parseConflist(delegate); err == nil && c.entry() != nil {
				text = bytes.Replace(text, delegate, c.without(), 1)
			}
		}
	}
	return text
}
