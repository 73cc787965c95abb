package bigcluster

import (
	"encoding/json"
	"net/http"
	"path"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// scope is one Node or Namespace, the NetworkPolicies in a namespace, or all cluster policies.
type scope struct{ resource, namespace string }

// index keeps a copy of an object for list. The caller holds s.mu.
func (s *Server) index(resource string, object runtime.Object, deleted bool) {
	name, sc := object.(metav1.Object).GetName(), scope{resource, object.(metav1.Object).GetNamespace()}
	switch resource {
	case "pods":
		return
	case "namespaces", "nodes":
		sc.namespace = name
	}
	if deleted {
		delete(s.scopes[sc], name)
		return
	}
	if s.scopes[sc] == nil {
		s.scopes[sc] = map[string]runtime.Object{}
	}
	s.scopes[sc][name] = object.DeepCopyObject()
}

// list serves one scope in one page, as metadata if the client asks for that.
func (s *Server) list(w http.ResponseWriter, r *http.Request, resource string) {
	sc := scope{resource, strings.TrimPrefix(r.URL.Query().Get("fieldSelector"), "metadata.name=")}
	if parent := path.Dir(r.URL.Path); path.Base(path.Dir(parent)) == "namespaces" {
		sc.namespace = path.Base(parent)
	}
	// A list of one only asks if the resource is there, and at what version.
	if sc.namespace == "" && resource != clusterPolicies && r.URL.Query().Get("limit") != "1" {
		w.WriteHeader(http.StatusNotImplemented)
		return
	}
	var whole metav1.List
	partial := metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "meta.k8s.io/v1", Kind: "PartialObjectMetadataList"}}
	s.mu.Lock()
	whole.ResourceVersion = strconv.Itoa(s.version)
	for _, object := range s.scopes[sc] {
		whole.Items = append(whole.Items, runtime.RawExtension{Object: object})
		partial.Items = append(partial.Items, *meta.AsPartialObjectMetadata(object.(metav1.Object)))
	}
	s.mu.Unlock()

	if strings.Contains(r.Header.Get("Accept"), "as="+partial.Kind) {
		partial.ListMeta = whole.ListMeta
		w.Header().Set("Content-Type", runtime.ContentTypeProtobuf)
		_, _ = w.Write(Protobuf(&partial))
		return
	}
	whole.APIVersion, whole.Kind = emptyObjects[resource].GetObjectKind().GroupVersionKind().ToAPIVersionAndKind()
	whole.Kind += "List"
	_ = json.NewEncoder(w).Encode(whole)
}

func (s *Server) get(w http.ResponseWriter, sc scope) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = json.NewEncoder(w).Encode(s.scopes[sc][sc.namespace])
}
