package chain

import (
	"cmp"
	"encoding/json"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/internal/settings"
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

// matches reports whether text leads to the same daemon as e. A primary that
// reformats the file must not cause an endless cycle of rewrites.
func (e entry) matches(text []byte) bool {
	other, _, err := settings.Parse(text)
	return err == nil && other.RunDir == cmp.Or(e.RunDir, api.DefaultRunDir)
}
