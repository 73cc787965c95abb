// Package upgrade_test replaces the last release's latchd with this tree's,
// under traffic. It builds the release from the repository's history.
package upgrade_test

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// release is the commit from which a node must be able to upgrade.
const release = lab.FirstRelease

func TestMain(m *testing.M) { lab.MainAtOnce(m, 5) }

func TestUpgradeUnderTraffic(t *testing.T) {
	run := func(name string, config lab.NodeConfig, end func(*lab.Node)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testUpgrade(t, config, end)
		})
	}
	for path, config := range lab.Paths() {
		run(path+" after SIGTERM", config, (*lab.Node).Stop)
		run(path+" after SIGKILL", config, (*lab.Node).Kill)
	}
	// Few flows would otherwise be in the hash maps.
	run("without the direct table", lab.NodeConfig{Flags: []string{"--seats=0"}}, (*lab.Node).Kill)
}

func testUpgrade(t *testing.T, config lab.NodeConfig, end func(*lab.Node)) {
	lab.Build(t, lab.Latchd) // not while the node has no daemon
	n := newNode(t, config)
	idle, busy := n.connect(), n.connect()
	n.ExpectSoon(lab.Deny(n.browser, n.expired, open...))
	traffic := n.startTraffic(busy)
	traffic.Flow(t)
	endpoints := n.endpoints()

	end(n.Node)
	traffic.Flow(t)
	n.Node.Latchd = ""
	n.Node.Start()
	traffic.Flow(t)

	idle.all().ExpectAlive(t)
	n.Expect(n.forbidden(lab.TCP)...)
	for _, useClients := range []func(){n.useCurrentClients, n.useReleasedClients} {
		useClients()
		n.expectEndpoints(endpoints)
		n.expectHealthy()
	}
	n.expectReleasedLatchctlWorks()
	n.expectReleasedPluginWorks()
	n.expectEndpoints(endpoints)

	// A change of policy has every open flow evaluated again, by the new daemon's rules.
	n.allowNames("*.allowed.example", "other.example")
	n.Expect(lab.Deny(n.browser, n.later, open...))
	for _, f := range lab.Families {
		n.resolve(n.later, f, time.Hour)
	}
	n.Expect(lab.Allow(n.browser, n.later, open...))
	idle.all().ExpectAlive(t)
	traffic.Stop(t)

	n.admit("untrusted")
	n.allowNames("other.example")
	n.Expect(lab.Allow(n.untrusted, n.server, open...), lab.Allow(n.untrusted, n.adopted, open...),
		lab.Deny(n.client, n.server, open...), lab.Deny(n.client, n.adopted, open...), lab.Deny(n.browser, n.known, open...))
	slices.Concat(idle.toServers, idle.byName).ExpectCut(t, true)
	slices.Concat(idle.hairpins, idle.masqueraded).ExpectAlive(t)

	// The new plugin knows the sandboxes that the released one added.
	n.useCurrentClients()
	must.NoError(t, errors.Join(n.server.Check(), n.server.Delete()))
	n.expectEndpoints(slices.DeleteFunc(endpoints, func(e lab.Endpoint) bool { return e.Name == "server" }))
	n.expectHealthy()
}

// endpoints returns the daemon's endpoints in order, and checks each pod's container ID.
func (n *node) endpoints() []lab.Endpoint {
	n.T.Helper()
	endpoints := n.Node.Endpoints()
	slices.SortFunc(endpoints, func(a, b lab.Endpoint) int { return strings.Compare(a.Name, b.Name) })
	for i := range endpoints {
		// These are no part of a record, and the release leaves cluster policies out of them.
		endpoints[i].IngressIsolated, endpoints[i].EgressIsolated = false, false
	}
	for _, pod := range []*lab.Pod{n.client, n.untrusted, n.hairpin, n.browser, n.resolver} {
		if !slices.ContainsFunc(endpoints, func(e lab.Endpoint) bool { return e.ContainerID == pod.Runtime.ContainerID }) {
			n.T.Fatalf("no endpoint has the container ID of %s: %+v", pod.Name, endpoints)
		}
	}
	return endpoints
}

// expectEndpoints waits, since a deleted pod's endpoint lasts until its veth is gone.
func (n *node) expectEndpoints(want []lab.Endpoint) {
	n.T.Helper()
	must.Eventually(n.T, func() error {
		if got := n.endpoints(); !reflect.DeepEqual(got, want) {
			return fmt.Errorf("the endpoints are\n%+v\nwant\n%+v", got, want)
		}
		return nil
	})
}

func (n *node) expectHealthy() {
	n.T.Helper()
	if status := n.Node.Status(); !status.Ready || len(status.Problems) > 0 || len(status.Source.Problems) > 0 {
		n.T.Errorf("the status is %+v", status)
	}
	must.NoError(n.T, n.ctl("verify", 0))
}

// ctl runs latchctl, and checks its exit code and that it printed each of want.
func (n *node) ctl(command string, code int, want ...string) error {
	out := n.Node.Ctl(strings.Fields(command)...)
	missing := slices.ContainsFunc(want, func(text string) bool { return !strings.Contains(out.Stdout, text) })
	if out.Code != code || missing || strings.Contains(out.Stdout, "MISMATCH") {
		return fmt.Errorf("latchctl %s: want exit %d and %q, got %s", command, code, want, out)
	}
	return nil
}

func (n *node) expectReleasedLatchctlWorks() {
	n.T.Helper()
	explain := func(from *lab.Pod, to string) string {
		return fmt.Sprintf("explain --from %s --to %s --port %s", from.Name, to, open[0])
	}
	must.NoError(n.T, errors.Join(
		n.ctl("status", 0, n.Node.Name),
		n.ctl("endpoints", 0, "adopted", n.client.Addr(lab.IPv4).String(), "isolated"),
		n.ctl(explain(n.client, n.server.Name), 0, "allow ", "default/server"),
		n.ctl(explain(n.untrusted, n.server.Name), 1, "deny ", "isolated"),
		n.ctl(explain(n.browser, n.known.Addr(lab.IPv6).String()), 0, "allow ", "names"),
		n.ctl(explain(n.browser, n.expired.Addr(lab.IPv4).String()), 1, "deny ", "names"),
	))
	must.Eventually(n.T, func() error {
		return errors.Join(
			n.ctl("flows --verdict deny --from "+n.untrusted.Name, 0, "isolated by NetworkPolicy default/server"),
			n.ctl("flows --verdict allow --from "+n.client.Name, 0, n.server.Name))
	})
}

func (n *node) expectReleasedPluginWorks() {
	n.T.Helper()
	must.NoError(n.T, n.client.Check())
	pod := n.Pod("replica", "app=server")
	n.Expect(lab.Allow(n.client, pod, open...), lab.Deny(n.untrusted, pod, open...), lab.Deny(pod, n.untrusted, open...))
	must.NoError(n.T, errors.Join(pod.Check(), pod.Delete()))
}
