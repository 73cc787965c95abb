package main

import (
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/manifest"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/rundir"
)

func openManifests(o *options, log *slog.Logger) (model.Source, error) {
	text, err := os.ReadFile(rundir.Manifests(o.runDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	dir := manifest.NewDir(o.manifests, log)
	dir.Inherit(strings.Split(string(text), "\n"))
	return dir, nil
}

// saveUsedManifests tells the next daemon which files have objects in force.
func saveUsedManifests(source model.Source, runDir string) error {
	dir, ok := source.(*manifest.Dir)
	if !ok {
		return nil
	}
	path, text := rundir.Manifests(runDir), strings.Join(dir.Used(), "\n")
	if saved, _ := os.ReadFile(path); string(saved) == text {
		return nil
	}
	return rundir.WriteFile(path, []byte(text))
}
