package datapath

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
)

// OtherProgram is a tcx program or a tc filter on a veth that is not Latch's.
type OtherProgram struct {
	// Name is an eBPF program's, or the kind of another filter, such as "u32".
	Name string
	// Hook is TCX or Clsact.
	Hook    Hook
	FromPod bool
}

func (p OtherProgram) String() string {
	kind, direction := "tc filter", "to"
	if p.Hook == TCX {
		kind = "tcx program"
	}
	if p.FromPod {
		direction = "from"
	}
	return fmt.Sprintf("%s %s on packets %s the pod", kind, p.Name, direction)
}

// bypassers are the CNIs that forward from a pod's veth in eBPF, by how their programs' names begin.
var bypassers = map[string]string{
	"cil_":    "Cilium",
	"cali_":   "Calico's eBPF data plane",
	"calico_": "Calico's eBPF data plane",
}

// Bypass fails if the program is known to take packets round netfilter, wherever it runs.
func (p OtherProgram) Bypass() error {
	for prefix, cni := range bypassers {
		if strings.HasPrefix(p.Name, prefix) {
			return fmt.Errorf("%s (program %s) forwards its packets past netfilter, where Latch evaluates them; use that CNI's own policy engine", cni, p.Name)
		}
	}
	return nil
}

// OtherPrograms lists what others run on both sides of an interface, in order. It changes nothing.
func OtherPrograms(ifindex int) ([]OtherProgram, error) {
	return otherPrograms(ifindex, false, side{fromPod: true}, side{})
}

func otherPrograms(ifindex int, onlyAhead bool, sides ...side) (found []OtherProgram, _ error) {
	for _, s := range sides {
		ahead := true
		for hook, err := range hooksOn(ifindex, s) {
			if err != nil {
				return nil, fmt.Errorf("list the programs on interface %d: %w", ifindex, err)
			}
			if strings.HasPrefix(hook.Name, programPrefix) {
				ahead = false
			} else {
				found = append(found, OtherProgram{hook.Name, hook.Hook, s.fromPod})
			}
			if onlyAhead && !ahead {
				break
			}
		}
	}
	return found, nil
}

// programPrefix begins the names of every release's programs.
const programPrefix = "latch_"

// hooksOn yields all that runs on one side, in the kernel's order: tcx programs, and then tc filters.
func hooksOn(ifindex int, s side) iter.Seq2[OtherProgram, error] {
	return func(yield func(OtherProgram, error) bool) {
		program := func(id ebpf.ProgramID, hook Hook) bool {
			name, err := s.nameOf(id)
			return errors.Is(err, fs.ErrNotExist) || yield(OtherProgram{Name: name, Hook: hook}, err)
		}
		attached, err := queryTCX(ifindex, s.fromPod)
		if err != nil {
			yield(OtherProgram{}, err)
			return
		}
		for _, p := range attached.Programs {
			if !program(p.ID, TCX) {
				return
			}
		}
		for _, f := range filtersOn(ifindex, s.fromPod) {
			var more bool
			if bpf, ok := f.(*netlink.BpfFilter); ok && bpf.Id != 0 {
				more = program(ebpf.ProgramID(bpf.Id), Clsact)
			} else {
				more = yield(OtherProgram{Name: f.Type(), Hook: Clsact}, nil)
			}
			if !more {
				return
			}
		}
	}
}

// nameOf returns a program's name, or just programPrefix for the side's own, which is large and slow to read.
func (s side) nameOf(id ebpf.ProgramID) (string, error) {
	if s.runs(id) {
		return programPrefix, nil
	}
	program, err := ebpf.NewProgramFromID(id)
	if err != nil {
		return "", err
	}
	defer program.Close()
	info, err := program.Info()
	if err != nil {
		return "", err
	}
	return cmp.Or(info.Name, fmt.Sprint("with ID ", id)), nil
}

// CheckPath fails if a veth's packets would go round netfilter, where they get their verdict.
func (d *Datapath) CheckPath(ifindex int) error {
	others, err := otherPrograms(ifindex, false, d.sides[:]...)
	for _, p := range others {
		err = cmp.Or(err, p.Bypass())
	}
	return err
}

// CheckOrder fails if anything runs before Latch on a veth. Whatever it is, it may end the chain.
func (d *Datapath) CheckOrder(ifindex int) error {
	ahead, err := otherPrograms(ifindex, true, d.sides[:]...)
	if len(ahead) > 0 {
		return fmt.Errorf("%s runs before Latch", ahead[0])
	}
	return err
}
