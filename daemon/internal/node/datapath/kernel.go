package datapath

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/features"
)

// constants is the map of the programs' read-only variables. Each load makes its own.
const constants = ".rodata"

// describeKernel tells the programs how to read the kernel's conntrack entries (bpf/conntrack.h).
func (d *Datapath) describeKernel(spec *ebpf.CollectionSpec) error {
	d.kernel.Cache = btf.NewCache()
	_, err := d.kernel.Cache.Kernel()
	if errors.Is(err, ebpf.ErrNotSupported) || d.config.withoutBTF {
		d.log.Info("the kernel has no BTF, so conntrack's entries are taken to have the usual layout")
		d.kernel.Programs.KernelTypes = spec.Types
		return nil
	}
	if err != nil {
		return fmt.Errorf("read the kernel's BTF: %w", err)
	}
	// The cast is older than the netfilter link, and so goes with it.
	return spec.Variables[bpfVarReadsByCast].Set(d.config.VerdictHook != XtBPF && features.HaveProgramType(ebpf.Netfilter) == nil)
}
