package bigcluster

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	netv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/watch"
	cnp "sigs.k8s.io/network-policy-api/apis/v1beta1"
)

const clusterPolicies = "clusternetworkpolicies"

// emptyObjects has an empty object of each resource.
var emptyObjects = map[string]runtime.Object{
	"pods":            &corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}},
	"nodes":           &corev1.Node{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Node"}},
	"namespaces":      &corev1.Namespace{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Namespace"}},
	"networkpolicies": &netv1.NetworkPolicy{TypeMeta: newPolicy(0, "").TypeMeta},
	clusterPolicies:   &cnp.ClusterNetworkPolicy{TypeMeta: ClusterPolicies(0)[0].TypeMeta},
}

// Locate returns an object's resource, and its name with any namespace before it.
func Locate(object runtime.Object) (resource, name string) {
	kind := strings.ToLower(object.GetObjectKind().GroupVersionKind().Kind)
	meta := object.(metav1.Object)
	return strings.Replace(kind, "policy", "policie", 1) + "s", path.Join(meta.GetNamespace(), meta.GetName())
}

// Protobuf returns a built-in object as an API server stores and sends it.
func Protobuf(object runtime.Object) []byte {
	var out bytes.Buffer
	check(protobuf.NewSerializer(nil, nil).Encode(object, &out))
	return out.Bytes()
}

func check(err error) {
	if err != nil {
		panic(fmt.Sprint("encode a made-up object: ", err))
	}
}

// frame returns a watch event as it is sent: JSON for the CRD, and else protobuf.
func frame(resource string, verb watch.EventType, object runtime.Object) []byte {
	if resource == clusterPolicies {
		data, err := json.Marshal(metav1.WatchEvent{Type: string(verb), Object: runtime.RawExtension{Object: object}})
		check(err)
		return append(data, '\n')
	}
	data, err := (&metav1.WatchEvent{Type: string(verb), Object: runtime.RawExtension{Raw: Protobuf(object)}}).Marshal()
	check(err)
	return append(binary.BigEndian.AppendUint32(make([]byte, 0, 4+len(data)), uint32(len(data))), data...)
}

// Server stands in for an API server, where a real one would not fit beside
// the daemon. It streams lists and changes, answers the lists that precede a
// pod's start, and accepts and ignores any write.
// It keeps no history, so a watch that is resumed has expired.
type Server struct {
	mu      sync.Mutex
	version int
	objects map[string]map[string][]byte // ADDED events, by resource and name
	watches map[chan []byte]string       // to their resources
	// scopes has Nodes, Namespaces and policies, by the list that finds them and by name.
	scopes map[scope]map[string]runtime.Object
	listed time.Time
}

// NewServer returns a server without objects.
func NewServer() *Server {
	s := &Server{objects: map[string]map[string][]byte{}, watches: map[chan []byte]string{}, scopes: map[scope]map[string]runtime.Object{}}
	for resource := range emptyObjects {
		s.objects[resource] = map[string][]byte{}
	}
	return s
}

// Write stores or deletes an object, and returns when its event was sent.
func (s *Server) Write(object runtime.Object, deleted bool) time.Time {
	resource, name := Locate(object)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.version++
	object.(metav1.Object).SetResourceVersion(strconv.Itoa(s.version))
	var event []byte
	if deleted {
		event = frame(resource, watch.Deleted, object)
		delete(s.objects[resource], name)
	} else {
		added := frame(resource, watch.Added, object)
		event = added
		if s.objects[resource][name] != nil {
			event = frame(resource, watch.Modified, object)
		}
		s.objects[resource][name] = added
	}
	s.index(resource, object, deleted)
	sent := time.Now()
	for events, watched := range s.watches {
		if watched == resource {
			events <- event
		}
	}
	return sent
}

// Listed returns when the last list was sent to its end.
func (s *Server) Listed() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.listed
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	resource, query := path.Base(r.URL.Path), r.URL.Query()
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	switch {
	case r.Method != http.MethodGet:
		_, _ = io.WriteString(w, "{}")
	case resource == "policy.networking.k8s.io":
		_, _ = io.WriteString(w, `{"apiVersion": "v1", "kind": "APIGroup", "versions": [{"version": "v1beta1"}]}`)
	case path.Base(path.Dir(r.URL.Path)) == "nodes":
		s.get(w, scope{"nodes", resource})
	case emptyObjects[resource] == nil:
		w.WriteHeader(http.StatusNotFound)
	case query.Has("sendInitialEvents"):
		s.stream(w, r, resource)
	case !query.Has("watch"):
		s.list(w, r, resource)
	default:
		w.WriteHeader(http.StatusGone)
	}
}

func (s *Server) stream(w http.ResponseWriter, r *http.Request, resource string) {
	if resource != clusterPolicies {
		w.Header().Set("Content-Type", runtime.ContentTypeProtobuf+";stream=watch")
	}
	events, end := make(chan []byte, 1<<18), emptyObjects[resource].DeepCopyObject()
	end.(metav1.Object).SetAnnotations(map[string]string{metav1.InitialEventsAnnotationKey: "true"})
	s.mu.Lock()
	objects := maps.Clone(s.objects[resource])
	end.(metav1.Object).SetResourceVersion(strconv.Itoa(s.version))
	s.watches[events] = resource
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.watches, events)
	}()

	// Large writes leave the daemon most of a small machine.
	var chunk []byte
	for _, name := range slices.Sorted(maps.Keys(objects)) {
		chunk = append(chunk, objects[name]...)
		if len(chunk) > 1<<18 {
			if _, err := w.Write(chunk); err != nil {
				return
			}
			chunk = chunk[:0]
		}
	}
	_, _ = w.Write(append(chunk, frame(resource, watch.Bookmark, end)...))
	s.mu.Lock()
	s.listed = time.Now()
	s.mu.Unlock()
	for {
		if len(events) == 0 {
			w.(http.Flusher).Flush()
		}
		select {
		case event := <-events:
			_, _ = w.Write(event) // a failure ends the request's context
		case <-r.Context().Done():
			return
		}
	}
}
