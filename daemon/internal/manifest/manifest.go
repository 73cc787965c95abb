// Package manifest feeds the model from files of Kubernetes objects.
package manifest

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/printable"
)

// maxListDepth bounds lists within lists, since each level is decoded again.
const maxListDepth = 10

// manifest is what one file holds.
type manifest struct {
	objects objectSet
	// templates are the workloads, and the pods that have only a generateName. Several may share one.
	templates []template
	services  serviceList
	origins   map[model.ObjectID]*model.Origin
	// skipped has an error for each object that is left out without spoiling the file.
	skipped []error
	// otherPolicies has the kind of each policy of another product.
	otherPolicies []string
	// hasObjects is set by an object of any kind, read or not.
	hasObjects bool
	// foreign is set for a file that is neither Kubernetes objects nor comments, such as Helm's values.yaml.
	foreign bool
}

// parseManifest reads a whole file, or returns its first error.
func parseManifest(text []byte, opts LoadOptions) (manifest, error) {
	if len(bytes.TrimSpace(text)) == 0 {
		return manifest{}, errEmpty
	}
	docs, err := splitDocuments(text)
	if err != nil {
		return manifest{}, err
	}
	p := parser{opts: opts, manifest: manifest{objects: objectSet{}, origins: map[model.ObjectID]*model.Origin{}}}
	for _, doc := range docs {
		if err := p.read(doc, metav1.TypeMeta{}, 0); err != nil {
			return manifest{}, err
		}
	}
	if p.untyped != "" && len(p.objects) > 0 {
		// This may be the rest of an object that a misplaced "---" cut in two.
		return manifest{}, fmt.Errorf("%s: not a Kubernetes object: it needs apiVersion and kind", p.untyped)
	}
	onlyComments := p.untyped == "" && bytes.Contains(text, []byte("#"))
	p.foreign = !p.typed && !onlyComments
	return p.manifest, nil
}

// fileError names the file. It leaves out the middle of a cause that quotes an enormous value.
func fileError(path string, err error) error {
	const kept = 500
	cause := err.Error()
	if len(cause) > 2*kept {
		cause = cause[:kept] + " ... " + cause[len(cause)-kept:]
	}
	return errors.New(printable.Text(path + ": " + cause))
}

type parser struct {
	manifest
	opts LoadOptions
	// typed is set once a document has had a kind and an apiVersion.
	typed bool
	// untyped is the place of the first that had not.
	untyped string
}

// read takes in an object or a list. The items of a typed list may leave their
// type out, and then have the one given.
func (p *parser) read(doc document, itemType metav1.TypeMeta, depth int) error {
	switch {
	case depth > maxListDepth:
		return fmt.Errorf("%s: lists are nested more than %d deep", doc.place, maxListDepth)
	case string(doc.json) == "null", string(doc.json) == "{}":
		return nil
	case doc.json[0] == '[':
		return p.readItems(doc, metav1.TypeMeta{}, depth)
	case doc.json[0] != '{' && bytes.Contains(doc.json, []byte("apiVersion")):
		return fmt.Errorf("%s: this is one string, not an object: each key needs a colon and a plain space after it", doc.place)
	}
	h, err := readHeader(doc, itemType)
	if err != nil {
		return fmt.Errorf("%s: %w", doc.place, err)
	}
	if h.Kind == "" || h.APIVersion == "" {
		if err := h.checkUntyped(); err != nil {
			return p.objectError(doc, h, err)
		}
		p.untyped = cmp.Or(p.untyped, doc.place)
		return nil
	}
	p.typed = true
	itemKind, isList := strings.CutSuffix(h.Kind, "List")
	if h.Kind == "List" {
		return p.readList(doc, metav1.TypeMeta{}, depth)
	}
	p.hasObjects = p.hasObjects || !isList
	itemType = metav1.TypeMeta{APIVersion: h.APIVersion, Kind: itemKind}
	isService := serviceVersions[itemKind] == h.APIVersion
	switch wanted, err := h.wanted(itemKind, p.opts.Workloads); {
	case err != nil:
		return p.objectError(doc, h, err)
	case isList && (wanted || h.Items != nil && (isService || p.opts.Workloads)):
		return p.readList(doc, itemType, depth)
	case wanted:
		return p.objectError(doc, h, p.readObject(doc, h))
	case isService && !isList:
		p.skipIf(p.readService(doc, h), doc, h)
	case p.opts.Workloads:
		p.readCustom(doc, h)
	}
	return nil
}

func (p *parser) skipIf(err error, doc document, h header) {
	if err != nil {
		p.skipped = append(p.skipped, p.objectError(doc, h, err))
	}
}

func (p *parser) readService(doc document, h header) error {
	id := p.identify(h)
	err := p.services.read(doc, id)
	if err == nil && id.Kind == model.KindService && p.origins[id] == nil {
		p.origins[id] = doc.origin(h.Metadata.Annotations)
	}
	return err
}

func (p *parser) readList(doc document, itemType metav1.TypeMeta, depth int) error {
	type list struct {
		APIVersion ignored         `json:"apiVersion"`
		Kind       ignored         `json:"kind"`
		Metadata   ignored         `json:"metadata"`
		Items      json.RawMessage `json:"items"`
	}
	values, err := decodeStrict[list](doc)
	if err != nil {
		return fmt.Errorf("%s: %sList: %w", doc.place, itemType.Kind, err)
	}
	if values.Items == nil {
		return nil
	}
	var keys list
	_ = json.Unmarshal(doc.keys, &keys) // doc.keys is nil for JSON, and lacks what a merge key brings in.
	return p.readItems(document{doc.place + ", items", values.Items, keys.Items, doc.plain, doc.at.child("items")}, itemType, depth)
}

func (p *parser) readItems(list document, itemType metav1.TypeMeta, depth int) error {
	var values, keys []json.RawMessage
	if err := json.Unmarshal(list.json, &values); err != nil {
		return fmt.Errorf("%s: must be a list", list.place)
	}
	_ = json.Unmarshal(list.keys, &keys)
	for i, value := range values {
		item := document{place: fmt.Sprintf("%s[%d]", list.place, i), json: value, plain: list.plain, at: list.at.child(strconv.Itoa(i))}
		if i < len(keys) {
			item.keys = keys[i]
		}
		if err := p.read(item, itemType, depth+1); err != nil {
			return err
		}
	}
	return nil
}

func (p *parser) readObject(doc document, h header) error {
	id := p.identify(h)
	if isWorkload(id.Kind) {
		return p.readWorkload(doc, h)
	}
	origin := doc.origin(h.Metadata.Annotations)
	object, err := convert(doc, id, origin)
	switch {
	case err != nil:
		return err
	case h.Metadata.Name == "":
		p.templates = append(p.templates, template{id.Kind, []*model.Pod{object.Pod}, origin})
		return nil
	}
	p.origins[id] = origin
	return p.objects.add(id, object, "this file")
}

// identify names an object. A pod or workload that has no name goes by its generateName.
func (p *parser) identify(h header) model.ObjectID {
	id := model.ObjectID{Kind: h.Kind, Key: model.Key{Name: h.Metadata.Name}}
	if id.Name == "" && (h.Kind == model.KindPod || model.APIVersions[h.Kind] == nil) {
		id.Name = strings.TrimRight(h.Metadata.GenerateName, "-.")
	}
	clusterPolicy := slices.Contains(model.PolicyKinds, h.Kind) && !model.Namespaced(h.Kind)
	if h.Kind != model.KindNamespace && h.Kind != model.KindNode && !clusterPolicy {
		id.Namespace = cmp.Or(h.Metadata.Namespace, p.opts.Namespace, metav1.NamespaceDefault)
	}
	return id
}

// objectError names the object or, if it has no name, its place in the file. It accepts nil.
func (p *parser) objectError(doc document, h header, err error) error {
	if err == nil {
		return nil
	}
	id := p.identify(h)
	id.Kind = cmp.Or(id.Kind, "object")
	if id.Name == "" {
		return fmt.Errorf("%s: %s: %w", doc.place, id.Kind, err)
	}
	return fmt.Errorf("%s: %w", id, err)
}
