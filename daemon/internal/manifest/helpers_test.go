package manifest

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/latch-policy/latch/internal/must"
)

func write(t testing.TB, path, text string) {
	t.Helper()
	must.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must.NoError(t, os.WriteFile(path, []byte(text), 0o644))
}
