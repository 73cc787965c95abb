package datapath

import (
	"runtime"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

// ordering is how the programs order their memory accesses. bpf/ordering.h has the reasons.
type ordering uint8

const (
	byHardware ordering = iota + 1 // x86
	byAtomics                      // arm64 from Linux 5.18
	loadsOnly                      // arm64 before that
)

// The placeholders of bpf/ordering.h.
const (
	fenceMarker   = 0xfe9ce // is moved to a register, which the next instruction adds atomically
	loadFenceCall = asm.FnKtimeGetBootNs
)

// setOrdering fills in the programs' placeholders for this machine.
func (d *Datapath) setOrdering(spec *ebpf.CollectionSpec) {
	if d.config.ordering == 0 {
		d.config.ordering = machineOrdering()
	}
	if d.config.ordering == loadsOnly {
		d.log.Info("new flows use the hash tables only: the direct-mapped table needs the BPF JIT of Linux 5.18 on this architecture")
		d.config.DirectEntries = 0
	}
	for _, program := range spec.Programs {
		d.config.ordering.rewrite(program.Instructions)
	}
}

func machineOrdering() ordering {
	switch {
	case runtime.GOARCH == "amd64":
		return byHardware
	case jitHasFetchAdd():
		return byAtomics
	default:
		return loadsOnly
	}
}

// jitHasFetchAdd asks about the JIT, since a kernel that accepts the instruction may interpret the whole program for it.
func jitHasFetchAdd() bool {
	probe, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SocketFilter, Instructions: asm.Instructions{
		asm.Mov.Imm(asm.R0, 0),
		asm.StoreMem(asm.RFP, -4, asm.R0, asm.Word),
		fetchAdd(asm.RFP, asm.R0, -4),
		asm.Return(),
	}})
	if err != nil {
		return false
	}
	defer probe.Close()
	info, err := probe.Info()
	if err != nil {
		return false
	}
	_, err = info.JitedSize()
	return err == nil
}

func fetchAdd(base, value asm.Register, offset int16) asm.Instruction {
	ins := asm.FetchAdd.Mem(base, value, asm.Word, offset)
	ins.Constant = unix.BPF_ADD | unix.BPF_FETCH // cilium/ebpf v0.22 encodes a plain add without this
	return ins
}

// rewrite replaces instructions one for one, so that jumps keep their targets.
func (o ordering) rewrite(program asm.Instructions) {
	replace := func(i int, with asm.Instruction) { program[i] = with.WithMetadata(program[i].Metadata) }
	nop := asm.Instruction{OpCode: asm.Ja.Op(asm.ImmSource)} // the verifier removes it
	for i, ins := range program {
		isFence := ins.OpCode == asm.Mov.Op(asm.ImmSource) && ins.Constant == fenceMarker
		switch {
		case isFence && o == byAtomics:
			add := program[i+1]
			replace(i, asm.Mov.Imm(ins.Dst, 0))
			replace(i+1, fetchAdd(add.Dst, add.Src, add.Offset))
		case isFence:
			replace(i, nop)
			replace(i+1, nop)
		case ins.IsBuiltinCall() && ins.Constant == int64(loadFenceCall) && o != loadsOnly:
			replace(i, nop)
		}
	}
}
