package controlplane

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Tool finds a program in the .cache/tools/bin that "make tools" fills, in or
// above the working directory, or else on PATH.
func Tool(name string) (string, error) {
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if file, err := exec.LookPath(filepath.Join(dir, ".cache", "tools", "bin", name)); err == nil {
			return file, nil
		}
	}
	if file, err := exec.LookPath(name); err == nil {
		return file, nil
	}
	return "", fmt.Errorf("%s is not on PATH or in .cache/tools/bin: run \"make tools\"", name)
}
