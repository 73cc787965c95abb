package status

import (
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func TestAFailingConditionHoldsUpNothingElse(t *testing.T) {
	for _, fault := range []string{"refused", "hangs"} {
		synctest.Test(t, func(t *testing.T) {
			broken, patches := true, map[string]int{}
			server := roundTripper(func(r *http.Request) (*http.Response, error) {
				w, name := httptest.NewRecorder(), path.Base(path.Dir(r.URL.Path))
				w.Header().Set("Content-Type", "application/json")
				if broken && name == "hangs" {
					<-r.Context().Done()
				}
				switch {
				case r.Context().Err() != nil:
					return nil, r.Context().Err()
				case broken && name == "refused":
					w.WriteHeader(http.StatusForbidden)
				case r.Method == http.MethodPatch:
					patches[name]++
				}
				_, err := io.Copy(w, r.Body)
				return w.Result(), err
			})
			config := &rest.Config{Host: "http://unused.invalid", Transport: server, QPS: -1}
			w := &writer{Tracker: must.Get(New(config, "latch", prometheus.NewRegistry(), slog.New(slog.DiscardHandler)))}
			s, list := w.scope("shop"), v1alpha1.PolicyList{}
			for _, name := range []string{"a", fault, "z"} {
				list.Policies = append(list.Policies, v1alpha1.PolicyEntry{Kind: model.KindLatchPolicy, Name: name, UID: types.UID(name), State: v1alpha1.PolicyEnforced})
			}
			for range 40 {
				w.write(t.Context(), s, s.stored, list, true)
			}
			if got := fmt.Sprint(patches); got != "map[a:1 z:1]" || s.stored == nil || !s.failed {
				t.Errorf("%s: patches %s, stored %t, failed %t", fault, got, s.stored != nil, s.failed)
			}
			broken = false
			w.write(t.Context(), s, s.stored, list, true)
			w.write(t.Context(), s, s.stored, list, true)
			if patches["a"] != 1 || patches[fault] != 1 || s.failed {
				t.Errorf("%s, and then works: patches %v, failed %t", fault, patches, s.failed)
			}
		})
	}
}
