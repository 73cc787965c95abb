package datapath

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/features"
)

// verdictHook is a way to run the verdict after destination NAT.
type verdictHook interface {
	kind() Hook
	// attach puts this binary's program in place of ours, and reports whether none was there.
	attach() (missing bool, err error)
	// present reports whether any latchd's verdict is in place.
	present() bool
	detach() error
}

// Just before source NAT on the way out, and just after IPVS on the way in.
const (
	postroutingPriority = 99
	inputPriority       = 101
)

func (d *Datapath) chooseVerdictHook(spec *ebpf.CollectionSpec) (err error) {
	links, table := &netfilter{links: d.links}, &xtables{mark: d.config.Mark}
	if d.config.VerdictHook != XtBPF {
		err := features.HaveProgramType(ebpf.Netfilter)
		if !errors.Is(err, ebpf.ErrNotSupported) { // no other failure of a probe proves anything
			err = d.load(spec, bpfProgLatchVerdict)
		}
		if err == nil {
			links.program = d.programs[bpfProgLatchVerdict]
			d.verdict, d.otherVerdict = links, table
			links.id, err = programID(links.program)
			return err
		}
		if d.config.VerdictHook == Netfilter {
			return fmt.Errorf("the netfilter hook needs Linux 6.4 with BTF: %w", err)
		}
		d.logFallback(Netfilter, err)
	}
	if err := d.load(spec, bpfProgLatchMatchNew, bpfProgLatchMatchOld); err != nil {
		return err
	}
	table.matchNew, table.matchOld = d.programs[bpfProgLatchMatchNew], d.programs[bpfProgLatchMatchOld]
	d.verdict, d.otherVerdict = table, links
	table.id, err = programID(table.matchNew)
	return err
}

// logFallback says why a newer hook goes unused: loudly, unless the kernel just lacks it.
func (d *Datapath) logFallback(hook Hook, cause error) {
	log := d.log.Warn
	if errors.Is(cause, ebpf.ErrNotSupported) {
		log = d.log.Debug
	}
	log("falling back to an older hook", "from", hook, "cause", cause)
}

// AttachVerdict puts the verdict in place, or back in place. It reports whether
// packets may have gone unseen since the last call, because a hook was missing.
func (d *Datapath) AttachVerdict() (missing bool, _ error) {
	d.verdictMu.Lock()
	defer d.verdictMu.Unlock()
	missing, err := d.verdict.attach()
	if err != nil {
		return missing, fmt.Errorf("attach the verdict by %s: %w", d.verdict.kind(), err)
	}
	if d.verdictSet {
		missing, d.lostBeforeOpen = missing || d.lostBeforeOpen, false
		return missing, nil
	}
	// The mark may be set only while our table is there to clear it.
	atomic.StoreUint32(&d.state.DeferredMark, d.config.Mark*bit[uint32](d.verdict.kind() == XtBPF))
	if err := d.otherVerdict.detach(); err != nil {
		return false, fmt.Errorf("detach the verdict from %s: %w", d.otherVerdict.kind(), err)
	}
	d.verdictSet = true
	return false, nil
}
