package datapath

import (
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/internal/must"
)

// The file describes a released pin format. Maps may come and go, and padding or an event's
// end may get a meaning in which zero is what it was. Any other change needs a new format, and a migration from this one.
func TestPinnedLayoutsAreThoseOfTheirFormat(t *testing.T) {
	spec, err := loadBpf()
	must.NoError(t, err)
	var now strings.Builder
	for _, name := range slices.Sorted(maps.Keys(spec.Maps)) {
		if m := spec.Maps[name]; name != ".bss" && name != constants {
			fmt.Fprintf(&now, "%s: %s, key %d, value %d, flags %#x\n", name, m.Type, m.KeySize, m.ValueSize, m.Flags)
		}
	}
	for _, layout := range []any{
		bpfAddress{}, bpfBinding{}, bpfDecisions{}, bpfDenial{}, bpfHostPort{}, bpfEndpoint{}, bpfEvent{}, bpfFlow{}, bpfFlowKey{}, bpfLocal{}, bpfNameKey{}, bpfNameTables{},
		bpfNetKey{}, bpfSenderEntry{}, bpfPrenat{}, bpfPeerKey{}, bpfPortKey{}, bpfQuery{}, bpfRow{}, bpfResult{}, bpfDirectEntry{}, bpfState{}, bpfUsage{},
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

// The pins hold these numbers too, and a later daemon must read them alike.
func TestPinnedNumbersKeepTheirMeanings(t *testing.T) {
	for _, c := range []struct{ got, want string }{
		{fmt.Sprintf("%d %d %d %d %d %d %d %d", Handshake, Established, HalfClosed, Closed, Reset, Datagram, Stream, Other), "0 1 2 3 4 5 6 7"},
		{fmt.Sprint(bpfRelationRELATION_PEER, bpfRelationRELATION_NODE, bpfRelationRELATION_SELF), "0 1 2"},
		{fmt.Sprint(bpfViaVIA_NOTHING, bpfViaVIA_MASQUERADE, bpfViaVIA_NETWORK), "0 1 2"},
		{fmt.Sprint(bpfGenerationCURRENT, bpfGenerationFORMER), "0 1"},
		{fmt.Sprint(bpfSentSENT_ACK, bpfSentSENT_FIN), "1 2"},
		{fmt.Sprint(bpfEndpointFlagENDPOINT_BRIDGED, bpfEndpointFlagENDPOINT_ROUTES, bpfEndpointFlagENDPOINT_LEARNING, bpfEndpointFlagENDPOINT_BY_ADDRESS, bpfEndpointFlagENDPOINT_REJECTS), "1 2 4 8 16"},
		{fmt.Sprint(bpfOutcomeOUTCOME_ALLOWED, bpfOutcomeOUTCOME_DENIED, bpfOutcomeOUTCOME_CUT, bpfOutcomeOUTCOME_MALFORMED, bpfOutcomeOUTCOME_SPOOFED,
			bpfOutcomeOUTCOME_ORPHAN_FRAGMENT, bpfOutcomeOUTCOME_NO_ENDPOINT, bpfOutcomeOUTCOME_OVER_QUOTA, bpfOutcomeOUTCOME_EVENTS_LOST), "0 1 2 3 4 5 6 7 8"},
	} {
		if c.got != c.want {
			t.Errorf("got %s, want %s", c.got, c.want)
		}
	}
}
