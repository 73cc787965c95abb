package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/latch-policy/latch/internal/settings"
)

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
	origin  settings.Origin
}

func parseConfig(stdin []byte) (*config, error) {
	c := &config{}
	if err := json.Unmarshal(stdin, c); err != nil {
		return nil, types.NewError(types.ErrDecodingFailure, "cannot read the network configuration", err.Error())
	}
	ours, key, err := settings.Parse(stdin)
	if err != nil {
		return nil, c.invalid(key, err)
	}
	c.runDir, c.timeout, c.origin = ours.RunDir, ours.Timeout, settings.OriginOf(stdin)
	return c, nil
}

// invalid reports an error in the entry. The key at fault, if any, helps to find the file.
func (c *config) invalid(key string, fault error) error {
	message := fmt.Sprintf(`network %q, entry "latch": %s`, c.Name, fault)
	if file := findConfigFile(c.Name, key); file != "" {
		message = file + ": " + message
	}
	if errors.Is(fault, settings.ErrUnknownKey) {
		return types.NewError(types.ErrUnsupportedField, message, "")
	}
	return types.NewError(types.ErrInvalidNetworkConfig, message, "")
}
