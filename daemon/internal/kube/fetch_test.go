package kube

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/model/modeltest"
	"github.com/latch-policy/latch/internal/must"
)

// at returns the fields of an object in shop whose UID is its name.
func at(version int, name string) string {
	return fmt.Sprintf(`"metadata": {"namespace": "shop", "name": %q, "uid": %[1]q, "resourceVersion": "%d"}`, name, version)
}

func podOn(node, name, phase string) string {
	return at(1, name) + fmt.Sprintf(`, "spec": {"nodeName": %q}, "status": {"phase": %q}`, node, phase)
}

func fetch(t *testing.T, r *modeltest.Recorder, name string) error {
	pod, err := r.Fetch(t.Context(), model.PodID{Key: model.Key{Namespace: "shop", Name: name}, UID: name})
	if err == nil && (pod == nil || pod.UID != name) {
		return fmt.Errorf("Fetch(%s) = %+v", name, pod)
	}
	return err
}

func expectLists(t *testing.T, server *scriptedServer, want string) {
	t.Helper()
	if got := server.listed(); got != want {
		t.Errorf("lists = %q, want %q", got, want)
	}
}

func TestPodsShareOnlyReadsThatBeganAfterThem(t *testing.T) {
	server := newScriptedServer(t, true)
	r := server.follow(t)
	r.Next("[]")
	server.gate.Lock()
	server.send("pods", "ADDED", podOn("node1", "first", "Pending"))
	must.Become(t, "the reads are under way", func() bool { return server.listed() == "namespaces networkpolicies" })

	server.set("networkpolicies", at(2, "deny"))
	server.setVersion(2)
	for i := range 110 {
		server.send("pods", "ADDED", podOn("node1", fmt.Sprint(i), "Pending"))
	}
	must.Become(t, "the watch has every pod", func() bool { return strings.Contains(r.Take(), "shop/109") })
	var adds sync.WaitGroup
	for i := range 110 {
		adds.Go(func() {
			if err := fetch(t, r, fmt.Sprint(i)); err != nil {
				t.Error(err)
			}
		})
	}
	server.gate.Unlock()
	adds.Wait()
	if got := r.Take(); got != "[policy shop/deny]" {
		t.Errorf("when Fetch returned, apply had had %q", got)
	}
	expectLists(t, server, "namespaces namespaces networkpolicies networkpolicies networkpolicies*")
}

func TestOnlyPendingPodsOfThisNodeAreReadAheadOfFetch(t *testing.T) {
	server := newScriptedServer(t, true)
	server.set("pods", podOn("node1", "running", "Running"), podOn("node2", "remote", "Pending"))
	server.set("networkpolicies", at(1, "known"))
	r := server.follow(t)
	r.Next("[pod shop/remote, pod shop/running, policy shop/known]")
	kube := r.Source.(*Source)
	if pod := kube.newestUnread("shop"); pod != nil {
		t.Errorf("%s is to be read", pod.Key)
	}
	expectLists(t, server, "")

	server.setVersion(2)
	for range 2 {
		must.NoError(t, fetch(t, r, "running"))
		expectLists(t, server, "namespaces networkpolicies")
	}
	server.send("pods", "DELETED", podOn("node1", "running", "Running"))
	r.Next("[-pod shop/running]")
	kube.mu.Lock()
	defer kube.mu.Unlock()
	if len(kube.localPods)+len(kube.reads) > 0 {
		t.Errorf("left over: %v, %v", kube.localPods, kube.reads)
	}
}

func TestFetchFailsUntilEveryReadSucceeds(t *testing.T) {
	for _, resource := range []string{"namespaces", "networkpolicies", clusterPolicies} {
		t.Run(resource, func(t *testing.T) {
			server := newScriptedServer(t, true)
			server.set("web", podOn("node1", "web", "Pending"))
			r := server.follow(t)
			r.Next("[]")
			server.fail(resource, http.StatusInternalServerError)
			if err := fetch(t, r, "web"); err == nil || !strings.Contains(err.Error(), "list "+resource) {
				t.Errorf("Fetch = %v", err)
			}
			server.fail(resource, 0)
			must.NoError(t, fetch(t, r, "web"))
		})
	}
}

func TestVersionsThatGoBackEndEveryWatch(t *testing.T) {
	server := newScriptedServer(t, true)
	server.set("networkpolicies", at(90, "lost"))
	server.set("pods", podOn("node2", "lost", "Running"))
	server.setVersion(100)
	r := server.follow(t)
	r.Next("[pod shop/lost, policy shop/lost]")

	// The watches stay open, and wait for versions above 100.
	server.set("networkpolicies", at(50, "restored"))
	server.set("pods")
	server.set("web", podOn("node1", "web", "Pending"))
	server.setVersion(60)
	must.NoError(t, fetch(t, r, "web"))
	got := r.Take()
	if !strings.Contains(got, "-policy shop/lost, policy shop/restored") {
		t.Errorf("when Fetch returned, apply had had %q", got)
	}
	must.Become(t, "the pods are listed again", func() bool { got += r.Take(); return strings.Contains(got, "-pod shop/lost") })
	must.Become(t, "the source is healthy", r.Healthy)
	server.send("networkpolicies", "DELETED", at(61, "restored"))
	r.Next("[-policy shop/restored]")
}

func TestFetchWaitsOutTheRemovalOfTheCRD(t *testing.T) {
	server := newScriptedServer(t, true)
	server.set(clusterPolicies, tenancy)
	server.set("web", podOn("node1", "web", "Pending"))
	r := server.follow(t)
	r.Next("[policy tenancy]")
	server.fail(clusterPolicies, http.StatusNotFound)
	must.Eventually(t, func() error { return fetch(t, r, "web") })
	if got := r.Take(); got != "[-policy tenancy]" {
		t.Errorf("when Fetch returned, apply had had %q", got)
	}
}
