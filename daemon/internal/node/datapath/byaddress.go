package datapath

import (
	"fmt"
	"maps"
	"sync/atomic"

	"github.com/cilium/ebpf"
)

// verdictSpec returns the programs to start with: those that enforce by address, if an earlier daemon needed them.
func (d *Datapath) verdictSpec(plain *ebpf.CollectionSpec) *ebpf.CollectionSpec {
	spec := *plain
	spec.Programs = maps.Clone(plain.Programs)
	spec.Programs[bpfProgLatchVerdict] = plain.Programs[bpfProgLatchVerdictByAddress]
	spec.Programs[bpfProgLatchMatchNew] = plain.Programs[bpfProgLatchMatchNewByAddress]
	spec.Programs[bpfProgLatchMatchOld] = plain.Programs[bpfProgLatchMatchOldByAddress]
	if d.state.ByAddress != 0 {
		return &spec
	}
	d.byAddress = &spec
	return plain
}

// SetByAddress says whether any endpoint has ByAddress set. Set it before the first is written,
// and clear it after the last is gone. Such endpoints are enforced only after LoadByAddress.
func (d *Datapath) SetByAddress(present bool) {
	atomic.StoreUint32(&d.state.ByAddress, bit[uint32](present))
}

// LoadByAddress loads the larger verdict program that enforces by address, and replaces the one in
// place. If none is in place, that is left to AttachVerdict. The first call takes about a second.
func (d *Datapath) LoadByAddress() error {
	d.byAddressMu.Lock()
	defer d.byAddressMu.Unlock()
	if d.byAddress == nil {
		return nil
	}
	names := []string{bpfProgLatchVerdict}
	if d.verdict.kind() == XtBPF {
		names = []string{bpfProgLatchMatchNew, bpfProgLatchMatchOld}
	}
	programs := map[string]*ebpf.Program{} // d.programs is read without a lock
	if err := d.loadInto(programs, d.byAddress, names...); err != nil {
		return fmt.Errorf("enforce pods by address: %w", err)
	}
	id, err := programID(programs[names[0]])
	if err != nil {
		return err
	}
	d.byAddress = nil

	d.verdictMu.Lock()
	defer d.verdictMu.Unlock()
	switch hook := d.verdict.(type) {
	case *netfilter:
		hook.program, hook.id = programs[bpfProgLatchVerdict], id
	case *xtables:
		hook.matchNew, hook.matchOld, hook.id = programs[bpfProgLatchMatchNew], programs[bpfProgLatchMatchOld], id
	}
	if d.verdict.present() {
		_, err = d.verdict.attach()
	}
	return err
}
