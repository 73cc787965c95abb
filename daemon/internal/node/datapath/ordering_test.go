package datapath

import (
	"maps"
	"net/netip"
	"path"
	"runtime"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/features"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/must"
)

// orderings returns those that the running kernel can load.
func orderings(t *testing.T) []ordering {
	version, err := features.LinuxVersionCode()
	must.NoError(t, err)
	since := map[string]uint32{"amd64": 5<<16 | 12<<8, "arm64": 5<<16 | 18<<8}[runtime.GOARCH]
	if got, want := jitHasFetchAdd(), version >= since; got != want {
		t.Fatalf("the probe finds fetching atomics: %v, want %v on kernel %#x", got, want, version)
	}
	if version < since {
		return []ordering{byHardware, loadsOnly}
	}
	return []ordering{byHardware, loadsOnly, byAtomics}
}

// barriers counts, by source file, the lines for which the kernel runs a fetching
// atomic, and those for which it calls a helper in place of a load_fence.
func barriers(t *testing.T, programs map[string]*ebpf.Program) (atomics, calls map[string]int) {
	type site struct {
		file string
		line uint32
		call bool
	}
	sites := map[site]bool{}
	for _, program := range programs {
		info, err := program.Info()
		must.NoError(t, err)
		instructions, err := info.Instructions()
		must.NoError(t, err)
		var line *btf.Line
		for _, ins := range instructions {
			if next, ok := ins.Source().(*btf.Line); ok {
				line = next
			}
			call := ins.IsBuiltinCall() && strings.Contains(line.Line(), "load_fence(")
			if call || ins.OpCode.AtomicOp() == asm.FetchAdd {
				sites[site{path.Base(line.FileName()), line.LineNumber(), call}] = true
			}
		}
	}
	atomics, calls = map[string]int{}, map[string]int{}
	for s := range sites {
		if s.call {
			calls[s.file]++
		} else {
			atomics[s.file]++
		}
	}
	return atomics, calls
}

func TestTheLoadedProgramsHaveTheBarriersOfTheirMachine(t *testing.T) {
	loadFences := map[string]int{
		"policy.h": 2, // between the two reads of the epoch and the lookups
		"tables.h": 2, // between one flow table and the next
	}
	fences := map[string]int{
		"ordering.h": 2, // after taking a lock, and before leaving it
		"direct.h":   4, // between key and flow: three for the writer, one for the reader
		"prenat.h":   2, // between a sender's tuple and its index, for the writer and the reader
		"veth.h":     1, // before a second look at the key
	}
	maps.Copy(fences, loadFences)
	wantAtomics, wantCalls := map[ordering]map[string]int{byAtomics: fences}, map[ordering]map[string]int{loadsOnly: loadFences}
	for _, o := range orderings(t) {
		config := testConfig(t)
		config.ordering = o
		atomics, calls := barriers(t, mustOpen(t, config).programs)
		if !maps.Equal(atomics, wantAtomics[o]) || !maps.Equal(calls, wantCalls[o]) {
			t.Errorf("ordering %d has the atomics %v and the calls %v, want %v and %v", o, atomics, calls, wantAtomics[o], wantCalls[o])
		}
	}
}

func TestOnlyX86GoesWithoutBarriers(t *testing.T) {
	all := orderings(t)
	want := all[len(all)-1]
	if runtime.GOARCH == "amd64" {
		want = byHardware
	}
	d, ifindex := mustOpen(t, testConfig(t)), mustVeths(t, 1)[0]
	if d.config.ordering != want {
		t.Errorf("the ordering is %d, want %d", d.config.ordering, want)
	}
	must.NoError(t, d.Apply(admitting(ifindex, 0)))
	c := conversation{
		t: t, d: d, ifindex: ifindex, protocol: unix.IPPROTO_UDP,
		local: netip.AddrPortFrom(podAddr, 40000), remote: netip.AddrPortFrom(foeAddr, 443),
	}
	c.send(true, 0)
	if _, open := d.Query(c.tuple()); !open {
		t.Error("an allowed datagram opened no flow")
	}
}
