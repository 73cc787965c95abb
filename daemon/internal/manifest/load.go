package manifest

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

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
	// Warn, if set, hears of each empty file, and of each path that is no manifest.
	Warn func(message string)
}

// Load reads files, directories and "-" once. Its error has a line for each bad file.
func Load(paths []string, opts LoadOptions) (model.Update, error) {
	files, err := expand(paths)
	if err != nil {
		return model.Update{}, err
	}
	l := loader{opts: opts, objects: objectSet{}, origins: map[model.ObjectID][]string{}}
	var errs []error
	for _, path := range files {
		errs = append(errs, l.load(path, slices.Contains(paths, path)))
	}
	if err := errors.Join(errs...); err != nil {
		return model.Update{}, err
	}
	update := model.NewUpdate()
	var templates []template
	for id, object := range l.objects {
		if isWorkload(id.Kind) {
			templates = append(templates, template{id.Kind, object.Pod})
		} else {
			update.Put(id, object)
		}
	}
	addTemplates(update, append(templates, l.generated...))
	return update, nil
}

// expand replaces directories by their manifests, and names each file once.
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

// loader gathers the objects of several files.
type loader struct {
	opts      LoadOptions
	objects   objectSet
	generated []template
	origins   map[model.ObjectID][]string
}

// load adds one file. named is false if it was only found in a directory.
func (l *loader) load(path string, named bool) error {
	var in io.Reader = os.Stdin
	if path == "-" {
		path = "standard input"
		if l.opts.Stdin != nil {
			in = l.opts.Stdin
		}
	} else {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		in = file
	}
	text, err := readText(in)
	if err != nil {
		return fileError(path, err)
	}
	m, err := parseManifest(text, l.opts)
	switch {
	case errors.Is(err, errEmpty):
		l.warn(path + " is empty, which latchd --manifests would refuse")
	case err != nil:
		return fileError(path, err)
	case m.foreign && named:
		l.warn(path + " holds no Kubernetes object")
	}
	l.generated = append(l.generated, m.generated...)
	for _, id := range slices.SortedFunc(maps.Keys(m.objects), compareIDs) {
		if err := l.objects.add(id, m.objects[id], strings.Join(l.origins[id], " or ")); err != nil {
			return fileError(path, fmt.Errorf("%s: %w", id, err))
		}
		l.origins[id] = append(l.origins[id], path)
	}
	return nil
}

func (l *loader) warn(message string) {
	if l.opts.Warn != nil {
		l.opts.Warn(printable.Text(message))
	}
}
