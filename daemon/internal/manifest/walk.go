package manifest

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/latch-policy/latch/internal/printable"
)

// listing is what a directory and those below it hold.
type listing struct {
	dirs  []string
	files []listedFile
	// visited keeps a link to a directory from counting twice, or for ever.
	visited []fs.FileInfo
}

type listedFile struct {
	path string
	info fs.FileInfo
	err  error
}

// walk lists the manifests under dir, through symbolic links. It skips hidden
// names, which covers editors' lock files and the insides of a ConfigMap volume.
func (l *listing) walk(dir string) error {
	info, err := os.Stat(dir)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(l.visited, func(seen fs.FileInfo) bool { return os.SameFile(seen, info) }) {
		return nil
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	l.visited, l.dirs = append(l.visited, info), append(l.dirs, dir)
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		info, err := os.Stat(path)
		switch {
		case err == nil && info.IsDir():
			if err := l.walk(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		case !isManifestName(entry.Name()):
		case errors.Is(err, fs.ErrNotExist) && entry.Type() != fs.ModeSymlink:
		case err == nil && !info.Mode().IsRegular():
			l.files = append(l.files, listedFile{path: path, err: errors.New(printable.Text(path) + ": not a regular file")})
		default:
			l.files = append(l.files, listedFile{path, info, err})
		}
	}
	return nil
}

func isManifestName(name string) bool {
	return slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(name)))
}
