package datapath

import (
	"errors"
	"log/slog"
	"testing"
)

func TestWithoutLeaveToMountAPlainDirectoryIsRefused(t *testing.T) {
	config := DefaultConfig()
	config.Dir, config.NoMount = t.TempDir(), true
	if _, err := Open(config, slog.Default()); !errors.Is(err, errNoBPFFS) {
		t.Errorf("got %v, want a refusal", err)
	}
}
