package kube

import (
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/model/modeltest"
	"github.com/latch-policy/latch/internal/must"
)

// scriptedServer plays an API server in the states that are hard to bring a
// real one to. conformance/apiserver tests against the real one.
type scriptedServer struct {
	*httptest.Server
	// streams says whether it can stream a list.
	streams bool

	mu sync.Mutex
	// These are by resource. A resource without objects, not even none, is not served.
	objects  map[string][]string
	failures map[string]int
	watches  map[string]chan string
	events   int
	// version is that of every list.
	version string
	// lists has the resource of each list of a scope, with a star if it was for whole objects.
	lists []string
	// gate holds back the answers to those lists, which are from before the wait.
	gate sync.RWMutex
}

const clusterPolicies = "clusternetworkpolicies"

var resourceTypes = map[string]struct{ apiVersion, kind string }{
	"pods":                 {"v1", model.KindPod},
	"nodes":                {"v1", model.KindNode},
	"namespaces":           {"v1", model.KindNamespace},
	"networkpolicies":      {model.NetworkingGroup + "/v1", model.KindNetworkPolicy},
	clusterPolicies:        {model.ClusterPolicyGroup + "/v1beta1", model.KindClusterPolicy},
	"adminnetworkpolicies": {model.ClusterPolicyGroup + "/v1alpha1", model.KindAdminPolicy},
	"latchnetworkpolicies": {model.APIVersions[model.KindLatchPolicy][0], model.KindLatchPolicy},
	"services":             {"v1", model.KindService},
	"endpointslices":       {"discovery.k8s.io/v1", model.KindEndpointSlice},
}

func newScriptedServer(t *testing.T, streams bool) *scriptedServer {
	s := &scriptedServer{
		streams:  streams,
		version:  "1",
		objects:  map[string][]string{"pods": nil, "nodes": nil, "namespaces": nil, "networkpolicies": nil},
		failures: map[string]int{},
		watches:  map[string]chan string{},
	}
	for name := range resourceTypes {
		s.watches[name] = make(chan string)
	}
	s.Server = httptest.NewServer(s)
	t.Cleanup(s.Close)
	return s
}

func (s *scriptedServer) follow(t *testing.T) *modeltest.Recorder {
	kube, err := New(&rest.Config{Host: s.URL}, "node1", nil, slog.New(slog.DiscardHandler))
	must.NoError(t, err)
	return modeltest.Record(t, kube)
}

// set replaces a resource's objects, each given as its JSON fields, and tells no watch.
func (s *scriptedServer) set(resource string, objects ...string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.objects[resource] = objects
}

func (s *scriptedServer) setVersion(version int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.version = strconv.Itoa(version)
}

func (s *scriptedServer) listed() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.Join(slices.Sorted(slices.Values(s.lists)), " ")
}

// fail answers requests for a resource with a status code, or with 0, properly again.
func (s *scriptedServer) fail(resource string, code int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failures[resource] = code
}

func (s *scriptedServer) send(resource, verb, fields string) {
	s.watches[resource] <- watchEvent(resource, verb, fields)
}

func (s *scriptedServer) expire(resource string) {
	s.watches[resource] <- `{"type": "ERROR", "object": {"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "Expired", "code": 410}}`
}

func watchEvent(resource, verb, fields string) string {
	t := resourceTypes[resource]
	return fmt.Sprintf(`{"type": %q, "object": {"apiVersion": %q, "kind": %q, %s}}`, verb, t.apiVersion, t.kind, fields)
}

func (s *scriptedServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	resource, query := path.Base(r.URL.Path), r.URL.Query()
	s.mu.Lock()
	objects, served := s.objects[resource]
	_, hasCRD := s.objects[clusterPolicies]
	failure := s.failures[resource]
	if resource == "events" {
		s.events++
	}
	version, metadataOnly := s.version, r.Header.Get("Accept") == acceptMetadata
	direct := s.streams && query.Get("limit") == strconv.Itoa(pageSize) && !query.Has("continue")
	if direct {
		s.lists = append(s.lists, resource+map[bool]string{false: "*"}[metadataOnly])
	}
	s.mu.Unlock()
	if direct {
		s.gate.RLock()
		defer s.gate.RUnlock()
	}
	w.Header().Set("Content-Type", "application/json")
	switch {
	case failure != 0:
		w.WriteHeader(failure)
	case resource == model.ClusterPolicyGroup && hasCRD:
		fmt.Fprint(w, `{"apiVersion": "v1", "kind": "APIGroup", "versions": [{"version": "v1beta1"}]}`)
	case !served:
		w.WriteHeader(http.StatusNotFound)
	case strings.Contains(r.URL.Path, "/pods/"):
		fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "Pod", %s}`, objects[0])
	case !query.Has("watch"):
		t := resourceTypes[resource]
		if metadataOnly {
			t.apiVersion, t.kind = "meta.k8s.io/v1", "PartialObjectMetadata"
		}
		servePage(w, t.apiVersion, t.kind, version, objects, query.Get("continue"))
	case !query.Has("sendInitialEvents"):
		s.serveWatch(w, r, resource)
	case s.streams:
		for _, fields := range objects {
			fmt.Fprintln(w, watchEvent(resource, "ADDED", fields))
		}
		fmt.Fprintln(w, watchEvent(resource, "BOOKMARK", `"metadata": {"resourceVersion": "`+version+`", "annotations": {"k8s.io/initial-events-end": "true"}}`))
		s.serveWatch(w, r, resource)
	default:
		w.WriteHeader(http.StatusUnprocessableEntity)
	}
}

// servePage serves one object a page.
func servePage(w http.ResponseWriter, apiVersion, kind, version string, objects []string, token string) {
	var item, next string
	i, _ := strconv.Atoi(token)
	if i < len(objects) {
		item, next = "{"+objects[i]+"}", strconv.Itoa(i+1)
	}
	fmt.Fprintf(w, `{"apiVersion": %q, "kind": "%sList", "metadata": {"resourceVersion": %q, "continue": %q}, "items": [%s]}`,
		apiVersion, kind, version, next, item)
}

func (s *scriptedServer) serveWatch(w http.ResponseWriter, r *http.Request, resource string) {
	for event := ""; !strings.Contains(event, "ERROR"); {
		w.(http.Flusher).Flush()
		select {
		case event = <-s.watches[resource]:
			fmt.Fprintln(w, event)
		case <-r.Context().Done():
			return
		}
	}
}
