package admin_test

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

func TestEveryVerdictIsRecordedWithItsCause(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "flows.jsonl")
	began := time.Now()
	s := newShop(t, "--flow-log", file)
	outside := s.AddOutside("203.0.113.7")
	follower := s.Spawn(s.node, exec.Command(lab.Build(t, lab.Latchctl), "--run-dir", s.node.RunDir, "flows", "--follow", "--verdict", "cut", "-o", "json"))

	held := lab.Hold(t, s.web, s.backend, lab.IPv6, lab.TCP(4000))
	lab.Expect(t,
		lab.Deny(s.web, s.backend, lab.UDP(4000), lab.Ping).Over(lab.IPv4),
		lab.Deny(s.web, outside, lab.TCP(443)),
		lab.Allow(s.node, s.backend, lab.TCP(8080)).Over(lab.IPv4),
	)
	expectFlows(t, s.node, "--pod shop/web",
		"allow egress web>backend 4000/TCP rule web[0]", "allow ingress web>backend 4000/TCP rule backend[1]",
		"allow egress web>backend 4000/UDP rule web[0]", "deny ingress web>backend 4000/UDP isolated backend",
		"allow egress web>backend 0/ICMP rule web[0]", "deny ingress web>backend 0/ICMP isolated backend",
		"deny egress web>203.0.113.7 443/TCP isolated web")
	expectFlows(t, s.node, "--port 8080", "allow ingress node:node1>backend 8080/TCP own-node")
	expectFlows(t, s.node, "--verdict deny --port 4000/udp -n data", "deny ingress web>backend 4000/UDP isolated backend")

	opened := flows(t, s.node, "--port 4000/tcp")
	if len(opened) != 2 {
		t.Fatalf("one connection should have a record for each side: %v", opened)
	}
	for _, f := range opened {
		source := netip.AddrPortFrom(netip.MustParseAddr(f.Source.Address), uint16(f.Source.Port))
		at := f.Time.AsTime()
		if f.Node != "node1" || source.String() != held.LocalAddr().String() || f.Destination.Address != s.backend.Addr(lab.IPv6).String() ||
			f.Service != "" || at.Before(began) || at.After(time.Now()) {
			t.Errorf("the record of a connection from %s is %v", held.LocalAddr(), f)
		}
	}
	ctl(t, s.node, "flows --to 203.0.113.0/24 --last 1", 0,
		" node1 deny  egress  TCP shop/web "+s.web.Addr(lab.IPv4).String(), "-> 203.0.113.7:443: isolated by NetworkPolicy shop/web")
	if last, none := flows(t, s.node, "--last 2"), flows(t, s.node, "--since 1ns"); len(last) != 2 || len(none) != 0 {
		t.Errorf("--last 2 gave %d records, and --since 1ns gave %d", len(last), len(none))
	}

	// A shipper that rotates the file gets the later records in a new one.
	awaitText(t, func() string { return contents(file) }, `"verdict":"deny"`)
	must.NoError(t, os.Rename(file, file+".1"))
	s.web.Relabel(lab.Labels{"app": "retired"})
	if held.Echo(lab.Silence()) == nil {
		t.Error("the connection outlived its allowance")
	}
	for _, read := range []func() string{follower.Log, func() string { return contents(file) }} {
		awaitText(t, read, `"verdict":"cut"`)
		if !slices.ContainsFunc(parseFlows(t, read()), func(f *adminv1.Flow) bool { return brief(f) == "cut ingress web>backend 4000/TCP isolated backend" }) {
			t.Errorf("no record of the cut in:\n%s", read())
		}
	}
	ctl(t, s.node, "conntrack --verdict cut", 0, "cut", held.LocalAddr().String())
	must.NoError(t, follower.End(syscall.SIGINT))
}

func contents(file string) string {
	text, _ := os.ReadFile(file)
	return string(text)
}

func awaitText(t *testing.T, read func() string, want string) {
	t.Helper()
	must.Eventually(t, func() error {
		if text := read(); !strings.Contains(text, want) || !strings.HasSuffix(text, "\n") {
			return fmt.Errorf("no %s in %q", want, text)
		}
		return nil
	})
}

func TestRecordsAndConnectionsNameTheServiceAndItsBackend(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	front := netip.MustParseAddrPort("10.96.0.9:90")
	setService(t, s.node, proxy.Service{Protocol: unix.IPPROTO_TCP, Frontend: front})
	lab.Expect(t, lab.Refuse(s.web, s.backend, lab.TCP(4000)).Via(front.Port(), front.Addr()))
	// A Service without endpoints is refused before policy is asked.
	expectFlows(t, s.node, "--verdict deny")

	setService(t, s.node, proxy.Service{Protocol: unix.IPPROTO_TCP, Frontend: front, Backends: []netip.AddrPort{socket(s.untrusted, 7000)}})
	lab.Expect(t, lab.Deny(s.web, s.untrusted, lab.TCP(7000)).Via(front.Port(), front.Addr()))
	setService(t, s.node, proxy.Service{Protocol: unix.IPPROTO_TCP, Frontend: front, Backends: []netip.AddrPort{socket(s.backend, 4000)}})
	lab.Serve(t, s.backend, lab.TCP(4000))
	_, err := lab.Probe{From: s.web, To: front.Addr(), Port: lab.TCP(front.Port())}.Hold()
	must.NoError(t, err)

	expectFlows(t, s.node, "--to 10.96.0.9 --port 90",
		"deny egress web>untrusted 7000/TCP isolated web", "allow egress web>backend 4000/TCP rule web[0]")
	var got []string
	for _, c := range ctlJSON(t, s.node, "conntrack --to data/backend", 0, &adminv1.ListConnectionsResponse{}).Connections {
		got = append(got, fmt.Sprintf("%s %s>%s:%d %s %v %s", c.Direction, c.Source.Pod, c.Destination.Pod, c.Destination.Port, c.State, c.Evictable, c.Service))
		if age, idle := c.Age.AsDuration(), c.Idle.AsDuration(); idle < 0 || age < idle || age > must.Patience() {
			t.Errorf("age %s, idle %s", age, idle)
		}
	}
	slices.Sort(got)
	if want := []string{"egress web>backend:4000 established false 10.96.0.9:90", "ingress web>backend:4000 established false "}; !slices.Equal(got, want) {
		t.Errorf("conntrack has %q, want %q", got, want)
	}
}

func TestADenialSaysWhenItsSourceIsANode(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	far := s.AddNode(lab.NodeConfig{})
	web := far.AddPod(lab.PodSpec{Namespace: "shop", Name: "far-web", Labels: lab.Labels{"app": "web"}})
	front := netip.MustParseAddrPort("10.96.0.9:4000")
	setService(t, far, proxy.Service{Protocol: unix.IPPROTO_TCP, Frontend: front, Backends: []netip.AddrPort{socket(s.backend, 4000)}, Masquerade: true})

	lab.Expect(t,
		lab.Allow(web, s.backend, lab.TCP(4000)),
		lab.Deny(web, s.backend, lab.TCP(4000)).Via(0, front.Addr()),
		lab.Deny(far, s.backend, lab.UDP(4000)),
	)
	// A tunnel's address, as flannel assigns it.
	tunnel := far.PodCIDRs[0].Addr()
	must.NoError(t, far.AddAddr("eth0", netip.PrefixFrom(tunnel, 32)))
	lab.Probe{From: far, Source: tunnel, To: s.backend.Addr(lab.IPv4), Port: lab.UDP(4001), Wait: time.Millisecond}.Run()
	ctl(t, s.node, "explain --from "+tunnel.String()+" --to data/backend --port 4000", 1, "the peer is node node2")

	expectFlows(t, s.node, "--to data/backend",
		"deny ingress node:node2>backend 4001/UDP isolated backend",
		"allow ingress far-web>backend 4000/TCP rule backend[1]",
		"deny ingress node:node2>backend 4000/TCP isolated backend",
		"deny ingress node:node2>backend 4000/UDP isolated backend")
	ctl(t, s.node, "explain --from "+far.Addr(lab.IPv4).String()+" --to data/backend --port 4000", 1, "the peer is node node2", "node1 agrees")
}

func TestASpoofedPacketIsRecordedUnderThePodThatSentIt(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	forged := netip.MustParseAddr("192.0.2.9")
	must.NoError(t, s.untrusted.AddAddr("lo", netip.PrefixFrom(forged, 32)))
	lab.Probe{From: s.untrusted, Source: forged, To: s.backend.Addr(lab.IPv4), Port: lab.UDP(4000), Wait: time.Millisecond}.Run()
	expectFlows(t, s.node, "--from 192.0.2.9", "deny egress untrusted>backend 4000/UDP spoofed")
}
