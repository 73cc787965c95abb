package datapath

import (
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
)

// The file describes a released pin format. New maps may be added to it; any
// other change needs a new format, and a migration from this one.
func TestPinnedLayoutsAreThoseOfTheirFormat(t *testing.T) {
	spec, err := loadBpf()
	must(t, err)
	var now strings.Builder
	for _, name := range slices.Sorted(maps.Keys(spec.Maps)) {
		if m := spec.Maps[name]; name != ".bss" {
			fmt.Fprintf(&now, "%s: %s, key %d, value %d, flags %#x\n", name, m.Type, m.KeySize, m.ValueSize, m.Flags)
		}
	}
	for _, layout := range []any{
		bpfAddress{}, bpfBinding{}, bpfDecisions{}, bpfEndpoint{}, bpfEvent{}, bpfFlow{}, bpfFlowKey{}, bpfLocal{}, bpfNameKey{}, bpfNameTables{},
		bpfNetKey{}, bpfOrigin{}, bpfPeerKey{}, bpfPortKey{}, bpfQuestion{}, bpfRow{}, bpfRuling{}, bpfState{}, bpfUsage{},
	} {
		typ := reflect.TypeOf(layout)
		fmt.Fprint(&now, typ.Name(), ":")
		for field := range typ.Fields() {
			if field.IsExported() {
				fmt.Fprintf(&now, " %s@%d+%d", field.Name, field.Offset, field.Type.Size())
			}
		}
		fmt.Fprintln(&now)
	}
	golden, err := os.ReadFile("testdata/pins-" + pinFormat + ".txt")
	if err != nil || string(golden) != now.String() {
		t.Errorf("the layouts are now (%v):\n%s", err, &now)
	}
}
