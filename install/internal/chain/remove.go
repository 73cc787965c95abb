package chain

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/latch-policy/latch/internal/settings"
	"golang.org/x/sys/unix"
)

// Unchain takes the plugin out of every configuration, active or not, and
// leaves the rest as its owner last wrote it.
func (n Node) Unchain() error {
	files, err := n.confFiles()
	errs := []error{err, n.removeDropIns()}
	for i, file := range files {
		if settings.IsCopy(file) {
			errs = append(errs, handBack(file, files[:i], files[i+1:]), remove(file))
			continue
		}
		errs = append(errs, rewrite(file, func(text []byte) ([]byte, error) {
			if !isList(file) {
				return unchainedDelegates(text), nil
			}
			return unchained(text)
		}))
	}
	return errors.Join(append(errs, removeTemps(n.ConfDir), n.triggerReload())...)
}

// handBack prepares for the removal of a copy. Files that name it, as thick
// Multus's does, get the name of the primary's file, and that file gets the
// plugins that others have added to the copy.
func handBack(path string, earlier, later []string) error {
	i := slices.IndexFunc(later, func(file string) bool { return !settings.IsCopy(file) })
	if i < 0 {
		return nil
	}
	source := later[i]
	var errs []error
	for _, file := range earlier {
		errs = append(errs, rewrite(file, func(text []byte) ([]byte, error) {
			return bytes.ReplaceAll(text, []byte(filepath.Base(path)), []byte(filepath.Base(source))), nil
		}))
	}
	if isList(source) {
		errs = append(errs, rewrite(source, func(text []byte) ([]byte, error) { return withOthersPlugins(text, path), nil }))
	}
	return errors.Join(errs...)
}

// withOthersPlugins returns a list with the plugins that others have added to its
// copy or removed from it. A list that the plugin could not join stays as it is.
func withOthersPlugins(text []byte, path string) []byte {
	c, parseErr := parseConflist(text)
	digest, digestErr := settings.Digest(text)
	if parseErr != nil || digestErr != nil || len(c.kinds()) == 0 {
		return text
	}
	merged, err := merge(c, digest, path)
	if err != nil || slices.Equal(merged.kinds(), c.kinds()) {
		return text
	}
	return merged.without()
}

// RemoveBinary deletes the plugin. CRI-O stops a sandbox with the list that
// started it, which libcni has cached, and a missing plugin would fail that
// for ever. So the plugin leaves those lists first.
func (n Node) RemoveBinary() error {
	results := filepath.Join(n.CacheDir, "results")
	records, err := list(results)
	errs := []error{err}
	for _, record := range records {
		errs = append(errs, rewrite(record, unchainedRecord))
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("keeping %s, which running pods may need in order to stop: %w", n.binary(), err)
	}
	if n.multusNeedsPlugin() {
		slog.Warn("keeping the plugin, which Multus runs to stop the pods that are running now", "file", n.binary())
	} else {
		err = remove(n.binary())
	}
	return errors.Join(err, removeTemps(n.BinDir), removeTemps(results))
}

// rewrite edits another program's file, which may be deleted at any time.
func rewrite(path string, edit func([]byte) ([]byte, error)) error {
	err := retry(func() error {
		old, err := read(path)
		if err != nil {
			return err
		}
		text, err := edit(old.text)
		if err != nil || bytes.Equal(text, old.text) {
			return err
		}
		slog.Info("unchaining", "file", path)
		return swap(path, old, text)
	})
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return fmt.Errorf("%s: %w", path, err)
}

func unchained(text []byte) ([]byte, error) {
	c, err := parseConflist(text)
	switch {
	case err == nil:
		return unchainedDelegates(c.without()), nil
	case bytes.Contains(text, []byte(`"`+pluginName+`"`)):
		return nil, err
	}
	return text, nil // it is malformed, but not our concern
}

// unchainedRecord edits the list in a record of libcni's cache. What libcni
// could not use either stays as it is.
func unchainedRecord(text []byte) ([]byte, error) {
	var fields map[string]json.RawMessage
	var old []byte
	recordErr := json.Unmarshal(text, &fields)
	configErr := json.Unmarshal(fields["config"], &old)
	if usable := recordErr == nil && configErr == nil; !usable {
		return text, nil
	}
	config, err := unchained(old)
	if err != nil || bytes.Equal(config, old) {
		return text, err
	}
	fields["config"], err = json.Marshal(config)
	if err != nil {
		return nil, err
	}
	return json.Marshal(fields)
}

func (n Node) removeCopies(except ...string) error {
	files, err := n.confFiles()
	for _, file := range files {
		if settings.IsCopy(file) && !slices.Contains(except, file) {
			err = errors.Join(err, remove(file))
		}
	}
	return err
}

func (n Node) removeDropIns(except ...string) error {
	dirs, err := list(n.ConfDir)
	for _, dir := range dirs {
		file := filepath.Join(dir, dropInName)
		if _, missing := os.Lstat(file); missing != nil || slices.Contains(except, file) {
			continue
		}
		err = errors.Join(err, remove(file), removeTemps(dir))
		_ = unix.Rmdir(dir) // it stays if others use it
		err = errors.Join(err, n.triggerReload())
	}
	return err
}

// ourTemp matches tempPattern, and renameio's names for the files that put
// writes: a dot, the file's name and a number.
var ourTemp = regexp.MustCompile(`^\.(latch-\d+\.tmp|(latch|zz-latch\.conf|.+\.by-latch\.conflist)\d+)$`)

// removeTemps deletes the temporary files that a killed installer left.
func removeTemps(dir string) error {
	files, err := list(dir)
	for _, file := range files {
		if ourTemp.MatchString(filepath.Base(file)) {
			err = errors.Join(err, remove(file))
		}
	}
	return err
}
