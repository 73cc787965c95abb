package manifest

import (
	"cmp"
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
	// Stdin is read for the path "-".
	Stdin io.Reader
	// Namespace is for objects that name none. It defaults to "default".
	Namespace string
	// Workloads makes each Deployment or other workload count as pods without
	// addresses, unless the manifests hold its real pods.
	Workloads bool
	// Warn, if set, hears of each file or object that is left out, and could change an answer.
	Warn func(message string)
}

// Load reads files, directories and "-" once. Its error has a line for each bad file.
func Load(paths []string, opts LoadOptions) (model.Update, error) {
	files, err := expand(paths)
	if err != nil {
		return model.Update{}, err
	}
	l := loader{opts: opts, objects: objectSet{}, definedIn: map[model.ObjectID][]string{}, origins: map[model.ObjectID]*model.Origin{}}
	var errs []error
	for _, path := range files {
		errs = append(errs, l.load(path, slices.Contains(paths, path)))
	}
	if err := errors.Join(errs...); err != nil {
		return model.Update{}, err
	}
	if !l.hasObjects {
		var names []string
		for _, path := range paths {
			names = append(names, nameOf(path))
		}
		return model.Update{}, errors.New(printable.Text("there is no Kubernetes object in " + strings.Join(names, " or ")))
	}
	update := model.NewUpdate()
	update.Services, update.Origins = l.services.join(), l.origins
	for id, object := range l.objects {
		if !isWorkload(id.Kind) {
			update.Put(id, object)
		}
	}
	addTemplates(update, l.templates)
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
	opts       LoadOptions
	objects    objectSet
	templates  []template
	services   serviceList
	origins    map[model.ObjectID]*model.Origin
	definedIn  map[model.ObjectID][]string
	hasObjects bool
}

// standardInput is the name of the path "-" in messages.
const standardInput = "standard input"

func nameOf(path string) string {
	if path == "-" {
		return standardInput
	}
	return path
}

// Open opens a file, or stdin for "-". It also returns the name to use in messages.
func Open(path string, stdin io.Reader) (in io.ReadCloser, name string, err error) {
	if path == "-" {
		return io.NopCloser(stdin), standardInput, nil
	}
	in, err = os.Open(path)
	return in, path, err
}

// load adds one file. named is false if it was only found in a directory.
func (l *loader) load(path string, named bool) error {
	in, path, err := Open(path, l.opts.Stdin)
	if err != nil {
		return err
	}
	defer in.Close()
	text, err := readText(in)
	if err != nil {
		return fileError(path, err)
	}
	m, err := parseManifest(text, l.opts)
	switch {
	case errors.Is(err, errEmpty) && path == standardInput:
		return errors.New("standard input is empty, as when the command before the pipe has failed")
	case errors.Is(err, errEmpty):
		l.warn(path + " is empty, which latchd --manifests would refuse")
	case err != nil:
		return fileError(path, err)
	case !m.hasObjects && path == standardInput:
		return errors.New("there is no Kubernetes object in standard input")
	case m.foreign && named:
		l.warn(path + " holds no Kubernetes object")
	}
	l.warnOfOmissions(path, m)
	l.hasObjects = l.hasObjects || m.hasObjects
	l.services.add(m.services)
	for _, t := range m.templates {
		t.origin.File = path
		l.templates = append(l.templates, t)
	}
	for id, origin := range m.origins {
		origin.File = path
		l.origins[id] = cmp.Or(l.origins[id], origin)
	}
	for _, id := range slices.SortedFunc(maps.Keys(m.objects), compareIDs) {
		if err := l.objects.add(id, m.objects[id], strings.Join(l.definedIn[id], " or ")); err != nil {
			return fileError(path, fmt.Errorf("%s: %w", id, err))
		}
		l.definedIn[id] = append(l.definedIn[id], path)
	}
	return nil
}

func (l *loader) warnOfOmissions(path string, m manifest) {
	for _, err := range m.skipped {
		l.warn(fileError(path, fmt.Errorf("left out %w", err)).Error())
	}
	for _, svc := range m.services.services {
		id := model.ObjectID{Kind: model.KindService, Key: svc.Key}
		if l.definedIn[id] != nil {
			l.warn(fmt.Sprintf("%s: left out %s: %v", path, id, conflictError("", l.definedIn[id][0])))
		}
		l.definedIn[id] = append(l.definedIn[id], path)
	}
	if kinds := slices.Compact(slices.Sorted(slices.Values(m.otherPolicies))); len(kinds) > 0 {
		l.warn(fmt.Sprintf("%s: left out another product's policies (%s), which may deny what Latch allows", path, strings.Join(kinds, ", ")))
	}
}

func (l *loader) warn(message string) {
	if l.opts.Warn != nil {
		l.opts.Warn(printable.Text(message))
	}
}
