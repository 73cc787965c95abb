package main

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/latch-policy/latch/internal/settings"
)

// configDirs returns where runtimes usually keep conflists. NETCONFPATH overrides that, as for cnitool.
func configDirs() []string {
	if dirs := os.Getenv("NETCONFPATH"); dirs != "" {
		return filepath.SplitList(dirs)
	}
	return []string{"/etc/cni/net.d", "/var/lib/rancher/k3s/agent/etc/cni/net.d"}
}

// findConfigFile returns the first file that gives a network a latch entry
// with the key, or "". A runtime never tells a plugin which file it read.
func findConfigFile(network, key string) string {
	isOurs := func(entry map[string]json.RawMessage) bool {
		return string(entry["type"]) == `"latch"` && (key == "" || entry[key] != nil)
	}
	for _, dir := range configDirs() {
		files, _ := filepath.Glob(filepath.Join(dir, "*"))
		dropIns, _ := filepath.Glob(filepath.Join(dir, network, "*.conf"))
		for _, file := range append(files, dropIns...) {
			info, err := os.Stat(file)
			if err != nil || !info.Mode().IsRegular() || info.Size() > settings.MaxFileSize ||
				!slices.Contains([]string{".conflist", ".conf", ".json"}, filepath.Ext(file)) {
				continue
			}
			var list struct {
				Name    string
				Plugins []map[string]json.RawMessage
			}
			var alone map[string]json.RawMessage
			text, err := os.ReadFile(file)
			if err := errors.Join(err, json.Unmarshal(text, &list), json.Unmarshal(text, &alone)); err != nil {
				continue
			}
			if (list.Name == network || slices.Contains(dropIns, file)) && slices.ContainsFunc(append(list.Plugins, alone), isOurs) {
				return file
			}
		}
	}
	return ""
}
