package model

import (
	"cmp"
	"iter"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// Origin is what latchctl knows of an object beyond what decides a verdict. A daemon keeps none.
type Origin struct {
	// File is empty for an object from a cluster.
	File string
	// Annotations are only those that OwnAnnotations keeps.
	Annotations map[string]string
	// Ports are all that a pod's containers declare, with a name or without.
	Ports []NamedPort
	// PodLabels are those that a custom resource asks its operator to put on pods.
	PodLabels labels.Set
	// Locate is set with File, and does the work of Line.
	Locate func(path []string) int
}

// Line returns the line of File at which the object starts or, given a path of
// keys and indexes, that of the nearest part that it has. Without a file it is 0.
func (o *Origin) Line(path ...string) int {
	if o.Locate == nil {
		return 0
	}
	return o.Locate(path)
}

// AnnotationMarker is part of the key of every annotation that is meant for Latch.
const AnnotationMarker = "latch"

// OwnAnnotations returns the annotations that are meant for Latch, or nil. Of two values the later wins.
func OwnAnnotations(sets ...map[string]string) (own map[string]string) {
	for _, set := range sets {
		for key, value := range set {
			if !strings.Contains(key, AnnotationMarker) {
				continue
			}
			if own == nil {
				own = map[string]string{}
			}
			own[key] = value
		}
	}
	return own
}

// DeclaredPorts returns the ports for Origin.Ports.
func DeclaredPorts(spec *corev1.PodSpec) (ports []NamedPort) {
	for _, c := range slices.Concat(spec.Containers, spec.InitContainers) {
		for _, p := range c.Ports {
			if protocol, known := portProtocol(p.Protocol); known && validPort(p.ContainerPort) {
				ports = append(ports, NamedPort{Name: p.Name, Protocol: protocol, Port: uint16(p.ContainerPort)})
			}
		}
	}
	return ports
}

// CustomResources yields the files' objects for which an operator may create pods. Their kinds are KIND.GROUP.
func (s *State) CustomResources() iter.Seq2[ObjectID, *Origin] {
	return func(yield func(ObjectID, *Origin) bool) {
		for id, origin := range s.origins.All() {
			if strings.Contains(id.Kind, ".") && !yield(id, origin) {
				return
			}
		}
	}
}

var noOrigin = &Origin{}

// Origin never returns nil. A template goes by its pod's ID, and has its workload's origin.
func (s *State) Origin(id ObjectID) *Origin { return cmp.Or(s.origins.Get(id), noOrigin) }
