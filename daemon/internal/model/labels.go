package model

import (
	"iter"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"k8s.io/apimachinery/pkg/labels"
)

// Labels are an object's labels in one string, which takes a fraction of a map's memory and has
// no pointers to trace. Equal sets are equal strings. The zero value is empty.
type Labels string

// Each label is startOfKey, its key, startOfValue and its value, in the order of the keys. A
// common key is written as one byte. UTF-8 never has the first two, and never starts with the third.
const (
	startOfKey, startOfValue = "\xff", "\xfe"
	firstCommonKey           = 0x80
)

var commonKeys = []string{
	"app.kubernetes.io/name", "app.kubernetes.io/instance", "app.kubernetes.io/version", "app.kubernetes.io/component",
	"app.kubernetes.io/part-of", "app.kubernetes.io/managed-by", "helm.sh/chart",
	"pod-template-hash", "pod-template-generation", "controller-revision-hash",
	"statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index",
	"job-name", "controller-uid", "batch.kubernetes.io/job-name", "batch.kubernetes.io/controller-uid",
	"kubernetes.io/metadata.name", "kubernetes.io/hostname", "kubernetes.io/arch", "kubernetes.io/os",
	"beta.kubernetes.io/arch", "beta.kubernetes.io/os", "node.kubernetes.io/instance-type",
	"topology.kubernetes.io/region", "topology.kubernetes.io/zone",
}

func expandKey(written string) string {
	if len(written) == 1 && written[0] >= firstCommonKey {
		return commonKeys[written[0]-firstCommonKey]
	}
	return written
}

// LabelsOf returns a set's labels.
func LabelsOf(set map[string]string) Labels {
	text := make([]byte, 0, 512)
	for _, key := range slices.Sorted(maps.Keys(set)) {
		if !utf8.ValidString(key) {
			continue // no selector can name it
		}
		text = append(text, startOfKey...)
		if i := slices.Index(commonKeys, key); i >= 0 {
			text = append(text, firstCommonKey+byte(i))
		} else {
			text = append(text, key...)
		}
		text = append(append(text, startOfValue...), strings.ToValidUTF8(set[key], "?")...)
	}
	return Labels(text)
}

// cutLabel splits text after its first label.
func cutLabel(text string) (key, value, rest string) {
	key, value, _ = strings.Cut(text[1:], startOfValue)
	if end := strings.Index(value, startOfKey); end >= 0 {
		value, rest = value[:end], value[end:]
	}
	return expandKey(key), value, rest
}

// Lookup is a binary search, since a tenant may give a pod thousands of labels.
func (l Labels) Lookup(wanted string) (string, bool) {
	for text := string(l); text != ""; {
		middle := strings.LastIndex(text[:len(text)/2+1], startOfKey)
		switch key, value, rest := cutLabel(text[middle:]); strings.Compare(key, wanted) {
		case 0:
			return value, true
		case -1:
			text = rest
		default:
			text = text[:middle]
		}
	}
	return "", false
}

// Has reports whether there is a label with the key.
func (l Labels) Has(key string) bool {
	_, found := l.Lookup(key)
	return found
}

// Get returns a label's value, or "".
func (l Labels) Get(key string) string {
	value, _ := l.Lookup(key)
	return value
}

// Len counts the labels.
func (l Labels) Len() int { return strings.Count(string(l), startOfKey) }

// All yields the labels in the order of their keys.
func (l Labels) All() iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for text := string(l); text != ""; {
			key, value, rest := cutLabel(text)
			if !yield(key, value) {
				return
			}
			text = rest
		}
	}
}

// Set returns the labels as a new map.
func (l Labels) Set() labels.Set { return maps.Collect(l.All()) }

// With returns the labels with others added, or put in their place.
func (l Labels) With(others map[string]string) Labels { return LabelsOf(labels.Merge(l.Set(), others)) }

func (l Labels) String() string { return l.Set().String() }
