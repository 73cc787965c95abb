package model

import (
	"strings"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
)

func networkPolicy(t *testing.T, spec string) (*Policy, string) {
	t.Helper()
	policy, faults := FromNetworkPolicy(decode[networkingv1.NetworkPolicy](t, "{metadata: {namespace: shop, name: p, resourceVersion: '1'}, spec: {"+spec+"}}"))
	return policy, fieldsOf(faults)
}

func TestPolicyTypesDecideWhatIsIsolated(t *testing.T) {
	for spec, want := range map[string]string{
		``:                                     "ingress isolated",
		`egress: []`:                           "ingress isolated",
		`policyTypes: []`:                      "ingress isolated",
		`egress: [{}]`:                         "ingress isolated; egress isolated; egress Accept all on all",
		`policyTypes: [Egress]`:                "egress isolated",
		`policyTypes: [Egress], ingress: [{}]`: "egress isolated",
		`policyTypes: [Ingress], egress: [{}]`: "ingress isolated",
		`policyTypes: [Ingress, Ingress]`:      "ingress isolated",
		`ingress: [{from: [], ports: []}]`:     "ingress isolated; ingress Accept all on all",
		`policyTypes: [Egress, Ingress]`:       "ingress isolated; egress isolated",
	} {
		if policy, faults := networkPolicy(t, spec); describe(policy) != want || faults != "" {
			t.Errorf("{%s} = %q with faults in %q, want %q", spec, describe(policy), faults, want)
		}
	}
}

func TestNetworkPolicyPeers(t *testing.T) {
	for _, c := range []struct{ peer, want, fault string }{
		{peer: `podSelector: {}`, want: "shop/()"},
		{peer: `namespaceSelector: {}`, want: "()/()"},
		{peer: `namespaceSelector: {matchLabels: {a: b}}, podSelector: {matchLabels: {c: d}}`, want: "(a=b)/(c=d)"},
		{peer: `ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8]}`, want: "0.0.0.0/0-10.0.0.0/8"},
		{peer: `ipBlock: {cidr: 10.1.2.3/8, except: [10.9.9.9/16]}`, want: "10.0.0.0/8-10.9.0.0/16"},
		{peer: `ipBlock: {cidr: 010.020.000.000/016}`, want: "10.20.0.0/16"},
		{peer: `ipBlock: {cidr: "::ffff:10.1.2.0/120", except: [10.1.2.8/29]}`, want: "10.1.2.0/24-10.1.2.8/29"},
		{peer: `ipBlock: {cidr: "::ffff:0:0/96"}`, want: "0.0.0.0/0"},
		{peer: `ipBlock: {cidr: "::/0"}`, want: "::/0"},
		{peer: `ipBlock: {cidr: "FD00:0::1/64"}`, want: "fd00::/64"},
		{peer: `ipBlock: {cidr: 10.0.0.0/16, except: [10.0.0.0/16]}`},
		{peer: `ipBlock: {cidr: 10.0.0.0/16, except: [10.0.0.0/8]}`},

		{peer: ``, fault: "[0]"},
		{peer: `podSelector: {}, ipBlock: {cidr: 10.0.0.0/8}`, fault: "[0]"},
		{peer: `ipBlock: {cidr: 10.0.0.1}`, fault: "[0].ipBlock.cidr"},
		{peer: `ipBlock: {cidr: 10.0.0.0/8, except: [soon]}`, fault: "[0].ipBlock.except[0]"},
		{peer: `ipBlock: {cidr: 10.0.0.0/8, except: [11.0.0.0/16]}`, fault: "[0].ipBlock.except[0]"},
		{peer: `ipBlock: {cidr: "::/0", except: [11.0.0.0/16]}`, fault: "[0].ipBlock.except[0]"},
		{peer: `podSelector: {matchExpressions: [{key: a, operator: Like}]}`, fault: "[0].podSelector.matchExpressions[0].operator"},
		{peer: `podSelector: {matchExpressions: [{key: a, operator: NotIn}]}`, fault: "[0].podSelector.matchExpressions[0].values"},
	} {
		policy, faults := networkPolicy(t, "ingress: [{from: [{"+c.peer+"}]}]")
		got := describePeers(policy.Sides[Ingress].Rules[0])
		if got != "["+c.want+"]" || strings.TrimPrefix(faults, "spec.ingress[0].from") != c.fault {
			t.Errorf("{%s} = %s with faults in %q, want [%s] and %q", c.peer, got, faults, c.want, c.fault)
		}
	}
}

func TestNetworkPolicyPorts(t *testing.T) {
	for _, c := range []struct{ port, want, fault string }{
		{port: ``, want: "0-65535/TCP"},
		{port: `protocol: SCTP`, want: "0-65535/SCTP"},
		{port: `port: 80`, want: "80-80/TCP"},
		{port: `port: 80, endPort: 80`, want: "80-80/TCP"},
		{port: `port: 1, endPort: 65535, protocol: UDP`, want: "1-65535/UDP"},
		{port: `port: http`, want: "http/TCP"},

		{port: `port: 0`, fault: "port"},
		{port: `port: 65616`, fault: "port"},
		{port: `port: "80"`, fault: "port"},
		{port: `port: ""`, fault: "port"},
		{port: `protocol: tcp`, fault: "protocol"},
		{port: `endPort: 90`, fault: "endPort"},
		{port: `port: http, endPort: 90`, fault: "endPort"},
		{port: `port: 90, endPort: 80`, fault: "endPort"},
		{port: `port: 90, endPort: 70000`, fault: "endPort"},
	} {
		policy, faults := networkPolicy(t, "egress: [{ports: [{"+c.port+"}]}]")
		got := describePorts(policy.Sides[Egress].Rules[0])
		if got != "["+c.want+"]" || strings.TrimPrefix(faults, "spec.egress[0].ports[0].") != c.fault {
			t.Errorf("{%s} = %s with faults in %q, want [%s] and %q", c.port, got, faults, c.want, c.fault)
		}
	}
}

func TestAFaultCostsOnlyItsOwnPeerOrPort(t *testing.T) {
	policy, _ := networkPolicy(t, `ingress: [{from: [{}, {podSelector: {}}], ports: [{port: 0}, {port: 80}]}]`)
	if got, want := describe(policy), "ingress isolated; ingress Accept [shop/()] on [80-80/TCP]"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAnUnknownSubjectOrTypeIsolatesAndAllowsNothing(t *testing.T) {
	policy, faults := networkPolicy(t, `podSelector: {matchExpressions: [{key: a, operator: Like}]}, ingress: [{}]`)
	if describe(policy) != "ingress isolated" || describePods(&policy.Subject) != "shop/()" || faults == "" {
		t.Errorf("unknown subject: %s for %s, with faults in %q", describe(policy), describePods(&policy.Subject), faults)
	}
	policy, faults = networkPolicy(t, `policyTypes: [egress]`)
	if describe(policy) != "ingress isolated; egress isolated" || faults != "spec.policyTypes[0]" {
		t.Errorf("unknown type: %s, with faults in %q", describe(policy), faults)
	}
}

func TestSelectorsMatchAsStored(t *testing.T) {
	web, db, bare := labels.Set{"app": "web"}, labels.Set{"app": "db"}, labels.Set{}
	for expression, want := range map[string][3]bool{
		`operator: In, values: [web]`:                    {true, false, false},
		`operator: NotIn, values: [web]`:                 {false, true, true},
		`operator: Exists`:                               {true, true, false},
		`operator: DoesNotExist`:                         {false, false, true},
		`operator: In, values: [""]`:                     {false, false, false},
		`operator: In, values: [web, "not a value!"]`:    {true, false, false},
		`operator: NotIn, values: [web, "not a value!"]`: {false, true, true},
		`operator: NotIn, values: ["*"]`:                 {true, true, true},
	} {
		policy, faults := networkPolicy(t, "podSelector: {matchExpressions: [{key: app, "+expression+"}]}")
		pods := policy.Subject.Pods
		if got := [3]bool{pods.Matches(web), pods.Matches(db), pods.Matches(bare)}; got != want || faults != "" {
			t.Errorf("{%s} matches %v with faults in %q, want %v", expression, got, faults, want)
		}
	}
}
