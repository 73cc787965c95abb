package manifest

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/printable"
)

// LoadOptions adjust how Load reads manifests.
type LoadOptions struct {
	// Stdin is read for the path "-". It defaults to os.Stdin.
	Stdin io.Reader
	// Namespace is for objects that name none. It defaults to "default".
	Namespace string
	// Workloads makes each Deployment or other workload count as one pod of its
	// name, without addresses, unless the manifests hold its real pods.
	Workloads bool
	// Empty, if set, is told of each file without any text, as a failed export leaves.
	Empty func(path string)
}

const stdinName = "standard input"

// Load reads files, folders and "-" once. Its error has a line for each bad file.
func Load(paths []string, opts LoadOptions) (model.Update, error) {
	files, err := expand(paths)
	if err != nil {
		return model.Update{}, err
	}
	update := model.NewUpdate()
	templates := map[model.ObjectID]*model.Pod{}
	origins := map[model.ObjectID]string{}
	var faults []error
	for _, path := range files {
		objects, err := loadFile(path, opts)
		if path == "-" {
			path = stdinName
		}
		var clash *model.ObjectID
		for id, def := range objects {
			if _, seen := origins[id]; seen {
				if clash == nil || def.line < objects[*clash].line {
					clash = &id
				}
				continue
			}
			origins[id] = path
			if _, isWorkload := workloadVersions[id.Kind]; isWorkload {
				templates[id] = def.Pod
			} else {
				update.Put(id, def.Object)
			}
		}
		if clash != nil {
			err = duplicateError(path, objects[*clash].line, *clash, origins[*clash])
		}
		faults = append(faults, err)
	}
	if err := errors.Join(faults...); err != nil {
		return model.Update{}, err
	}
	addTemplates(update, templates)
	return update, nil
}

func duplicateError(path string, line int, id model.ObjectID, other string) error {
	return fileError(path, errorAt(line, "%s: also defined in %s", id, other))
}

// expand replaces folders by their manifests, and names each file once.
func expand(paths []string) ([]string, error) {
	var found listing
	for _, path := range paths {
		if info, err := os.Stat(path); path == "-" || err != nil || !info.IsDir() {
			found.files = append(found.files, listedFile{path: path})
		} else if err := found.walk(path); err != nil {
			return nil, fmt.Errorf("list manifests: %w", err)
		}
	}
	var files []string
	seen := map[string]bool{}
	for _, file := range found.files {
		if file.err != nil {
			return nil, file.err
		}
		if name := filepath.Clean(file.path); !seen[name] {
			seen[name] = true
			files = append(files, file.path)
		}
	}
	return files, nil
}

func loadFile(path string, opts LoadOptions) (manifest, error) {
	in := opts.Stdin
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		if info, err := file.Stat(); err == nil && info.Size() > maxFileSize {
			return nil, fileError(path, errTooLarge)
		}
		in = file
	} else if path = stdinName; in == nil {
		in = os.Stdin
	}
	data, err := readLimited(in)
	if err != nil {
		return nil, fileError(path, err)
	}
	if opts.Empty != nil && blank(data) {
		opts.Empty(printable.Text(path))
	}
	return parseManifest(path, data, opts)
}
