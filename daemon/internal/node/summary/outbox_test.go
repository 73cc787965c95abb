package summary

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/internal/must"
)

func TestFailedSaveIsTriedAgain(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "run")
	path := filepath.Join(dir, "summaries.json")
	o, err := OpenOutbox(path)
	must.NoError(t, err)
	o.add(v1alpha1.Connection{From: v1alpha1.End{Namespace: "shop"}, Egress: &v1alpha1.Decision{}, Count: 1})

	must.NoError(t, os.WriteFile(dir, nil, 0o600))
	if o.SaveFresh() == nil {
		t.Fatal("SaveFresh succeeded with a file in its directory's place")
	}
	must.NoError(t, os.Remove(dir))
	must.NoError(t, o.SaveFresh())

	next, err := OpenOutbox(path)
	must.NoError(t, err)
	if len(next.fresh) != 1 {
		t.Errorf("the next daemon has %d fresh entries, want 1", len(next.fresh))
	}
}
