package model

import (
	"strings"
	"testing"

	cnp "sigs.k8s.io/network-policy-api/apis/v1beta1"
)

func clusterPolicy(t *testing.T, spec string) (*Policy, string) {
	t.Helper()
	policy, faults := FromClusterNetworkPolicy(decode[cnp.ClusterNetworkPolicy](t,
		"{metadata: {name: p, labels: {latch-mode: audit}}, spec: {"+spec+"}}"))
	return policy, fieldsOf(faults)
}

func TestClusterPolicyKeepsItsPlaceAndSubject(t *testing.T) {
	p, faults := clusterPolicy(t, `tier: Baseline, priority: 7, subject: {pods: {podSelector: {matchLabels: {a: b}}}},
		ingress: [{name: first, action: Pass, from: [{namespaces: {}}]}]`)
	if p.Tier != TierBaseline || p.Priority != 7 || !p.Audit || p.Key != (Key{Name: "p"}) || faults != "" {
		t.Errorf("got %+v, with faults in %q", p, faults)
	}
	got := describePods(&p.Subject) + " " + p.Sides[Ingress].Rules[0].Name + " " + describe(p)
	if want := "()/(a=b) first ingress Pass [()/()] on all"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestClusterPolicyRules(t *testing.T) {
	const pods, http = `to: [{namespaces: {}}]`, `{tcp: {destinationPort: {number: 80}}}`
	for _, c := range []struct{ rule, want, fault string }{
		{rule: `action: Deny, to: [{pods: {namespaceSelector: {matchLabels: {a: b}}, podSelector: {}}}]`, want: "Deny [(a=b)/()] on all"},
		{rule: `action: Pass, to: [{nodes: {}}, {networks: [10.0.0.0/8, "::/0"]}]`, want: "Pass [nodes() 10.0.0.0/8 ::/0] on all"},
		{rule: `action: Accept, to: [{domainNames: ["*.Example.COM.", _a_b.example]}]`, want: "Accept [*.example.com _a_b.example] on all"},
		{
			rule: `action: Accept, ` + pods + `, protocols: [` + http + `, {udp: {destinationPort: {range: {start: 1, end: 9}}}},
				{sctp: {destinationPort: {number: 9}}}, {destinationNamedPort: web}]`,
			want: "Accept [()/()] on [80-80/TCP 1-9/UDP 9-9/SCTP web/0]",
		},

		{rule: `action: Accept, to: [{namespaces: {}}, {}]`, want: "Accept [] on all", fault: "to[1]"},
		{rule: `action: Deny, to: [{nodes: {}}, {}], protocols: [` + http + `]`, want: "Deny all on all", fault: "to[1]"},
		{rule: `action: Pass, to: [{}]`, want: "Deny all on all", fault: "to[0]"},
		{rule: `action: Accept`, want: "Accept [] on all", fault: "to"},
		{rule: `action: Accept, to: [{nodes: {}, namespaces: {}}]`, want: "Accept [] on all", fault: "to[0]"},
		{rule: `action: Deny, to: [{networks: [10.0.0.0]}]`, want: "Deny all on all", fault: "to[0].networks[0]"},
		{rule: `action: Deny, to: [{domainNames: [example.com]}]`, want: "Deny all on all", fault: "to[0].domainNames"},
		{rule: `action: Accept, to: [{domainNames: ["*.com"]}]`, want: "Accept [] on all", fault: "to[0].domainNames[0]"},
		{rule: `action: Accept, to: [{domainNames: ["a*.b.com"]}]`, want: "Accept [] on all", fault: "to[0].domainNames[0]"},
		{rule: `action: Allow, ` + pods, want: "Deny [()/()] on all", fault: "action"},
		{rule: `action: Accept, ` + pods + `, protocols: [{}, ` + http + `]`, want: "Accept [()/()] on [80-80/TCP]", fault: "protocols[0]"},
		{rule: `action: Pass, ` + pods + `, protocols: [{}, ` + http + `]`, want: "Deny [()/()] on all", fault: "protocols[0]"},
		{rule: `action: Accept, ` + pods + `, protocols: []`, want: "Accept [()/()] on []", fault: "protocols"},
		{rule: `action: Pass, ` + pods + `, protocols: []`, want: "Deny [()/()] on all", fault: "protocols"},
		{rule: `action: Accept, ` + pods + `, protocols: [{tcp: {}}]`, want: "Accept [()/()] on []", fault: "protocols[0].tcp.destinationPort"},
		{
			rule: `action: Accept, ` + pods + `, protocols: [{udp: {destinationPort: {range: {start: 9, end: 9}}}}]`,
			want: "Accept [()/()] on []", fault: "protocols[0].udp.destinationPort.range.end",
		},
		{
			rule: `action: Deny, to: [{nodes: {}}], protocols: [{destinationNamedPort: web}]`,
			want: "Deny [nodes()] on all", fault: "protocols[0].destinationNamedPort",
		},
	} {
		policy, faults := clusterPolicy(t, "tier: Admin, subject: {namespaces: {}}, egress: [{"+c.rule+"}]")
		if got := describe(policy); got != "egress "+c.want || strings.TrimPrefix(faults, "spec.egress[0].") != c.fault {
			t.Errorf("{%s} = %q with faults in %q, want %q and %q", c.rule, got, faults, c.want, c.fault)
		}
	}
}

func TestAnUnknownSubjectOrTierKeepsOnlyDenials(t *testing.T) {
	const rules = `, egress: [{action: Accept, to: [{nodes: {}}]}, {action: Pass, to: [{nodes: {}}]}]`
	for spec, fault := range map[string]string{
		`tier: Admin, subject: {}`:                "spec.subject",
		`tier: Middle, subject: {namespaces: {}}`: "spec.tier",
	} {
		p, faults := clusterPolicy(t, spec+rules)
		got := p.Tier.String() + " " + describePods(&p.Subject) + " " + describe(p)
		if want := "Admin ()/() egress Accept [] on all; egress Deny [nodes()] on all"; got != want || faults != fault {
			t.Errorf("{%s} = %q with faults in %q, want %q and %q", spec, got, faults, want, fault)
		}
	}
}

func TestAnUnknownFieldClosesThePartThatHasIt(t *testing.T) {
	const rule = `to: [{nodes: {}}], protocols: [{tcp: {destinationPort: {number: 80}}}, {udp: {destinationPort: {number: 53}}}]`
	const both = " on [80-80/TCP 53-53/UDP]"
	const accept, pass = "Accept [nodes()]" + both, "Pass [nodes()]" + both
	in := decode[cnp.ClusterNetworkPolicy](t, `spec: {tier: Baseline, subject: {namespaces: {matchLabels: {a: b}}},
		egress: [{action: Accept, `+rule+`}, {action: Pass, `+rule+`}]}`)
	for unknown, want := range map[string][3]string{
		"spec.egress[0].ports":                    {"(a=b)", "Accept []" + both, pass},
		"spec.egress[1].ports":                    {"(a=b)", accept, "Deny all on all"},
		"spec.egress[0].to[0].nodes.matchFields":  {"(a=b)", "Accept []" + both, pass},
		"spec.egress[1].to[0].except":             {"(a=b)", accept, "Deny all on all"},
		"spec.egress[0].protocols[0].tcp.flags":   {"(a=b)", "Accept [nodes()] on [53-53/UDP]", pass},
		"spec.egress[1].protocols[1].udp.sources": {"(a=b)", accept, "Deny [nodes()] on all"},
		"spec.subject.namespaces.matchFields":     {"()", "Accept []" + both, "Deny [nodes()]" + both},
		"spec.schedule":                           {"(a=b)", "Accept []" + both, "Deny [nodes()]" + both},
	} {
		p, faults := FromClusterNetworkPolicy(in, unknown)
		got := describePods(&p.Subject) + " " + describe(p)
		if want := want[0] + "/() egress " + want[1] + "; egress " + want[2]; got != want || fieldsOf(faults) != unknown || p.Tier != TierBaseline {
			t.Errorf("with %s: %q in tier %s with faults in %q, want %q", unknown, got, p.Tier, fieldsOf(faults), want)
		}
	}
}
