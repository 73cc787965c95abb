package datapath

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
)

const (
	current = uint32(bpfGenerationCURRENT)
	former  = uint32(bpfGenerationFORMER)
)

// openFlowTables gives each flow table the configured size, under traffic.
// Whichever step a killed daemon had reached, the next one finishes the job.
func (d *Datapath) openFlowTables(spec *ebpf.CollectionSpec) error {
	d.flows = map[string]*ebpf.Map{}
	for _, name := range flowTables {
		want := spec.Maps[name].InnerMap.Copy()
		want.Name, want.MaxEntries = "latch_flows", d.config.MaxPendingFlows
		if name == bpfMapAnswered {
			want.MaxEntries = d.config.MaxFlows
		}
		if err := d.openFlowTable(name, want); err != nil {
			return fmt.Errorf("flow table %s: %w", name, err)
		}
	}
	return nil
}

func (d *Datapath) openFlowTable(name string, want *ebpf.MapSpec) error {
	pointers := d.maps[name]
	if err := d.drain(pointers); err != nil {
		return err
	}
	old, err := follow(pointers, current)
	if err != nil {
		return err
	}
	if old != nil && old.MaxEntries() >= want.MaxEntries {
		// A smaller table might not hold the open flows. Quotas shrink all the same.
		d.flows[name] = old
		d.open = append(d.open, old)
		return nil
	}
	if old != nil {
		defer old.Close()
		if err := pointers.Put(former, old); err != nil {
			return err
		}
	}
	table, err := ebpf.NewMap(want)
	if err != nil {
		return err
	}
	d.flows[name] = table
	d.open = append(d.open, table)
	if err := pointers.Put(current, table); err != nil {
		return err
	}
	return d.drain(pointers)
}

// follow returns the table that a pointer leads to, or nil.
func follow(pointers *ebpf.Map, generation uint32) (table *ebpf.Map, err error) {
	if err := pointers.Lookup(generation, &table); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil, err
	}
	return table, nil
}

// drain copies the former table, if there is one, and then lets it go.
func (d *Datapath) drain(pointers *ebpf.Map) error {
	old, err := follow(pointers, former)
	if old == nil {
		return err
	}
	defer old.Close()
	var failed error
	err = each(old, func(key *bpfFlowKey, _ *bpfFlow) {
		if failed != nil {
			return
		}
		var copied bool
		copied, failed = d.run(bpfOperationOPERATION_MIGRATE, &bpfCommand{Key: *key})
		if failed == nil && !copied {
			failed = errors.New("no memory for a flow in the larger table")
		}
	})
	if err := errors.Join(err, failed); err != nil {
		return err
	}
	// Writing a pointer waits for running programs, one of which may have just
	// missed a flow in the current table and be about to try the former.
	if err := pointers.Put(former, old); err != nil {
		return err
	}
	return pointers.Delete(former)
}
