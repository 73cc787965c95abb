package kube

import (
	"iter"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// objects is a map from key to object. Pods are so many that they have a form of their own, at a third of the size.
type objects struct {
	pods     map[string]map[string]*model.Pod // by namespace and name
	podCount int
	others   map[model.Key]model.Object
}

func newObjects() objects {
	return objects{pods: map[string]map[string]*model.Pod{}, others: map[model.Key]model.Object{}}
}

func (o *objects) len() int { return o.podCount + len(o.others) }

func (o *objects) get(key model.Key) model.Object {
	if pod := o.pods[key.Namespace][key.Name]; pod != nil {
		return model.Object{Pod: pod}
	}
	return o.others[key]
}

// set deletes with the zero Object.
func (o *objects) set(key model.Key, object model.Object) {
	pods := o.pods[key.Namespace]
	before := len(pods)
	switch {
	case object.Pod != nil:
		if pods == nil {
			pods = map[string]*model.Pod{}
			o.pods[key.Namespace] = pods
		}
		pods[key.Name] = object.Pod
	case object != model.Object{}:
		o.others[key] = object
	default:
		delete(o.others, key)
		delete(pods, key.Name)
		if len(pods) == 0 {
			delete(o.pods, key.Namespace)
		}
	}
	o.podCount += len(pods) - before
}

// all allows deletions meanwhile.
func (o *objects) all() iter.Seq2[model.Key, model.Object] {
	return func(yield func(model.Key, model.Object) bool) {
		for _, pods := range o.pods {
			for _, pod := range pods {
				if !yield(pod.Key, model.Object{Pod: pod}) {
					return
				}
			}
		}
		for key, object := range o.others {
			if !yield(key, object) {
				return
			}
		}
	}
}
