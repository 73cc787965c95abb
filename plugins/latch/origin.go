package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/latch-policy/latch/internal/settings"
)

// checkOrigin fails if the runtime has set the pod up from a copy of the primary's
// configuration that is out of date. Waiting would not help, since the primary
// has run already: the runtime must undo that, and start again with the new copy.
func (c *config) checkOrigin() error {
	cause := outdated(c.origin)
	if cause == nil {
		return nil
	}
	remedy := "check that latch-install runs on this node; it renews the copy"
	if c.disabled() {
		// Break-glass has to work without the installer.
		remedy = "enforcement is disabled, so the copy is deleted and the next attempt uses the primary's file"
		cause = errors.Join(cause, os.Remove(c.origin.Copy))
	}
	return types.NewError(types.ErrTryAgainLater, fmt.Sprintf("%s is out of date: %s", c.origin.Copy, cause), remedy)
}

func outdated(origin settings.Origin) error {
	if origin.Copy == "" {
		return nil
	}
	files := configFiles(filepath.Dir(origin.Copy))
	at := slices.Index(files, origin.Copy)
	if at < 0 {
		return nil // the entry has outlived the copy, in a file of Multus or Istio
	}
	if at > 0 {
		// Multus or Istio comes first, and took the entry from the copy. They may
		// never read it again, so the copy as it is on disk decides.
		origin = originIn(origin.Copy)
	}
	sources := slices.DeleteFunc(files[at:], settings.IsCopy)
	if len(sources) == 0 {
		return errors.New("the primary plugin has removed its configuration")
	}
	text, err := readConfigFile(sources[0])
	if err != nil {
		return err
	}
	if digest, err := settings.Digest(text); err != nil || digest != origin.Digest {
		return fmt.Errorf("%s has changed", sources[0])
	}
	return nil
}

// originIn returns the origin in a copy, or the zero Origin if it is unreadable.
func originIn(file string) settings.Origin {
	var list struct{ Plugins []json.RawMessage }
	text, _ := readConfigFile(file)
	_ = json.Unmarshal(text, &list)
	for _, entry := range list.Plugins {
		if origin := settings.OriginOf(entry); origin.Copy != "" {
			return origin
		}
	}
	return settings.Origin{}
}
