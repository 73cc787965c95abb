package endpoint

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/node/rundir"
)

// Store keeps a record of each of the loop's sandboxes, for the next daemon.
type Store struct {
	dir    string
	loop   *reconcile.Loop
	health *health.Health
	log    *slog.Logger

	mu     sync.Mutex
	stored map[string]storedRecord // by ID
}

type storedRecord struct {
	sandbox *reconcile.Sandbox
	data    []byte
}

// NewStore returns the store in a directory, which need not exist.
func NewStore(dir string, loop *reconcile.Loop, h *health.Health, log *slog.Logger) *Store {
	return &Store{dir: dir, loop: loop, health: h, log: log, stored: map[string]storedRecord{}}
}

func recordPath(dir, id string) string {
	return filepath.Join(dir, fmt.Sprintf("%x.json", sha256.Sum256([]byte(id))))
}

// Load returns the stored sandboxes. It removes damaged records, whose sandboxes are found again in the kernel.
func (s *Store) Load() ([]*reconcile.Sandbox, error) {
	sandboxes, damaged, err := loadRecords(s.dir, s.loop.Snapshot().Model.Here)
	if err != nil {
		return nil, fmt.Errorf("read the endpoint records: %w", err)
	}
	for _, err := range damaged {
		s.log.Warn("discarded a damaged endpoint record", "error", err)
	}
	for _, sandbox := range sandboxes {
		data, _ := encodeRecord(sandbox) // without it, the record is written again
		s.stored[sandbox.ID] = storedRecord{data: data}
	}
	return sandboxes, nil
}

func loadRecords(dir, node string) (sandboxes []*reconcile.Sandbox, damaged []error, _ error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, err
	}
	var useless []string
	for _, e := range entries {
		path := filepath.Join(dir, e.Name())
		var r record
		data, err := os.ReadFile(path)
		if err == nil {
			err = json.Unmarshal(data, &r)
		}
		switch {
		case filepath.Ext(path) != ".json": // a write that was cut short
		case r.Format > recordFormat && r.matches(data):
			return nil, nil, fmt.Errorf("%s has format %d and this latchd knows only %d: run the release that wrote it", path, r.Format, recordFormat)
		case err != nil:
			damaged = append(damaged, fmt.Errorf("%s: %w", path, err))
		case !r.matches(data):
			damaged = append(damaged, fmt.Errorf("%s: its checksum is wrong", path))
		case recordPath(dir, r.ID) != path || len(r.Veths) == 0 || r.Pod.Name == "":
			damaged = append(damaged, fmt.Errorf("%s: it names no sandbox, veth or pod", path))
		default:
			sandboxes = append(sandboxes, r.sandbox(node))
			continue
		}
		useless = append(useless, path)
	}
	for _, path := range useless {
		if err := os.RemoveAll(path); err != nil {
			damaged = append(damaged, err)
		}
	}
	return sandboxes, damaged, nil
}

// Run saves after each change to the sandboxes, until ctx ends.
func (s *Store) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.loop.SandboxesChanged():
			s.Save()
		}
	}
}

// Restore is Save, and also writes again the records that someone has deleted.
func (s *Store) Restore() {
	s.mu.Lock()
	for id := range s.stored {
		if _, err := os.Stat(recordPath(s.dir, id)); err != nil {
			delete(s.stored, id)
		}
	}
	s.mu.Unlock()
	s.Save()
}

// Save makes the directory agree with the latest snapshot. A full disk must
// not cost a pod its policy, so a failure is only reported, and tried again.
func (s *Store) Save() {
	s.mu.Lock()
	defer s.mu.Unlock()
	snapshot := s.loop.Snapshot()
	if snapshot.Number == 0 {
		return // it has yet to have the stored sandboxes
	}
	var failed error
	// First, so that no veth is ever in two records.
	for id := range s.stored {
		if snapshot.Sandboxes.Get(id) == nil {
			failed = cmp.Or(failed, s.remove(id))
		}
	}
	for _, sandbox := range snapshot.Sandboxes {
		if s.stored[sandbox.ID].sandbox != sandbox {
			failed = cmp.Or(failed, s.write(sandbox))
		}
	}
	if failed != nil {
		failed = fmt.Errorf("cannot store every endpoint's record: %w", failed)
	}
	s.health.Report(health.Records, failed)
}

func (s *Store) remove(id string) error {
	if err := os.RemoveAll(recordPath(s.dir, id)); err != nil {
		return err
	}
	delete(s.stored, id)
	return nil
}

func (s *Store) write(sandbox *reconcile.Sandbox) error {
	data, err := encodeRecord(sandbox)
	if err != nil {
		return err
	}
	if !bytes.Equal(data, s.stored[sandbox.ID].data) {
		if err := rundir.WriteFile(recordPath(s.dir, sandbox.ID), data); err != nil {
			return err
		}
	}
	s.stored[sandbox.ID] = storedRecord{sandbox, data}
	return nil
}
