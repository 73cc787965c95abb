package manifest

import (
	"cmp"
	"fmt"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// objectSet holds the objects of one file, or of several.
type objectSet map[model.ObjectID]model.Object

// add puts an object in s. Only a Namespace may be there already, and then its
// labels are merged. other names the file that s has id from, for the error.
func (s objectSet) add(id model.ObjectID, object model.Object, other string) error {
	old, seen := s[id]
	if !seen {
		s[id] = object
		return nil
	}
	if id.Kind != model.KindNamespace {
		return conflictError("", other)
	}
	for key, now := range object.Namespace.Labels.All() {
		if value, ok := old.Namespace.Labels.Lookup(key); ok && value != now {
			return conflictError(key, other)
		}
	}
	merged := *old.Namespace
	merged.UID = cmp.Or(merged.UID, object.Namespace.UID)
	merged.Labels = merged.Labels.With(object.Namespace.Labels.Set())
	s[id] = model.Object{Namespace: &merged}
	return nil
}

// conflictError is for a whole object or, if label is set, for that label of a Namespace.
func conflictError(label, other string) error {
	if label == "" {
		return fmt.Errorf("also defined in %s", other)
	}
	return fmt.Errorf("the label %q has another value in %s", label, other)
}

func compareIDs(a, b model.ObjectID) int {
	return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}
