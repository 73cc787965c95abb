package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/latch-policy/latch/api"
)

const (
	defaultTimeout = 10 * time.Second
	minTimeout     = time.Second
	// maxTimeout is where a kubelet gives up on a request to its runtime.
	maxTimeout = 2 * time.Minute
	// maxSocketPath is the kernel's limit on a unix socket's name.
	maxSocketPath = 107
)

// runtimeKeys are those that the CNI specification defines or runtimes add.
var runtimeKeys = []string{
	"cniVersion", "cniVersions", "name", "type", "capabilities", "runtimeConfig", "args", "prevResult", "ipam", "dns",
}

// config is our conflist entry, with what the runtime has added to it.
type config struct {
	CNIVersion       string               `json:"cniVersion"`
	Name             string               `json:"name"`
	PrevResult       json.RawMessage      `json:"prevResult"`
	ValidAttachments []types.GCAttachment `json:"cni.dev/valid-attachments"`
	// DraftAttachments is the same list under the name that CNI 1.1 first printed.
	DraftAttachments []types.GCAttachment `json:"cni.dev/attachments"`

	runDir  string
	timeout time.Duration
}

func parseConfig(stdin []byte) (*config, error) {
	c := &config{runDir: api.DefaultRunDir, timeout: defaultTimeout}
	// Our own keys go through a map, because decoding into a struct ignores their case.
	var fields map[string]json.RawMessage
	if err := errors.Join(json.Unmarshal(stdin, c), json.Unmarshal(stdin, &fields)); err != nil {
		return nil, types.NewError(types.ErrDecodingFailure, "cannot read the network configuration", err.Error())
	}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		var err error
		switch {
		case key == "runDir":
			c.runDir, err = parseRunDir(fields[key])
		case key == "timeout":
			c.timeout, err = parseTimeout(fields[key])
		case !slices.Contains(runtimeKeys, key) && !strings.HasPrefix(key, "cni.dev/"):
			err = errors.New(`is unknown; latch takes "runDir" and "timeout"`)
		}
		if err != nil {
			return nil, c.invalid(key, fmt.Sprintf("field %q %v", key, err))
		}
	}
	return c, nil
}

func parseRunDir(value json.RawMessage) (string, error) {
	var dir string
	if json.Unmarshal(value, &dir) != nil || !filepath.IsAbs(dir) {
		return "", fmt.Errorf("must be an absolute path, not %s", value)
	}
	if len(api.CNISocket(dir)) > maxSocketPath {
		return "", fmt.Errorf("is too long: a socket's path may have %d bytes", maxSocketPath)
	}
	return dir, nil
}

func parseTimeout(value json.RawMessage) (time.Duration, error) {
	var text string
	if json.Unmarshal(value, &text) == nil {
		if d, err := time.ParseDuration(text); err == nil && d >= minTimeout && d <= maxTimeout {
			return d, nil
		}
	}
	return 0, fmt.Errorf(`must be a duration from "1s" to "2m", not %s`, value)
}

// invalid reports a fault in the entry, which has the given key unless that is empty.
func (c *config) invalid(key, fault string) error {
	message := fmt.Sprintf(`network %q, entry "latch": %s`, c.Name, fault)
	if file := findConfigFile(c.Name, key); file != "" {
		message = file + ": " + message
	}
	return types.NewError(types.ErrInvalidNetworkConfig, message, "")
}
