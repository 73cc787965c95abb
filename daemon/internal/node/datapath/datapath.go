// Package datapath owns what is in the kernel: it loads, pins and attaches the
// programs, writes tables and looks after flows. It knows nothing of Kubernetes.
package datapath

import (
	"fmt"
	"io"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/rlimit"

	"github.com/latch-policy/latch/internal/dirlock"
)

// Datapath is the open, pinned state of one node. Apply and Replace must not run
// at once, nor two calls for one interface; all else may, though a Read may then see half a change.
type Datapath struct {
	config Config
	log    *slog.Logger
	pins   pins
	open   []io.Closer
	openMu sync.Mutex // for programs that are loaded after the start
	links  *links
	pinsMu sync.Mutex // for lock, and the maps' pins
	lock   dirlock.Lock

	maps     map[string]*ebpf.Map
	programs map[string]*ebpf.Program
	kernel   ebpf.CollectionOptions // where programs find the kernel's types
	flows    map[string]*ebpf.Map   // the tables that the maps of those names point to
	state    *bpfState              // the kernel's own memory
	changes  *bpfMarks              // likewise
	accounts sync.Mutex             // keeps a sweep from deleting a usage entry that Apply has just made

	// The hooks in use, and the others, which an earlier daemon may have used.
	sides                 [2]side
	veth, otherVeth       vethHook
	verdict, otherVerdict verdictHook
	verdictMu             sync.Mutex
	lostBeforeOpen        bool // a hook was missing, and nobody has been told yet
	verdictSet            bool
	byAddressMu           sync.Mutex
	byAddress             *ebpf.CollectionSpec // the verdict for pods without hooks, until it is in use
}

// Open locks the pinned state, creates what is missing, and switches every
// hook in place to this binary's programs. No verdict changes and no flow is lost.
func Open(config Config, log *slog.Logger) (*Datapath, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	d := &Datapath{config: config, log: log, maps: map[string]*ebpf.Map{}, programs: map[string]*ebpf.Program{}}
	if err := d.start(); err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

func (d *Datapath) start() (err error) {
	// Kernels before 5.11 count maps against this limit.
	if err := rlimit.RemoveMemlock(); err != nil {
		return fmt.Errorf("lift the limit on locked memory, which Linux 5.10 applies to maps: give latchd the capability SYS_RESOURCE "+
			"(in the chart, --set 'security.extraCapabilities={SYS_RESOURCE}') or an unlimited RLIMIT_MEMLOCK: %w", err)
	}
	d.pins = pinsIn(d.config.Dir)
	d.links = newLinks(d.pins)
	d.open = append(d.open, &d.lock, d.links)
	if err := d.openPins(); err != nil {
		return err
	}
	spec, err := loadBpf()
	if err != nil {
		return err
	}
	// It only names types for the generator.
	delete(spec.Maps, ".bss")
	delete(spec.Variables, bpfVarExportedTypes)
	d.setOrdering(spec)
	if err := d.describeKernel(spec); err != nil {
		return err
	}
	defer func() { d.kernel.Cache = nil }() // it is large, and seldom needed again

	if err := d.openMaps(spec); err != nil {
		return err
	}
	if err := d.openState(); err != nil {
		return err
	}
	if err := d.openChanges(); err != nil {
		return err
	}
	if err := d.load(spec, bpfProgLatchFromPod, bpfProgLatchToPod, bpfProgLatchControl); err != nil {
		return err
	}
	if err := d.openFlowTables(spec); err != nil {
		return err
	}
	if err := d.chooseVethHook(spec); err != nil {
		return err
	}
	if err := d.chooseVerdictHook(d.verdictSpec(spec)); err != nil {
		return err
	}
	if err := d.upgrade(); err != nil {
		return err
	}
	// Only now is every hook sure to look there.
	atomic.StoreUint32(&d.state.DirectEntries, d.config.DirectEntries)
	return nil
}

// load loads some of the programs, against the pinned maps.
func (d *Datapath) load(all *ebpf.CollectionSpec, names ...string) error {
	return d.loadInto(d.programs, all, names...)
}

func (d *Datapath) loadInto(programs map[string]*ebpf.Program, all *ebpf.CollectionSpec, names ...string) error {
	spec := all.Copy()
	for name := range spec.Programs {
		if !slices.Contains(names, name) {
			delete(spec.Programs, name)
		}
	}
	options := d.kernel
	options.MapReplacements = d.maps
	collection, err := ebpf.NewCollectionWithOptions(spec, options)
	if err != nil {
		return fmt.Errorf("load programs (Latch needs Linux 5.10 and root, and Linux 6.4 under lockdown=confidentiality): %w", err)
	}
	defer collection.Close()
	d.openMu.Lock()
	defer d.openMu.Unlock()
	for _, name := range names {
		programs[name] = collection.DetachProgram(name)
		d.open = append(d.open, programs[name])
	}
	return nil
}

// upgrade replaces the programs of an earlier daemon. It comes before any
// write, since those programs may be reading maps that have been outgrown.
func (d *Datapath) upgrade() error {
	endpoints, err := d.Endpoints()
	if err != nil || len(endpoints) == 0 {
		return err
	}
	lost := !d.verdict.present() && !d.otherVerdict.present()
	for ifindex := range endpoints {
		sides := d.hookedSides(ifindex)
		if sides == 0 {
			continue // the index may be another device's by now
		}
		whole := sides == len(d.sides)
		lost = lost || !whole || d.CheckOrder(ifindex) != nil
		// A hook that is lost and cannot be put back is no reason to leave the other pods without a daemon.
		err := d.attach(ifindex, whole)
		if err != nil && d.outdated(ifindex) {
			return err
		}
	}
	_, err = d.AttachVerdict()
	d.lostBeforeOpen = lost
	return err
}

// RowBudget is how many rows the rules may have, so that a whole new set fits beside them.
func (d *Datapath) RowBudget() int { return int(d.config.MaxRows / 2) }

// AddressRoom is how many addresses the tables may list.
func (d *Datapath) AddressRoom() int { return int(d.config.MaxAddresses) }

// Hooks returns the hooks in use on veths, and for the verdict.
func (d *Datapath) Hooks() (tc, verdict Hook) { return d.veth.kind(), d.verdict.kind() }

// Close lets go of the state and leaves it all in force.
func (d *Datapath) Close() {
	for _, c := range slices.Backward(d.open) {
		_ = c.Close() // nothing is buffered, so nothing can be lost
	}
	d.open = nil
}

func programID(p *ebpf.Program) (ebpf.ProgramID, error) {
	info, err := p.Info()
	if err != nil {
		return 0, fmt.Errorf("identify program: %w", err)
	}
	id, _ := info.ID()
	return id, nil
}
