package chain

import (
	"cmp"
	"encoding/json"

	"github.com/latch-policy/latch/api"
)

// pluginName is the entry's type, and so the name of the binary.
const pluginName = "latch"

// entry is Latch's plugin configuration.
type entry struct {
	Type   string `json:"type"`
	RunDir string `json:"runDir,omitempty"`
}

func newEntry(runDir string) entry {
	if runDir == api.DefaultRunDir {
		runDir = ""
	}
	return entry{Type: pluginName, RunDir: runDir}
}

func (e entry) text() []byte {
	text, _ := json.Marshal(e) // two strings cannot fail
	return text
}

// matches reports whether text says the same as e. A primary that reformats
// the file must not start a war of rewrites.
func (e entry) matches(text []byte) bool {
	var other entry
	return json.Unmarshal(text, &other) == nil &&
		cmp.Or(other.RunDir, api.DefaultRunDir) == cmp.Or(e.RunDir, api.DefaultRunDir)
}
