package datapath

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"slices"

	"github.com/cilium/ebpf"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// openMaps opens every map's pin, and makes those that are missing or too small.
func (d *Datapath) openMaps(spec *ebpf.CollectionSpec) error {
	spec.Maps[bpfMapAddresses].MaxEntries = d.config.MaxAddresses
	for _, name := range []string{bpfMapPeers, bpfMapNets, bpfMapPorts} {
		spec.Maps[name].MaxEntries = d.config.MaxRows
	}
	spec.Maps[bpfMapNets].MaxEntries += min(2*tables.MaxOverflowNets, math.MaxUint32-d.config.MaxRows)
	spec.Maps[bpfMapPorts].MaxEntries += min(tables.MaxLearnedRows, math.MaxUint32-d.config.MaxRows)
	for name, want := range spec.Maps {
		if name == constants {
			continue
		}
		m, err := d.openMap(want, d.pins.mapPath(name))
		if err != nil {
			return fmt.Errorf("map %s: %w", d.pins.mapPath(name), err)
		}
		d.maps[name] = m
		d.open = append(d.open, m)
	}
	// Release 0.1.0 had this map. Its programs keep it alive for as long as they run.
	return unpin(d.pins.mapPath("hairpins"))
}

// openMap sets the size in spec to that of the map that it returns.
func (d *Datapath) openMap(spec *ebpf.MapSpec, path string) (*ebpf.Map, error) {
	old, err := ebpf.LoadPinnedMap(path, nil)
	if errors.Is(err, fs.ErrNotExist) {
		return replaceMap(spec, path, nil)
	}
	if err != nil {
		return nil, err
	}
	asIs := spec.Copy()
	asIs.MaxEntries = old.MaxEntries()
	if err := asIs.Compatible(old); err != nil {
		old.Close()
		return nil, err
	}
	if spec.MaxEntries > old.MaxEntries() {
		defer old.Close()
		return replaceMap(spec, path, old)
	}
	if spec.MaxEntries < old.MaxEntries() {
		d.log.Info("map keeps its larger size until the node restarts", "map", spec.Name, "size", old.MaxEntries())
		spec.MaxEntries = old.MaxEntries()
	}
	return old, nil
}

// replaceMap pins a new map with the contents of old, which only the daemon writes.
func replaceMap(spec *ebpf.MapSpec, path string, old *ebpf.Map) (*ebpf.Map, error) {
	m, err := ebpf.NewMap(spec)
	if err != nil {
		return nil, err
	}
	if old != nil {
		err = copyMap(m, old)
	}
	if err == nil {
		err = repin(m, path)
	}
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

func copyMap(to, from *ebpf.Map) error {
	var key, value []byte
	entries := from.Iterate()
	for entries.Next(&key, &value) {
		if err := to.Put(key, value); err != nil {
			return err
		}
	}
	return entries.Err()
}

// each calls f with the entries of a map. Those of a hash map come a bucket at
// a time, so that one deleted meanwhile does not restart the walk.
func each[K, V any](m *ebpf.Map, f func(*K, *V)) error {
	if m.Type() == ebpf.LPMTrie {
		var key K
		var value V
		entries := m.Iterate()
		for entries.Next(&key, &value) {
			f(&key, &value)
		}
		return entries.Err()
	}
	const batch = 1024
	keys, values := make([]K, batch), make([]V, batch)
	var cursor ebpf.MapBatchCursor
	for {
		n, err := m.BatchLookup(&cursor, keys, values, nil)
		for i := range n {
			f(&keys[i], &values[i])
		}
		if errors.Is(err, ebpf.ErrKeyNotExist) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// MapInfo is the size and fill of a table.
type MapInfo struct {
	Name              string
	Entries, Capacity int
}

// Maps counts the entries of every table that can fill up. It reads them all.
func (d *Datapath) Maps() ([]MapInfo, error) {
	counts := map[string]func(*ebpf.Map) (int, error){
		bpfMapAddresses: countOf[bpfAddr, bpfAddress],
		bpfMapEndpoints: countOf[uint32, bpfEndpoint],
		bpfMapLocals:    countOf[bpfAddr, bpfLocal],
		bpfMapNames:     countOf[bpfNameKey, bpfNameTables],
		bpfMapNets:      countOf[bpfNetKey, uint64],
		bpfMapPeers:     countOf[bpfPeerKey, uint64],
		bpfMapPorts:     countOf[bpfPortKey, bpfRow],
		bpfMapHostPorts: countOf[bpfHostPort, uint64],
		bpfMapDenials:   countOf[bpfDenial, uint8],
		bpfMapFragments: countOf[bpfFlowKey, uint64],
		bpfMapAnswered:  countOf[bpfFlowKey, bpfFlow],
		bpfMapPending:   countOf[bpfFlowKey, bpfFlow],
		bpfMapOverflow:  countOf[bpfFlowKey, bpfFlow],
		bpfMapSeats: func(*ebpf.Map) (n int, err error) {
			err = d.eachFlow(bpfMapSeats, func(*bpfFlowKey, *bpfFlow) { n++ })
			return n, err
		},
	}
	var infos []MapInfo
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		m := d.maps[name]
		if flows := d.flows[name]; flows != nil {
			m = flows
		}
		n, err := counts[name](m)
		if err != nil {
			return nil, fmt.Errorf("count map %s: %w", name, err)
		}
		infos = append(infos, MapInfo{name, n, int(m.MaxEntries())})
	}
	return infos, nil
}

func countOf[K, V any](m *ebpf.Map) (n int, err error) {
	err = each(m, func(*K, *V) { n++ })
	return n, err
}
