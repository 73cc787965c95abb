package admin_test

import (
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
)

func TestTheKernelAgreesOnlyAboutThePacketsThatAreSent(t *testing.T) {
	s := newShop(t)
	clusterIP := netip.MustParseAddr("10.96.0.7")
	setService(t, s.node, proxy.Service{Protocol: unix.IPPROTO_TCP, Frontend: netip.AddrPortFrom(clusterIP, 80), Backends: []netip.AddrPort{socket(s.backend, 4000)}})
	lab.Expect(t, lab.Allow(s.web, s.backend, lab.TCP(4000)).Via(80, clusterIP))

	const ask = "explain --from shop/web --port 80 --to "
	if out := ctl(t, s.node, ask+"10.96.0.7", 1, "this answer does not hold", "knows only the Services"); strings.Contains(out, "agrees") {
		t.Errorf("the kernel was asked about a packet that is never sent:\n%s", out)
	}
	ctl(t, s.node, ask+"service:data/backend", 2, "knows only the Services")

	s.Apply("service.yaml", `{apiVersion: v1, kind: Service, metadata: {namespace: data, name: backend},
		spec: {clusterIP: 10.96.0.7, selector: {app: backend}, ports: [{port: 80, targetPort: 4000}]}}`)
	for _, to := range []string{"10.96.0.7", "service:data/backend", "backend.data.svc.cluster.local"} {
		if out := ctl(t, s.node, ask+to, 0, "allow to backend data/backend", "4000/TCP"); strings.Count(out, "agrees") != 2 {
			t.Errorf("the kernel should agree on both sides:\n%s", out)
		}
	}
	ctl(t, s.node, ask+"10.96.0.8", 1, "agrees")
	if out := ctl(t, s.node, ask+"www.example.com", 1, "taken to have a public address"); strings.Contains(out, "agrees") {
		t.Errorf("the kernel was asked about an address that was only assumed:\n%s", out)
	}
}
