package source

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	strictjson "sigs.k8s.io/json"
	cnp "sigs.k8s.io/network-policy-api/apis/v1beta1"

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

func fileError(path string, err error) error {
	return errors.New(printable(path + ": " + err.Error()))
}

// printable escapes whatever a terminal or a log would act on.
func printable(s string) string {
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
	p.objects[id] = definition{model: m, line: v.line}
	return nil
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

// storedNetworkPolicy has room for the status that Kubernetes 1.24 to 1.27 printed.
type storedNetworkPolicy struct {
	networkingv1.NetworkPolicy `json:",inline"`
	Status                     json.RawMessage `json:"status"`
}

func convert(v *value, id objectID) (model, error) {
	switch id.kind {
	case kindPod:
		return decodeAs(v, id, func(in *corev1.Pod) (model, field.ErrorList) {
			return model{pod: cluster.FromPod(in)}, cluster.ValidatePod(in)
		})
	case kindNamespace:
		return decodeAs(v, id, func(in *corev1.Namespace) (model, field.ErrorList) {
			return model{namespace: cluster.FromNamespace(in)}, nil
		})
	case kindNode:
		return decodeAs(v, id, func(in *corev1.Node) (model, field.ErrorList) {
			return model{node: cluster.FromNode(in)}, cluster.ValidateNode(in)
		})
	case kindNetworkPolicy:
		return decodeAs(v, id, func(in *storedNetworkPolicy) (model, field.ErrorList) {
			policy, faults := cluster.FromNetworkPolicy(&in.NetworkPolicy)
			return model{policy: policy}, faults
		})
	case kindClusterPolicy:
		return decodeAs(v, id, func(in *cnp.ClusterNetworkPolicy) (model, field.ErrorList) {
			policy, faults := cluster.FromClusterNetworkPolicy(in)
			// Left out, it would silently be 0, which outranks every other.
			if v.get("spec", "priority").isNull() {
				faults = append(faults, field.Required(field.NewPath("spec", "priority"), ""))
			}
			return model{policy: policy}, faults
		})
	}
	return convertWorkload(v, id)
}

// apiObject is a pointer to an API type.
type apiObject[T any] interface {
	*T
	metav1.Object
}

// decodeAs decodes v strictly, checks its metadata, and has from convert it.
func decodeAs[T any, P apiObject[T]](v *value, id objectID, from func(P) (model, field.ErrorList)) (model, error) {
	in := P(new(T))
	unknown, err := strictjson.UnmarshalStrict(v.appendJSON(nil), in, strictjson.DisallowUnknownFields)
	if err != nil {
		path, culprit := v.blame(func(branch *value) error {
			return strictjson.UnmarshalCaseSensitivePreserveInts(branch.appendJSON(nil), new(T))
		})
		return model{}, errorAt(culprit.line, "%s: %s", strings.TrimPrefix(path, "."), describeMismatch(culprit, err))
	}
	if len(unknown) > 0 {
		line := v.line
		if fault, ok := errors.AsType[strictjson.FieldError](unknown[0]); ok {
			line = v.lineOf(fault.FieldPath())
		}
		return model{}, errorAt(line, "%v", unknown[0])
	}
	in.SetNamespace(id.Namespace)
	m, faults := from(in)
	if faults = append(validateMetadata(id, in.GetLabels()), faults...); len(faults) > 0 {
		return model{}, errorAt(v.lineOf(faults[0].Field), "%v", faults[0])
	}
	return m, nil
}

func describeMismatch(v *value, err error) string {
	found := [...]string{scalar: fmt.Sprintf("%.40s", v.json), mapping: "a mapping", sequence: "a list"}[v.shape]
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return fmt.Sprintf("cannot be %s: %v", found, err)
	}
	want := "a whole number in range"
	switch mismatch.Type.Kind() {
	case reflect.String:
		want = "text (quote a number or a boolean)"
	case reflect.Bool:
		want = "true or false"
	case reflect.Slice:
		want = "a list"
	case reflect.Map, reflect.Struct:
		want = "a mapping"
	}
	return fmt.Sprintf("must be %s, not %s", want, found)
}

func validateMetadata(id objectID, labels map[string]string) field.ErrorList {
	path := field.NewPath("metadata")
	var faults field.ErrorList
	check := func(child, name string, validate apivalidation.ValidateNameFunc) {
		if name == "" {
			faults = append(faults, field.Required(path.Child(child), ""))
		} else if causes := validate(name, false); len(causes) > 0 {
			faults = append(faults, field.Invalid(path.Child(child), name, causes[0]))
		}
	}
	if id.kind == kindNamespace {
		check("name", id.Name, apivalidation.ValidateNamespaceName)
	} else {
		check("name", id.Name, apivalidation.NameIsDNSSubdomain)
	}
	if id.Namespace != "" {
		check("namespace", id.Namespace, apivalidation.ValidateNamespaceName)
	}
	return append(faults, metavalidation.ValidateLabels(labels, path.Child("labels"))...)
}
