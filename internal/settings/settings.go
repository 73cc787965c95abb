// Package settings reads Latch's conflist entry, for the plugin and the installer alike.
package settings

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode"

	strictjson "sigs.k8s.io/json"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/internal/printable"
)

// MaxFileSize bounds a CNI configuration file. docs/dev/daemon.md states it.
const MaxFileSize = 1 << 20

const (
	defaultTimeout = 10 * time.Second
	minTimeout     = time.Second
	// maxTimeout is where a kubelet gives up on a request to its runtime.
	maxTimeout = 2 * time.Minute
	// maxSocketPath is the kernel's limit on a unix socket's name.
	maxSocketPath = 107
)

// Versions are the CNI versions that the plugin speaks. Earlier ones have no chains.
var Versions = []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"}

// runtimeKeys are those that the CNI specification defines or runtimes add.
var runtimeKeys = []string{
	"cniVersion", "cniVersions", "name", "type", "capabilities", "runtimeConfig", "args", "prevResult", "ipam", "dns",
}

// ErrUnknownKey is the error for a key that is neither Latch's nor a runtime's.
var ErrUnknownKey = errors.New(`is unknown; latch takes "runDir" and "timeout"`)

// Settings are what an entry says, with defaults for the rest.
type Settings struct {
	RunDir  string
	Timeout time.Duration
}

// LastReadyFile is the file that the plugin touches whenever STATUS finds the daemon ready.
func LastReadyFile(runDir string) string { return filepath.Join(runDir, "last-ready") }

// Parse reads an entry. An error comes with the key at fault.
func Parse(entry []byte) (s Settings, badKey string, err error) {
	// The keys go through a map, because decoding into a struct ignores their case.
	var fields map[string]json.RawMessage
	repeats, err := strictjson.UnmarshalStrict(entry, &fields, strictjson.DisallowDuplicateFields)
	if err != nil {
		return Settings{}, "", err
	}
	if repeat, ok := errors.AsType[strictjson.FieldError](errors.Join(repeats...)); ok {
		return Settings{}, repeat.FieldPath(), fmt.Errorf("field %.100q is given twice", repeat.FieldPath())
	}
	s = Settings{RunDir: api.DefaultRunDir, Timeout: defaultTimeout}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		switch {
		case key == "runDir":
			s.RunDir, err = parseRunDir(fields[key])
		case key == "timeout":
			s.Timeout, err = parseTimeout(fields[key])
		case !slices.Contains(runtimeKeys, key) && !strings.HasPrefix(key, "cni.dev/"):
			err = fmt.Errorf("%w (its value is %.100s)", ErrUnknownKey, printable.Text(string(fields[key])))
		}
		if err != nil {
			return Settings{}, key, fmt.Errorf("field %.100q %w", key, err)
		}
	}
	return s, "", nil
}

func parseRunDir(value json.RawMessage) (string, error) {
	var dir string
	if err := json.Unmarshal(value, &dir); err != nil || !filepath.IsAbs(dir) || strings.ContainsFunc(dir, unicode.IsControl) {
		return "", fmt.Errorf("must be an absolute path, not %.100s", printable.Text(string(value)))
	}
	if len(api.CNISocket(dir)) > maxSocketPath {
		return "", fmt.Errorf("is too long: a socket's path may have %d bytes", maxSocketPath)
	}
	return dir, nil
}

func parseTimeout(value json.RawMessage) (time.Duration, error) {
	var text string
	if err := json.Unmarshal(value, &text); err == nil {
		if d, err := time.ParseDuration(text); err == nil && d >= minTimeout && d <= maxTimeout {
			return d, nil
		}
	}
	return 0, fmt.Errorf(`must be a duration from "1s" to "2m", not %.100s`, printable.Text(string(value)))
}
