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
// and clear it after the last is gone. Until it has succeeded, such endpoints are not enforced.
//
// The first call that sets it loads a larger verdict program, which takes about a second, and
// replaces the one in place. If none is in place, that is left to AttachVerdict.
func (d *Datapath) SetByAddress(present bool) error {
	d.verdictMu.Lock()
	defer d.verdictMu.Unlock()
	if present && d.byAddress != nil {
		if err := d.replaceVerdict(d.byAddress); err != nil {
			return fmt.Errorf("enforce pods by address: %w", err)
		}
		d.byAddress = nil
	}
	atomic.StoreUint32(&d.state.ByAddress, bit[uint32](present))
	return nil
}

func (d *Datapath) replaceVerdict(spec *ebpf.CollectionSpec) (err error) {
	programs := map[string]*ebpf.Program{} // d.programs is read without a lock
	switch hook := d.verdict.(type) {
	case *netfilter:
		if err := d.loadInto(programs, spec, bpfProgLatchVerdict); err != nil {
			return err
		}
		hook.program = programs[bpfProgLatchVerdict]
		hook.id, err = programID(hook.program)
	case *xtables:
		if err := d.loadInto(programs, spec, bpfProgLatchMatchNew, bpfProgLatchMatchOld); err != nil {
			return err
		}
		hook.matchNew, hook.matchOld = programs[bpfProgLatchMatchNew], programs[bpfProgLatchMatchOld]
		hook.id, err = programID(hook.matchNew)
	}
	if err != nil || !d.verdict.present() {
		return err
	}
	_, err = d.verdict.attach()
	return err
}
