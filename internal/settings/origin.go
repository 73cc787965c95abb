package settings

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"slices"
	"strings"
)

// CopySuffix ends the name of Latch's copy of the primary's configuration. It sorts
// before ".conf", ".conflist" and ".json", so runtimes load the copy. A copy follows
// the next file in its directory that is not a copy.
const CopySuffix = ".by-latch.conflist"

// IsCopy reports whether a configuration file is Latch's own.
func IsCopy(path string) bool { return strings.HasSuffix(path, CopySuffix) }

// Origin says what a copy was made from. It is "args.latch" in the copy's entry,
// where every release of the plugin accepts it.
type Origin struct {
	// Copy is the copy's own path.
	Copy string `json:"copy"`
	// Digest is that of the primary's file.
	Digest string `json:"digest"`
	// Types are the plugins in the primary's file. Other programs added the rest.
	Types []string `json:"types"`
}

// OriginOf returns the origin in an entry, or the zero Origin.
func OriginOf(entry []byte) Origin {
	var fields struct{ Args struct{ Latch Origin } }
	if err := json.Unmarshal(entry, &fields); err != nil {
		return Origin{}
	}
	return fields.Args.Latch
}

// Digest identifies the settings in a configuration file. It ignores spacing, the
// order of keys and Latch's entries, so it outlasts a rewrite that changes no setting.
func Digest(text []byte) (string, error) {
	var fields map[string]any
	dec := json.NewDecoder(bytes.NewReader(text))
	dec.UseNumber()
	if err := dec.Decode(&fields); err != nil {
		return "", err
	}
	if plugins, ok := fields["plugins"].([]any); ok {
		fields["plugins"] = slices.DeleteFunc(plugins, func(plugin any) bool {
			entry, _ := plugin.(map[string]any)
			return entry["type"] == "latch"
		})
	}
	text, err := json.Marshal(fields)
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:]), err
}
