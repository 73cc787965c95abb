package endpoint

import (
	"bytes"
	"encoding/json"
	"net/netip"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
)

func storeWith(t *testing.T, id string, data []byte) store {
	t.Helper()
	s := store(t.TempDir())
	if err := os.WriteFile(s.path(id), data, 0o600); err != nil {
		t.Fatal(err)
	}
	return s
}

// The file is a released format: add to it, but never change what is there.
func TestARecordOfTheFirstFormatOpensWhole(t *testing.T) {
	golden, err := os.ReadFile("testdata/record-1.json")
	if err != nil {
		t.Fatal(err)
	}
	records, damaged, err := storeWith(t, "c0ffee", golden).load()
	if err != nil || damaged != nil {
		t.Fatal(err, damaged)
	}
	addrs := []netip.Addr{netip.MustParseAddr("10.244.1.7"), netip.MustParseAddr("fd00::7")}
	want := &record{
		Format: 1, ID: "c0ffee", Since: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), Adopted: true,
		Attachments: []Attachment{{Network: "cbr0", ContainerID: "c0ffee", Ifname: "eth0"}},
		Veths:       []veth{{Index: 12, Name: "veth1234", Peer: 2, Netns: 3, Bridge: [6]byte{2, 0, 0, 0, 0, 1}, Addrs: addrs}},
		Publish:     addrs[:1],
		Pod: recordPod(&model.Pod{
			Key: model.Key{Namespace: "shop", Name: "web"}, UID: "1234", Labels: map[string]string{"app": "web"},
			Ports: []model.NamedPort{{Name: "http", Protocol: model.TCP, Port: 8080}},
		}),
	}
	if !reflect.DeepEqual(records["c0ffee"], want) {
		t.Errorf("got %+v, want %+v", records["c0ffee"], want)
	}
	var compact bytes.Buffer
	if written, err := json.Marshal(want); err != nil || json.Compact(&compact, golden) != nil || compact.String() != string(written) {
		t.Errorf("it is now written as %s (%v)", written, err)
	}
}

func TestADamagedRecordIsReportedAndDropped(t *testing.T) {
	for _, text := range []string{"", `{"format":1,"id":"c0`, `{"format":1,"id":"c0ffee"}`} {
		s := storeWith(t, "c0ffee", []byte(text))
		records, damaged, err := s.load()
		if err != nil || len(records) != 0 || len(damaged) != 1 || !strings.Contains(damaged[0].Error(), s.path("c0ffee")) {
			t.Errorf("%q: records %v, damaged %v, error %v", text, records, damaged, err)
		}
	}
}

func TestARecordOfALaterFormatIsRefusedAndKept(t *testing.T) {
	s := storeWith(t, "c0ffee", []byte(`{"format":2,"veths":"another shape"}`))
	if _, _, err := s.load(); err == nil || !strings.Contains(err.Error(), "format 2") {
		t.Errorf("error %v", err)
	}
	if _, err := os.Stat(s.path("c0ffee")); err != nil {
		t.Error(err)
	}
}

// A change to the seal would make every record of the last release look damaged.
func TestASealedRecordIsReadAndWrittenByteForByte(t *testing.T) {
	golden, err := os.ReadFile("testdata/record-1-sealed.json")
	if err != nil {
		t.Fatal(err)
	}
	records, damaged, err := storeWith(t, "c0ffee", golden).load()
	if err != nil || len(records) != 1 {
		t.Fatal(err, damaged)
	}
	s := store(t.TempDir())
	if err := s.save(*records["c0ffee"]); err != nil {
		t.Fatal(err)
	}
	if written, err := os.ReadFile(s.path("c0ffee")); !bytes.Equal(written, golden) {
		t.Errorf("it is now written as %s (%v)", written, err)
	}
}
