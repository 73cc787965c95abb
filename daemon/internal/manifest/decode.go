package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	strictjson "sigs.k8s.io/json"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// ignored stands for a field that may hold anything.
type ignored struct{}

func (*ignored) UnmarshalJSON([]byte) error { return nil }

// decodeStrict decodes a document that may have only T's fields.
func decodeStrict[T any](doc document) (*T, error) {
	return decode[T](doc, func(string) bool { return true })
}

// decodeSubset fills the API type T with the fields that Subset lists. Others
// may hold anything, unless they look like a mistake for one of those.
func decodeSubset[Subset, T any](doc document) (*T, error) {
	subset, err := decode[Subset](doc, func(path string) bool { return isMistake(reflect.TypeFor[Subset](), path) })
	if err != nil {
		return nil, err
	}
	data, err := json.Marshal(subset)
	if err != nil {
		return nil, err
	}
	out := new(T)
	return out, describeTypeError(json.Unmarshal(data, out))
}

// decodePolicy is decodeStrict after a round trip that turns JSON's 80.0 into 80, as kubectl's does.
func decodePolicy[Spec any](doc document) (*policy[Spec], error) {
	if doc.plain {
		return decodeStrict[policy[Spec]](doc)
	}
	if err := checkDuplicates[map[string]any](doc); err != nil {
		return nil, err
	}
	var value any
	if err := strictjson.UnmarshalCaseSensitivePreserveInts(doc.json, &value); err != nil {
		return nil, err
	}
	data, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	return decodeStrict[policy[Spec]](document{json: data})
}

func decode[T any](doc document, refuseUnknown func(path string) bool) (*T, error) {
	out := new(T)
	unknown, err := strictjson.UnmarshalStrict(doc.json, out, strictjson.DisallowUnknownFields)
	if err != nil {
		return nil, describeTypeError(err)
	}
	for _, err := range unknown {
		if field, ok := errors.AsType[strictjson.FieldError](err); !ok || refuseUnknown(field.FieldPath()) {
			return nil, err
		}
	}
	return out, checkDuplicates[T](doc)
}

// checkDuplicates refuses a document that gives one of T's fields twice.
func checkDuplicates[T any](doc document) error {
	keys := doc.keys
	if keys == nil {
		keys = doc.json
	}
	if doc.plain || !bytes.HasPrefix(keys, []byte("{")) {
		return nil
	}
	duplicates, err := strictjson.UnmarshalStrict(keys, new(T), strictjson.DisallowDuplicateFields)
	if len(duplicates) > 0 {
		return duplicates[0]
	}
	return describeTypeError(err)
}

// isMistake decides about the unknown field at a path such as "spec.containers[0].port".
// Kubernetes versions differ in specs and statuses, but not at the top level or in metadata.
func isMistake(t reflect.Type, path string) bool {
	for top := true; ; top = false {
		for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
			t = t.Elem()
		}
		if t.Kind() != reflect.Struct {
			return false
		}
		step, rest, nested := strings.Cut(path, ".")
		name, _, _ := strings.Cut(step, "[")
		fields := slices.Collect(t.Fields())
		known := slices.IndexFunc(fields, func(f reflect.StructField) bool { return jsonName(f) == name })
		if known < 0 || !nested {
			similar := slices.ContainsFunc(fields, func(f reflect.StructField) bool { return model.Resembles(jsonName(f), path) })
			return top || t == reflect.TypeFor[metadata]() || similar
		}
		t, path = fields[known].Type, rest
	}
}

func jsonName(f reflect.StructField) string {
	name, _, _ := strings.Cut(f.Tag.Get("json"), ",")
	return name
}

// describeTypeError says in a manifest's terms what the decoder says in Go's.
func describeTypeError(err error) error {
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return err
	}
	want := "a whole number in range"
	switch kind := mismatch.Type.Kind(); {
	case mismatch.Type == reflect.TypeFor[timestamp]():
		want = "a time such as 2030-01-02T03:04:05Z"
	case kind == reflect.Float64:
		want = "a number"
	case kind == reflect.String:
		want = "a string (quote a number, or a word such as yes or no)"
	case kind == reflect.Bool:
		want = "true or false"
	case kind == reflect.Slice:
		want = "a list"
	case kind == reflect.Map, kind == reflect.Struct:
		want = "a mapping"
	}
	return fmt.Errorf("%s: must be %s, got %s", mismatch.Field, want, mismatch.Value)
}

// timestamp is a metav1.Time whose errors are of the type to which the decoder adds the field's name.
type timestamp struct{ metav1.Time }

func (t *timestamp) UnmarshalJSON(data []byte) error {
	if err := t.Time.UnmarshalJSON(data); err != nil {
		return &json.UnmarshalTypeError{Value: string(data), Type: reflect.TypeFor[timestamp]()}
	}
	return nil
}
