package main

import (
	"encoding/json"
	"errors"
	"fmt"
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

// configFiles returns the files in a directory that runtimes consider, in their order.
func configFiles(dir string) (files []string) {
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		if !e.IsDir() && slices.Contains([]string{".conflist", ".conf", ".json"}, filepath.Ext(e.Name())) {
			files = append(files, filepath.Join(dir, e.Name()))
		}
	}
	return files
}

func readConfigFile(file string) ([]byte, error) {
	// Opening a pipe would block.
	if info, err := os.Stat(file); err == nil && (!info.Mode().IsRegular() || info.Size() > settings.MaxFileSize) {
		return nil, fmt.Errorf("%s is not a regular file of at most %d MiB", file, settings.MaxFileSize>>20)
	}
	return os.ReadFile(file)
}

// findConfigFile returns the first file that gives a network a latch entry
// with the key, or "". A runtime never tells a plugin which file it read.
func findConfigFile(network, key string) string {
	isOurs := func(entry map[string]json.RawMessage) bool {
		return string(entry["type"]) == `"latch"` && (key == "" || entry[key] != nil)
	}
	for _, dir := range configDirs() {
		dropIns := configFiles(filepath.Join(dir, network))
		for _, file := range append(configFiles(dir), dropIns...) {
			var list struct {
				Name    string
				Plugins []map[string]json.RawMessage
			}
			var alone map[string]json.RawMessage
			text, err := readConfigFile(file)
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
