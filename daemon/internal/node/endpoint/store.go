package endpoint

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
)

// store is the folder of records. It is not synced: no sandbox survives a power cut.
type store string

func (s store) path(id string) string {
	return filepath.Join(string(s), fmt.Sprintf("%x.json", sha256.Sum256([]byte(id))))
}

// A record's last field is a checksum of all before it, in every format. The first release wrote none.
const sumField = `,"sum":`

func sealed(fields []byte) []byte {
	return fmt.Appendf(bytes.Clone(fields), "%s%d}", sumField, crc32.ChecksumIEEE(fields))
}

func intact(data []byte) bool {
	var seal struct{ Sum *uint32 }
	if json.Unmarshal(data, &seal) == nil && seal.Sum == nil {
		return true
	}
	return bytes.Equal(data, sealed(data[:max(bytes.LastIndex(data, []byte(sumField)), 0)]))
}

func (s store) save(r record) error {
	r.Format = recordFormat
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	// The folder is made here, so that one that was wiped comes back.
	next := s.path(r.ID) + ".next"
	if err := errors.Join(os.MkdirAll(string(s), 0o700), os.WriteFile(next, sealed(data[:len(data)-1]), 0o600)); err != nil {
		return errors.Join(err, remove(next))
	}
	return os.Rename(next, s.path(r.ID))
}

func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// load returns the records, and what was wrong with the others, which it removes.
// Their sandboxes are found again in the kernel.
func (s store) load() (records map[string]*record, damaged []error, _ error) {
	entries, err := os.ReadDir(string(s))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, err
	}
	records = map[string]*record{}
	var useless []string
	for _, e := range entries {
		path := filepath.Join(string(s), e.Name())
		var r record
		data, err := os.ReadFile(path)
		if err == nil {
			err = json.Unmarshal(data, &r)
		}
		switch {
		case r.Format > recordFormat && intact(data):
			return nil, nil, fmt.Errorf("%s has format %d and this latchd knows only %d: run the release that wrote it", path, r.Format, recordFormat)
		case filepath.Ext(path) == ".next": // a write that was cut short
		case err != nil:
			damaged = append(damaged, fmt.Errorf("%s: %w", path, err))
		case !intact(data):
			damaged = append(damaged, fmt.Errorf("%s: its checksum is wrong", path))
		case s.path(r.ID) != path || len(r.Veths) == 0 || r.Pod.Name == "":
			damaged = append(damaged, fmt.Errorf("%s: it names no sandbox, veth or pod", path))
		default:
			records[r.ID] = &r
			continue
		}
		useless = append(useless, path)
	}
	for _, path := range useless {
		if err := os.RemoveAll(path); err != nil {
			damaged = append(damaged, err)
		}
	}
	return records, damaged, nil
}
