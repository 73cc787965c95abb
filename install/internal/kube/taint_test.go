package kube

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

const taintedNode = `{"type":"ADDED","object":{"apiVersion":"v1","kind":"Node","metadata":{"name":"a","resourceVersion":"7"},
"spec":{"taints":[{"key":"latch/not-ready","effect":"NoSchedule"},{"key":"other","effect":"NoSchedule"},
{"key":"startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready","effect":"NoSchedule"},
{"key":"readiness.k8s.io/latch-not-ready","value":"new-node","effect":"NoSchedule"}]}}}`

// staleCache is what a server on an old etcd tells a watch that wants fresh data.
const staleCache = `{"type":"ERROR","object":{"apiVersion":"v1","kind":"Status","status":"Failure","reason":"Timeout","code":504}}`

func TestTaintIsRemovedOnceReadyThoughTheNodeIsQuiet(t *testing.T) {
	expectTaintsLeft(t, nil, `{"key":"other","effect":"NoSchedule"}`)
}

func TestUsersTaintsStayWhileThereIsNoPrimary(t *testing.T) {
	expectTaintsLeft(t, ErrOnlyAutomatic, `{"key":"latch/not-ready","effect":"NoSchedule"},{"key":"other","effect":"NoSchedule"},`+
		`{"key":"startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready","effect":"NoSchedule"}`)
}

// expectTaintsLeft fails the first check of readiness, and answers the second as given.
func expectTaintsLeft(t *testing.T, readiness error, left string) {
	t.Parallel()
	patches := make(chan string, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch {
		case r.Method == http.MethodPatch:
			body, _ := io.ReadAll(r.Body)
			patches <- r.URL.Path + " " + string(body)
		case r.URL.Query().Get("resourceVersion") != "0":
			fmt.Fprint(w, staleCache)
		default:
			fmt.Fprint(w, taintedNode)
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}
	}))
	defer server.Close()
	kubeconfig := t.TempDir() + "/kubeconfig"
	writeErr := os.WriteFile(kubeconfig, fmt.Appendf(nil,
		"{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q}}]}", server.URL), 0o600)
	client, err := NewClient(kubeconfig)
	if err := errors.Join(writeErr, err); err != nil {
		t.Fatal(err)
	}

	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	var asked atomic.Int32
	running.Go(func() {
		client.RemoveTaint(ctx, "a", func(context.Context) error {
			if asked.Add(1) == 1 {
				return errors.New("not ready")
			}
			return readiness
		})
	})

	want := `/api/v1/nodes/a {"metadata":{"resourceVersion":"7"},"spec":{"taints":[` + left + `]}}`
	select {
	case got := <-patches:
		if got != want || asked.Load() != 2 {
			t.Errorf("after %d checks of readiness, got %s; want 2 and %s", asked.Load(), got, want)
		}
	case <-ctx.Done():
		t.Error("the taint stays")
	}
}
