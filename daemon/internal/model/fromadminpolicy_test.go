package model

import (
	"slices"
	"strings"
	"testing"

	anp "sigs.k8s.io/network-policy-api/apis/v1alpha1"
)

func TestAdminPolicyRules(t *testing.T) {
	const pods, http = `to: [{namespaces: {}}]`, `{portNumber: {port: 80}}`
	for _, c := range []struct{ rule, unknown, want, fault string }{
		{rule: `action: Deny, to: [{pods: {namespaceSelector: {matchLabels: {a: b}}, podSelector: {matchLabels: {c: d}}}}]`, want: "Deny [(a=b)/(c=d)] on all"},
		{rule: `action: Pass, to: [{nodes: {}}, {networks: [10.0.0.0/8, "::/0"]}]`, want: "Pass [nodes() 10.0.0.0/8 ::/0] on all"},
		{rule: `action: Allow, to: [{domainNames: ["*.Example.COM."]}]`, want: "Accept [*.example.com] on all"},
		{
			rule: `action: Allow, ` + pods + `, ports: [` + http + `, {portRange: {protocol: UDP, start: 1, end: 9}},
				{portRange: {start: 7, end: 7}}, {portNumber: {protocol: SCTP, port: 9}}, {namedPort: web}]`,
			want: "Accept [()/()] on [80-80/TCP 1-9/UDP 7-7/TCP 9-9/SCTP web/0]",
		},

		{rule: `action: Accept, ` + pods, want: "Deny [()/()] on all", fault: "action"},
		{rule: `action: Allow, to: [{namespaces: {}}, {}]`, want: "Accept [] on all", fault: "to[1]"},
		{rule: `action: Pass, to: [{}], ports: [` + http + `]`, want: "Deny all on all", fault: "to[0]"},
		{rule: `action: Deny, to: [{domainNames: [example.com]}]`, want: "Deny all on all", fault: "to[0].domainNames"},
		{rule: `action: Allow, ` + pods + `, ports: []`, want: "Accept [()/()] on []", fault: "ports"},
		{rule: `action: Allow, ` + pods + `, ports: [{}, ` + http + `]`, want: "Accept [()/()] on [80-80/TCP]", fault: "ports[0]"},
		{rule: `action: Pass, ` + pods + `, ports: [{portNumber: {protocol: tcp, port: 1}}]`, want: "Deny [()/()] on all", fault: "ports[0].portNumber.protocol"},
		{rule: `action: Deny, ` + pods + `, ports: [{portRange: {start: 9, end: 8}}]`, want: "Deny [()/()] on all", fault: "ports[0].portRange.end"},
		{rule: `action: Allow, ` + pods + `, ports: [{namedPort: ""}]`, want: "Accept [()/()] on []", fault: "ports[0].namedPort"},
		{rule: `action: Deny, to: [{nodes: {}}], ports: [{namedPort: web}]`, want: "Deny [nodes()] on all", fault: "ports[0].namedPort"},

		// Early releases of the CRD had these. Without them, the selector that is left would match every namespace.
		{rule: `action: Allow, ` + pods, unknown: "to[0].namespaces.sameLabels", want: "Accept [] on all", fault: "to[0].namespaces.sameLabels"},
		{rule: `action: Pass, ` + pods, unknown: "to[0].namespaces.notSameLabels", want: "Deny all on all", fault: "to[0].namespaces.notSameLabels"},
	} {
		const rule = "spec.egress[0]."
		var unknown []string
		if c.unknown != "" {
			unknown = []string{rule + c.unknown}
		}
		in := decode[anp.AdminNetworkPolicy](t, `{metadata: {resourceVersion: "1"}, spec: {subject: {namespaces: {}}, egress: [{`+c.rule+"}]}}")
		p, faults := FromAdminNetworkPolicy(in, unknown...)
		if got := describe(p); got != "egress "+c.want || strings.TrimPrefix(fieldsOf(faults), rule) != c.fault {
			t.Errorf("{%s} = %q with faults in %q, want %q and %q", c.rule, got, fieldsOf(faults), c.want, c.fault)
		}
	}
}

func TestBaselineAdminPolicyIsNamedDefaultAndCannotPass(t *testing.T) {
	p, faults := FromBaselineAdminNetworkPolicy(decode[anp.BaselineAdminNetworkPolicy](t, `{metadata: {name: other, labels: {latch-mode: audit}}, spec: {
		subject: {pods: {namespaceSelector: {matchLabels: {a: b}}, podSelector: {}}},
		ingress: [{action: Pass, from: [{namespaces: {}}]}],
		egress: [{action: Allow, to: [{networks: [10.0.0.0/8]}, {nodes: {}}], ports: [{portNumber: {port: 80}}]}]}}`))
	got := describePods(&p.Subject) + " " + describe(p)
	const want = "(a=b)/() ingress Deny [()/()] on all; egress Accept [10.0.0.0/8 nodes()] on [80-80/TCP]"
	if got != want || !p.Audit || fieldsOf(faults) != "metadata.name spec.ingress[0].action" {
		t.Errorf("got %q, audit %v, with faults in %q", got, p.Audit, fieldsOf(faults))
	}
}

func TestOlderKindsTakeTheirPlacesInTheTiers(t *testing.T) {
	const subject = `subject: {namespaces: {}}`
	u := NewUpdate()
	put := func(p *Policy, name string) {
		p.Name = name
		u.Put(p.ObjectID(), Object{Policy: p})
	}
	for name, spec := range map[string]string{"b": "tier: Admin, priority: 5", "z": "tier: Baseline, priority: 1000"} {
		p, _ := clusterPolicy(t, spec+", "+subject)
		put(p, name)
	}
	for name, priority := range map[string]string{"y": "4", "b": "5", "c": "5"} {
		p, _ := FromAdminNetworkPolicy(decode[anp.AdminNetworkPolicy](t, "spec: {priority: "+priority+", "+subject+"}"))
		put(p, name)
	}
	baseline, _ := FromBaselineAdminNetworkPolicy(decode[anp.BaselineAdminNetworkPolicy](t, "spec: {"+subject+"}"))
	put(baseline, "default")
	s := NewState()
	s.Apply(u)
	var got []string
	for _, p := range s.PoliciesFor(&Pod{Key: Key{"shop", "web"}}) {
		got = append(got, p.ObjectID().String())
	}
	want := []string{
		"AdminNetworkPolicy y", "AdminNetworkPolicy b", "ClusterNetworkPolicy b", "AdminNetworkPolicy c",
		"ClusterNetworkPolicy z", "BaselineAdminNetworkPolicy default",
	}
	if !slices.Equal(got, want) {
		t.Errorf("the order is %q, want %q", got, want)
	}
}
