package packets

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// nextRelease returns a latchd whose eBPF programs do the same with other instructions.
func nextRelease(t *testing.T) string {
	t.Helper()
	lab.Build(t, lab.Latchd)
	path, err := writeNextRelease()
	must.NoError(t, err)
	return path
}

var writeNextRelease = sync.OnceValues(func() (string, error) {
	path := filepath.Join(lab.BinDir(), "latchd")
	program, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	if reorderEmbeddedCode(program) == 0 {
		return "", errors.New("found no eBPF instructions to change in latchd")
	}
	// A child forked while the file is open for writing would keep it from running.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return path + "-next", os.WriteFile(path+"-next", program, 0o755)
})

// reorderEmbeddedCode edits every eBPF object inside a program, and returns the number of edits.
func reorderEmbeddedCode(program []byte) (edits int) {
	for rest := program[1:]; ; rest = rest[1:] {
		start := bytes.Index(rest, []byte(elf.ELFMAG))
		if start < 0 {
			return edits
		}
		rest = rest[start:]
		object, err := elf.NewFile(bytes.NewReader(rest))
		if err != nil || object.Machine != elf.EM_BPF {
			continue
		}
		for _, section := range object.Sections {
			if section.Flags&elf.SHF_EXECINSTR != 0 {
				edits += swapStackStores(rest[section.Offset:][:section.Size])
			}
		}
	}
}

// swapStackStores swaps neighbouring stores to different stack slots, unless a jump lands between them.
func swapStackStores(code []byte) (swaps int) {
	const (
		store64, framePointer = 0x7b, 10
		jump, jump32          = 5, 6
	)
	instructions := slices.Collect(slices.Chunk(code, 8))
	offset := func(i int) int { return int(int16(binary.LittleEndian.Uint16(instructions[i][2:]))) }
	storesToStack := func(i int) bool { return instructions[i][0] == store64 && instructions[i][1]&0xf == framePointer }
	landing := map[int]bool{}
	for i, instruction := range instructions {
		if class := instruction[0] & 7; class == jump || class == jump32 {
			landing[i+1+offset(i)] = true
		}
	}
	for i := 1; i < len(instructions); i++ {
		if storesToStack(i-1) && storesToStack(i) && offset(i-1) != offset(i) && !landing[i] {
			earlier := slices.Clone(instructions[i-1])
			copy(instructions[i-1], instructions[i])
			copy(instructions[i], earlier)
			swaps++
			i++
		}
	}
	return swaps
}
