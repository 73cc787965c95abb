package endpoint

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
)

// SetDisabled turns enforcement off or on, with or without a daemon. The
// kernel's switch acts at once; the file tells the plugin and later daemons.
func SetDisabled(runDir, bpfDir string, disabled bool) error {
	err := datapath.SetDisabled(bpfDir, disabled)
	if !disabled {
		return errors.Join(err, remove(api.DisabledFile(runDir)))
	}
	return errors.Join(err, os.MkdirAll(runDir, 0o700), os.WriteFile(api.DisabledFile(runDir), nil, 0o600))
}

// obeyDisabledFile sets the kernel's switch as the file says.
func (m *Manager) obeyDisabledFile() {
	_, err := os.Stat(api.DisabledFile(m.config.RunDir))
	if err == nil {
		m.log.Warn("enforcement is off on this node until `latchd enable`")
	}
	m.datapath.SetDisabled(err == nil)
}

// NamesFile returns where the addresses learned from DNS are kept, beside the records.
func NamesFile(runDir string) string { return filepath.Join(runDir, "names.jsonl") }

// Teardown removes every hook, pin and record. It fails while a daemon runs.
func Teardown(runDir, bpfDir string) error {
	if err := datapath.Teardown(bpfDir); err != nil {
		return err
	}
	errs := []error{os.RemoveAll(string(storeIn(runDir)))}
	for _, path := range []string{api.CNISocket(runDir), api.AdminSocket(runDir), api.DisabledFile(runDir), NamesFile(runDir)} {
		errs = append(errs, remove(path))
	}
	return errors.Join(errs...)
}
