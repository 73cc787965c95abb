package datapath

import (
	"errors"
	"fmt"
	"maps"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// ApplyNames writes a change to Names and to their port tables. It raises no
// epoch and takes no lock, so it may run beside Apply. A program may still be
// reading a port table for a moment after the last name has left it.
func (d *Datapath) ApplyNames(change tables.Tables) error {
	w := writer{maps: d.maps}
	put(&w, bpfMapPorts, change.Ports, encodePortKey, encodeRow)
	drop(&w, bpfMapNames, change.Names, encodeNameKey)
	put(&w, bpfMapNames, change.Names, encodeNameKey, encodeNameTables)
	drop(&w, bpfMapPorts, change.Ports, encodePortKey)
	return w.err
}

// ReadNames returns Names and their port tables.
func (d *Datapath) ReadNames() (tables.Tables, error) {
	t := tables.New()
	err := errors.Join(
		readInto(t.Names, d.maps[bpfMapNames], (*bpfNameKey).decode, (*bpfNameTables).decode),
		readInto(t.Ports, d.maps[bpfMapPorts], (*bpfPortKey).decode, (*bpfRow).decode),
	)
	if err != nil {
		return t, fmt.Errorf("read the learned names: %w", err)
	}
	maps.DeleteFunc(t.Ports, func(key tables.PortKey, row tables.Row) bool { return !isLearned(key, row) })
	return t, nil
}

func isLearned(key tables.PortKey, _ tables.Row) bool { return key.Table&tables.Learned != 0 }
