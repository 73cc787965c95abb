package admin_test

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cilium/ebpf"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestExplainAgreesWithPacketsAndWithFiles(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	replica := func(name string, port uint16) *lab.Pod {
		return s.node.AddPod(lab.PodSpec{Namespace: "db", Name: name, Ports: map[string]lab.Port{"http": lab.TCP(port)}})
	}
	first, second := replica("db-0", 8080), replica("db-1", 9090)
	s.Apply("named.yaml", networkPolicy("db", "named", "", `{podSelector: {}, ingress: [{ports: [{port: http}]}]}`))

	var expectations []lab.Expectation
	for _, tt := range []struct {
		from, to *lab.Pod
		port     lab.Port
		code     int
		want     string
	}{
		{s.web, s.backend, lab.TCP(4000), 0, "by NetworkPolicy data/backend ingress[1]"},
		{s.web, s.backend, lab.TCP(4001), 1, "ingress[1] misses on port"},
		{s.untrusted, s.backend, lab.TCP(4000), 1, "needs app=web but has app=untrusted"},
		{s.web, s.untrusted, lab.Ping, 1, "isolated by NetworkPolicy shop/web"},
		{s.web, s.web, lab.TCP(80), 0, "from itself"},
		{s.untrusted, first, lab.TCP(8080), 0, "db/named ingress[0]"},
		{s.untrusted, second, lab.TCP(9090), 0, "db/named ingress[0]"},
		{s.untrusted, second, lab.TCP(8080), 1, "http/TCP (9090/TCP on db/db-1)"},
	} {
		line := fmt.Sprintf("explain --from %s --to %s --port %s", tt.from.Name, tt.to.Name, tt.port)
		ctl(t, s.node, line+" -f "+s.node.ManifestDir, tt.code, tt.want)
		for _, family := range []string{"", " -6"} {
			if out := ctl(t, s.node, line+family, tt.code, tt.want); strings.Count(out, "the kernel of node node1 agrees") != 2 {
				t.Errorf("the kernel should agree on both sides:\n%s", out)
			}
		}
		if tt.code == 0 {
			expectations = append(expectations, lab.Allow(tt.from, tt.to, tt.port))
		} else {
			expectations = append(expectations, lab.Deny(tt.from, tt.to, tt.port))
		}
	}
	lab.Expect(t, expectations...)

	ctl(t, s.node, "explain --from node:node1 --to data/backend --port 22", 0, "its own node", "node1 agrees")
	ctl(t, s.node, "explain --from shop/nobody --to data/backend --port 22", 2, `"shop/nobody" not found`)
	ctl(t, s.node, "__complete explain --to db/", 0, "db/db-0\ndb/db-1\n")
}

func TestAKernelThatDiffersIsExposed(t *testing.T) {
	t.Parallel()
	s := newShop(t, "--check-interval", "1h")
	ctl(t, s.node, "verify", 0, "holds what it should")

	addresses, err := ebpf.LoadPinnedMap(filepath.Join(s.node.BPFDir, "v1/maps/addresses"), nil)
	must.NoError(t, err)
	defer addresses.Close()
	must.NoError(t, addresses.Delete(s.web.Addr(lab.IPv4).As16()))

	lab.Expect(t, lab.Deny(s.web, s.backend, lab.TCP(4000)).Over(lab.IPv4))
	ctl(t, s.node, "explain --from shop/web --to data/backend --port 4000", 0, "MISMATCH: the kernel of node node1 says deny")
	ctl(t, s.node, "verify", 1, s.web.Addr(lab.IPv4).String())

	s.node.Restart()
	ctl(t, s.node, "verify", 0)
}

func TestMapsShowTheirFill(t *testing.T) {
	t.Parallel()
	s := newShop(t, "--max-flows", "5000")
	for range 3 {
		lab.Hold(t, s.web, s.backend, lab.IPv4, lab.TCP(4000))
	}
	byName := map[string]*adminv1.Map{}
	for _, m := range ctlJSON(t, s.node, "maps", 0, &adminv1.ListMapsResponse{}).Maps {
		byName[m.Name] = m
	}
	table, flows, endpoints := byName["seats"], byName["answered"], byName["endpoints"]
	if table.GetEntries()+flows.GetEntries() != 6 || flows.GetCapacity() != 5000 || endpoints.GetEntries() != 3 {
		t.Errorf("three connections between two of three pods, but the maps are %v, %v and %v", table, flows, endpoints)
	}
	s.node.Restart("--seats=0")
	for range 3 {
		lab.Hold(t, s.web, s.backend, lab.IPv4, lab.TCP(4000))
	}
	ctl(t, s.node, "maps", 0, "answered", "0.1%")
}

func TestABugReportHoldsWhatTheDaemonKnows(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	lab.Hold(t, s.web, s.backend, lab.IPv4, lab.TCP(4000))
	name := filepath.Join(t.TempDir(), "report.tar.gz")
	ctl(t, s.node, "bugreport "+name, 0, name)
	ctl(t, s.node, "bugreport "+name, 2, "file exists")

	file, err := os.Open(name)
	must.NoError(t, err)
	defer file.Close()
	unzipped, err := gzip.NewReader(file)
	must.NoError(t, err)
	files := map[string]string{}
	for archive := tar.NewReader(unzipped); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		must.NoError(t, err)
		text, err := io.ReadAll(archive)
		must.NoError(t, err)
		files[header.Name] = string(text)
	}
	for name, want := range map[string]string{
		"status.json": `"ready": true`, "endpoints.json": "untrusted", "maps.json": "answered", "verify.json": `"differences": []`,
		"model.json": "192.0.2.0/24", "conntrack.json": "established", "flows.jsonl": `"port":4000`,
	} {
		if text := files["latch-bugreport/node-node1/"+name]; !strings.Contains(text, want) {
			t.Errorf("%s lacks %s:\n%s", name, want, text)
		}
	}
}
