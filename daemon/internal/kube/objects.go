package kube

import (
	"hash/maphash"
	"iter"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// objects is a map from key to object. Pods are so many that they go by a keyed
// hash, at a quarter of the size. One whose hash is taken goes with the others.
type objects struct {
	pods   map[uint64]*model.Pod
	others map[model.Key]model.Object
}

var keySeed = maphash.MakeSeed()

func newObjects() objects {
	return objects{pods: map[uint64]*model.Pod{}, others: map[model.Key]model.Object{}}
}

func (o *objects) len() int { return len(o.pods) + len(o.others) }

func (o *objects) get(key model.Key) model.Object {
	if pod := o.pods[maphash.Comparable(keySeed, key)]; pod != nil && pod.Key == key {
		return model.Object{Pod: pod}
	}
	return o.others[key]
}

// set deletes with the zero Object.
func (o *objects) set(key model.Key, object model.Object) {
	hash := maphash.Comparable(keySeed, key)
	if pod := o.pods[hash]; pod != nil && pod.Key == key {
		delete(o.pods, hash)
	}
	delete(o.others, key)
	if object.Pod != nil && o.pods[hash] == nil {
		o.pods[hash] = object.Pod
	} else if object != (model.Object{}) {
		o.others[key] = object
	}
}

// all allows deletions meanwhile.
func (o *objects) all() iter.Seq2[model.Key, model.Object] {
	return func(yield func(model.Key, model.Object) bool) {
		for _, pod := range o.pods {
			if !yield(pod.Key, model.Object{Pod: pod}) {
				return
			}
		}
		for key, object := range o.others {
			if !yield(key, object) {
				return
			}
		}
	}
}
