package chain

import (
	"encoding/json"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/latch-policy/latch/internal/settings"
)

// earlyCopy sorts before the files of primaries, so a new one cannot displace it. It
// sorts after 00-multus.* and 02-istio-cni.conflist, which are made from the next file.
const earlyCopy = "03-copy" + settings.CopySuffix

// copyName returns a path that sorts between two files. previous may be empty.
func copyName(previous, source string) string {
	if early := filepath.Join(filepath.Dir(source), earlyCopy); previous < early && early < source {
		return early
	}
	return strings.TrimSuffix(source, filepath.Ext(source)) + settings.CopySuffix
}

// renewCopy returns what the copy at path is to hold. file is the text of the
// primary's file, and chained the same as a list with our entry.
func (n Node) renewCopy(path string, file, chained []byte) ([]byte, error) {
	source, err := parseConflist(chained)
	if err != nil {
		return nil, err
	}
	digest, err := settings.Digest(file)
	if err != nil {
		return nil, err
	}
	var fields map[string]any
	if err := json.Unmarshal(source.entry(), &fields); err != nil {
		return nil, err
	}
	fields["args"] = map[string]settings.Origin{"latch": {Copy: path, Digest: digest, Types: source.kinds()}}
	entry, err := json.Marshal(fields)
	if err != nil {
		return nil, err
	}
	merged, err := merge(source, digest, path)
	if err != nil {
		return nil, err
	}
	if !sameJSON(merged.entry(), entry) {
		return merged.splice(merged.separated(entry)), nil
	}
	return merged.with(newEntry(n.RunDir)), nil
}

// merge returns the primary's list with the changes that other programs, such as
// Istio, have made to the copy at path. While the primary's settings stay the same,
// that is the copy. After a change, the plugins that they added are carried over.
func merge(source conflist, digest, path string) (conflist, error) {
	old, ok := readCopy(path)
	if !ok {
		return source, nil
	}
	origin := settings.OriginOf(old.entry())
	if origin.Digest == digest {
		return old, nil
	}
	known := slices.Concat(origin.Types, source.kinds(), []string{pluginName})
	var added []byte
	for _, p := range old.plugins[1:] { // the first is the primary, also in a copy without an origin
		if !slices.Contains(known, p.kind) {
			added = append(added, source.separated(old.text[p.start:p.end])...)
		}
	}
	return parseConflist(source.splice(added))
}

// readCopy returns a copy, unless it is missing or broken.
func readCopy(path string) (conflist, bool) {
	s, err := read(path)
	if err != nil {
		return conflist{}, false
	}
	c, err := parseConflist(s.text)
	if err == nil {
		_, err = c.network()
	}
	return c, err == nil && c.entry() != nil
}

func sameJSON(a, b []byte) bool {
	var x, y any
	errX, errY := json.Unmarshal(a, &x), json.Unmarshal(b, &y)
	return errX == nil && errY == nil && reflect.DeepEqual(x, y)
}
