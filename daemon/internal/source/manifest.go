package source

import (
	"cmp"
	"errors"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// manifest holds the objects of one file.
type manifest map[objectID]definition

type definition struct {
	model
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
	return errors.New(Printable(path + ": " + cause))
}

// Printable escapes whatever a terminal or a log would act on.
func Printable(s string) string {
	var out strings.Builder
	for _, r := range s {
		if strconv.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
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
	if err != nil || m == (model{}) {
		return err
	}
	if first, seen := p.objects[id]; seen {
		return errorAt(v.line, "%s: already defined at line %d", id, first.line)
	}
	if p.kept += keptValues(v, m); p.kept > maxKept {
		return errorAt(v.line, "more than %d million values to keep: split it into several files", maxKept/1_000_000)
	}
	p.objects[id] = definition{model: m, line: v.line}
	return nil
}

// keptValues counts what m holds on to: its values, five for itself, and one for 64 bytes of free text.
func keptValues(v *value, m model) int {
	switch pod := m.pod; {
	case pod != nil:
		text := len(pod.UID) + len(pod.MirrorUID) + len(pod.Node) + len(pod.Workload)
		return 5 + len(pod.Labels) + len(pod.Ports) + len(pod.Claims) + text/64
	case m.node != nil:
		return 5 + len(m.node.Labels) + len(m.node.Addrs) + len(m.node.PodCIDRs)
	case m.namespace != nil:
		return 5 + len(m.namespace.Labels)
	}
	spec := cmp.Or(v.get("spec"), &value{})
	return 5 + spec.size() + (len(m.policy.UID)+len(spec.appendJSON(nil)))/64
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

func (p *parser) identify(v *value, kind string) objectID {
	id := objectID{kind: kind, Key: cluster.Key{Name: v.get("metadata", "name").text()}}
	if _, isWorkload := workloadVersions[kind]; isWorkload && id.Name == "" {
		id.Name = strings.TrimSuffix(v.get("metadata", "generateName").text(), "-")
	}
	if kind != kindNamespace && kind != kindNode && kind != kindClusterPolicy {
		id.Namespace = cmp.Or(v.get("metadata", "namespace").text(), p.opts.Namespace, metav1.NamespaceDefault)
	}
	return id
}
