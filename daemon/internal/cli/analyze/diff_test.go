package analyze

import (
	"fmt"
	"net/netip"
	"testing"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

func partyAt(s *model.State, socket string) *adminv1.Party {
	parsed := netip.MustParseAddrPort(socket)
	return wire.Party(s.Owner(parsed.Addr()), parsed.Port())
}

func connection(s *model.State, direction, from, to string) *adminv1.Connection {
	return &adminv1.Connection{Node: "node", Direction: direction, Protocol: "TCP", State: "established", Source: partyAt(s, from), Destination: partyAt(s, to)}
}

func ownNodes(c *adminv1.Connection) *adminv1.Connection {
	c.OwnNode = true
	return c
}

func cutLines(before, after *model.State, opts Options, connections ...*adminv1.Connection) []string {
	var lines []string
	for _, cut := range must.Get(Cuts(before, after, connections, opts)) {
		lines = append(lines, fmt.Sprintf("%d maybe=%t %s", cut.Connection.Source.Port, cut.Maybe, cut.Because))
	}
	return lines
}

const theNode = "{apiVersion: v1, kind: Node, metadata: {name: node}, status: {addresses: [{type: InternalIP, address: 192.0.2.1}]}}"

func TestEachForbiddenConnectionIsListedOnce(t *testing.T) {
	before := stateOf(t, theNode, auditedNamespace("shop"), replica("shop/web", "", "app: web", "10.0.0.1"), replica("shop/db", "", "app: db", "10.0.0.2"))
	after := must.Get(Proposal{Objects: objects(t, networkPolicy("shop/db", app("db")+", ingress: [{ports: [{port: 5432}]}]"))}.After(before))
	closed := connection(before, "egress", "10.0.0.1:4", "10.0.0.2:80")
	closed.State = "closed"
	connections := []*adminv1.Connection{
		connection(before, "egress", "10.0.0.1:1", "10.0.0.2:80"), connection(before, "ingress", "10.0.0.1:1", "10.0.0.2:80"),
		connection(before, "egress", "10.0.0.1:2", "10.0.0.2:5432"), connection(before, "egress", "10.0.0.2:3", "10.0.0.1:80"),
		closed, ownNodes(connection(before, "ingress", "192.0.2.1:5", "10.0.0.2:80")),
		connection(before, "ingress", "192.0.2.1:6", "10.0.0.2:80"), // masqueraded
	}
	wantLines(t, cutLines(before, after, Options{AfterAudit: true}, connections...),
		"1 maybe=false isolated for ingress by NetworkPolicy shop/db", "6 maybe=false isolated for ingress by NetworkPolicy shop/db")
	wantLines(t, cutLines(before, after, Options{}, connections...))
	wantLines(t, cutLines(before, after, Options{AfterAudit: true, Namespaces: []string{"other"}}, connections...))
}

func TestConnectionsThatADomainNameAllowsAreCutWithIt(t *testing.T) {
	allowing := func(names string) string {
		return clusterPolicy("names", "Admin", "egress: [{action: Accept, to: [{domainNames: ["+names+"]}]}]")
	}
	before := stateOf(t, replica("shop/web", "", "app: web", "10.0.0.1"), networkPolicy("shop/deny", "podSelector: {}, policyTypes: [Egress]"), allowing("a.example.com, b.example.com"))
	c := connection(before, "egress", "10.0.0.1:1", "203.0.113.7:443")
	cuts := func(names string) []string {
		return cutLines(before, must.Get(Proposal{Objects: objects(t, allowing(names))}.After(before)), Options{}, c)
	}
	const because = " isolated for egress by NetworkPolicy shop/deny"
	wantLines(t, cuts("'*.example.com'"))
	wantLines(t, cuts("c.example.com"), "1 maybe=false"+because)
	wantLines(t, cuts("a.example.com"), "1 maybe=true"+because)

	web := before.Pod(model.Key{Namespace: "shop", Name: "web"})
	before.SetResolved(model.Resolution{Pod: web.ID(), Addr: netip.MustParseAddr("203.0.113.7")}, &model.Names{Expired: []string{"a.example.com"}})
	wantLines(t, cuts("a.example.com"))
	wantLines(t, cuts("b.example.com"), "1 maybe=false"+because)
}

func TestAProposedTemplateRelabelsItsRunningPods(t *testing.T) {
	before := stateOf(t, replica("shop/web-1-a", "ReplicaSet/web-1", "app: web, pod-template-hash: '1'", "10.0.0.1"), replica("shop/db", "", "app: db", "10.0.0.2"),
		networkPolicy("shop/db", app("db")+", policyTypes: [Ingress, Egress], ingress: [{from: [{"+app("web")+"}], ports: [{port: 5432}]}]"),
		networkPolicy("shop/rest", "podSelector: {}, egress: [{to: [{"+app("db")+"}]}]"))
	after := must.Get(Proposal{Objects: objects(t, deployment("shop/web", "app: store"), deployment("shop/next", "app: web"))}.After(before))
	var got []string
	for c := range must.Get(Diff(t.Context(), before, after, Options{})).Changes() {
		got = append(got, fmt.Sprint(c))
	}
	wantLines(t, got, "{opens shop/next shop/db 5432/TCP none [one end is new]}",
		"{closes shop/web shop/db 5432/TCP none [isolated for ingress by NetworkPolicy shop/db, shop/rest]}")
	wantLines(t, cutLines(before, after, Options{}, connection(before, "egress", "10.0.0.1:1", "10.0.0.2:5432")),
		"1 maybe=false isolated for ingress by NetworkPolicy shop/db, shop/rest")
}
