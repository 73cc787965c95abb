// Package manifest feeds the model from files of Kubernetes objects.
package manifest

import (
	"cmp"
	"errors"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/printable"
)

// manifest holds the objects of one file.
type manifest map[model.ObjectID]definition

type definition struct {
	model.Object
	line int
}

// parseManifest reads a whole file, or returns its first fault.
func parseManifest(path string, data []byte, opts LoadOptions) (manifest, error) {
	p := parser{opts: opts, objects: manifest{}}
	if err := eachDocument(data, func(v *value) error { return p.document(v, "", "") }); err != nil {
		return nil, fileError(path, err)
	}
	return p.objects, nil
}

// fileError leaves out the middle of a cause that quotes an enormous value.
func fileError(path string, err error) error {
	const kept = 500
	cause := err.Error()
	if len(cause) > 2*kept {
		cause = cause[:kept] + " ... " + cause[len(cause)-kept:]
	}
	return errors.New(printable.Text(path + ": " + cause))
}

type parser struct {
	opts    LoadOptions
	objects manifest
	kept    int
}

// document reads an object or a list. The items of a typed list may leave
// their type out, and then have the one given.
func (p *parser) document(v *value, apiVersion, kind string) error {
	switch {
	case v.isNull():
		return nil
	case v.shape == sequence:
		return p.items(v, apiVersion, kind)
	case v.shape == scalar:
		return errorAt(v.line, "expected a Kubernetes object, found %.40s", v.json)
	}
	apiVersion, kind = cmp.Or(v.get("apiVersion").text(), apiVersion), cmp.Or(v.get("kind").text(), kind)
	switch {
	case apiVersion == "" && kind == "" && len(v.members) == 0:
		return nil
	case kind == "":
		return errorAt(v.line, "kind: Required value")
	case apiVersion == "":
		return errorAt(v.line, "%s: apiVersion: Required value", kind)
	}
	itemKind, isList := strings.CutSuffix(kind, "List")
	if isList && itemKind == "" {
		return p.list(v, "", "")
	}
	id := p.identify(v, itemKind)
	switch read, err := wanted(apiVersion, itemKind, p.opts.Workloads); {
	case err != nil:
		return errorAt(v.line, "%s: %v", id, err)
	case !read:
		return nil
	case isList:
		return p.list(v, apiVersion, itemKind)
	}
	m, err := convert(v, id)
	if fault, ok := errors.AsType[*lineError](err); ok {
		return errorAt(fault.line, "%s: %s", id, fault.text)
	}
	if err != nil || m == (model.Object{}) {
		return err
	}
	if first, seen := p.objects[id]; seen {
		return errorAt(v.line, "%s: already defined at line %d", id, first.line)
	}
	if p.kept += keptValues(v, m); p.kept > maxKept {
		return errorAt(v.line, "more than %d million values to keep: split it into several files", maxKept/1_000_000)
	}
	p.objects[id] = definition{Object: m, line: v.line}
	return nil
}

// keptValues counts what m holds on to: its values, five for itself, and one for 64 bytes of free text.
func keptValues(v *value, m model.Object) int {
	switch pod := m.Pod; {
	case pod != nil:
		text := len(pod.UID) + len(pod.MirrorUID) + len(pod.Node) + len(pod.Workload)
		return 5 + len(pod.Labels) + len(pod.Ports) + len(pod.Claims) + text/64
	case m.Node != nil:
		return 5 + len(m.Node.Labels) + len(m.Node.Addrs) + len(m.Node.PodCIDRs)
	case m.Namespace != nil:
		return 5 + len(m.Namespace.Labels)
	}
	spec := cmp.Or(v.get("spec"), &value{})
	return 5 + spec.size() + (len(m.Policy.UID)+len(spec.appendJSON(nil)))/64
}

func (p *parser) list(v *value, apiVersion, kind string) error {
	for _, m := range v.members {
		switch m.key {
		case "apiVersion", "kind", "metadata":
		case "items":
			if m.shape != sequence && !m.isNull() {
				return errorAt(m.line, "%sList: items: must be a list", kind)
			}
			if err := p.items(m, apiVersion, kind); err != nil {
				return err
			}
		default:
			return errorAt(m.line, "%sList: unknown field %q", kind, m.key)
		}
	}
	return nil
}

func (p *parser) items(list *value, apiVersion, kind string) error {
	for _, item := range list.members {
		if err := p.document(item, apiVersion, kind); err != nil {
			return err
		}
	}
	return nil
}

func (p *parser) identify(v *value, kind string) model.ObjectID {
	id := model.ObjectID{Kind: kind, Key: model.Key{Name: v.get("metadata", "name").text()}}
	if _, isWorkload := workloadVersions[kind]; isWorkload && id.Name == "" {
		id.Name = strings.TrimSuffix(v.get("metadata", "generateName").text(), "-")
	}
	if kind != model.KindNamespace && kind != model.KindNode && kind != model.KindClusterPolicy {
		id.Namespace = cmp.Or(v.get("metadata", "namespace").text(), p.opts.Namespace, metav1.NamespaceDefault)
	}
	return id
}
