package endpoint

import (
	"bytes"
	"net/netip"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/internal/must"
)

const recordID = "c0ffee"

func dirWith(t *testing.T, data []byte) string {
	t.Helper()
	dir := t.TempDir()
	must.NoError(t, os.WriteFile(recordPath(dir, recordID), data, 0o600))
	return dir
}

// The files are a released format: add to it, but never change what is there.
func TestARecordOfTheFirstFormatOpensWhole(t *testing.T) {
	addrs := []netip.Addr{netip.MustParseAddr("10.244.1.7"), netip.MustParseAddr("fd00::7")}
	want := &reconcile.Sandbox{
		ID: recordID, Since: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), Adopted: true, Phase: reconcile.Active,
		Attachments: []reconcile.Attachment{{Network: "cbr0", ContainerID: recordID, Ifname: "eth0"}},
		Interfaces:  []reconcile.Interface{{Veth: podnet.Veth{Index: 12, Name: "veth1234", Peer: 2, NetnsID: 3, Bridge: [6]byte{2, 0, 0, 0, 0, 1}}, Addrs: addrs}},
		Publish:     addrs[:1],
		Pod: &model.Pod{
			Key: model.Key{Namespace: "shop", Name: "web"}, UID: "1234", Labels: model.LabelsOf(map[string]string{"app": "web"}), Node: "node",
			Ports: []model.NamedPort{{Name: "http", Protocol: model.TCP, Port: 8080}},
		},
	}
	sealed := must.Get(os.ReadFile("testdata/record-1-sealed.json"))
	for _, golden := range [][]byte{must.Get(os.ReadFile("testdata/record-1.json")), sealed} {
		sandboxes, damaged, err := loadRecords(dirWith(t, golden), "node")
		if err != nil || !reflect.DeepEqual(sandboxes, []*reconcile.Sandbox{want}) {
			t.Errorf("%s opens as %+v, with %v and %v", golden, sandboxes, damaged, err)
		}
	}
	// With another checksum, every record would look damaged to the last release.
	if written, err := encodeRecord(want); !bytes.Equal(written, sealed) {
		t.Errorf("it is written as %s (%v)", written, err)
	}
}

func TestADamagedRecordIsReportedAndDropped(t *testing.T) {
	edited := strings.Replace(string(must.Get(os.ReadFile("testdata/record-1-sealed.json"))), "web", "www", 1)
	for _, text := range []string{"", `{"format":1,"id":"c0`, `{"format":1,"id":"c0ffee"}`, edited} {
		dir := dirWith(t, []byte(text))
		sandboxes, damaged, err := loadRecords(dir, "node")
		if err != nil || len(sandboxes) != 0 || len(damaged) != 1 || !strings.Contains(damaged[0].Error(), recordPath(dir, recordID)) {
			t.Errorf("%q: sandboxes %v, damaged %v, error %v", text, sandboxes, damaged, err)
		}
	}
}

func TestARecordOfALaterFormatIsRefusedAndKept(t *testing.T) {
	dir := dirWith(t, []byte(`{"format":2,"veths":"another shape"}`))
	if _, _, err := loadRecords(dir, "node"); err == nil || !strings.Contains(err.Error(), "format 2") {
		t.Errorf("error %v", err)
	}
	_, err := os.Stat(recordPath(dir, recordID))
	must.NoError(t, err)
}
