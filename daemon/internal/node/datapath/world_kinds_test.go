package datapath

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	anp "sigs.k8s.io/network-policy-api/apis/v1alpha1"

	"github.com/latch-policy/latch/daemon/internal/model"
)

func (w *world) serviceKey() model.Key {
	return model.Key{Namespace: pick(w, namespaces[:2]...), Name: "svc"}
}

func (w *world) service() *model.Service {
	svc := &model.Service{Key: w.serviceKey()}
	for _, name := range []string{"a", "b"}[:pick(w, 2, 1, 0)] {
		port := model.ServicePort{Name: name, Protocol: pick(w, protocols...), Port: 1}
		if w.oneIn(2) {
			port.TargetName = pick(w, portNames...)
		} else {
			port.TargetPort = pick(w, portNumbers...)
		}
		svc.Ports = append(svc.Ports, port)
	}
	if !w.oneIn(2) {
		svc.Selector = labels.Set{pick(w, labelKeys...): pick(w, labelValues...)}
		return svc
	}
	svc.Slices = several(w, 1, 3, func() *model.EndpointSlice {
		slice := &model.EndpointSlice{Endpoints: several(w, 1, 4, func() model.Endpoint { return model.Endpoint{Addr: pick(w, allAddrs...)} })}
		for _, p := range svc.Ports {
			slice.Ports = append(slice.Ports, model.NamedPort{Name: p.Name, Protocol: p.Protocol, Port: pick(w, portNumbers...)})
		}
		return slice
	})
	return svc
}

// latchPolicy may have the name of a NetworkPolicy.
func (w *world) latchPolicy() *model.Policy {
	p := w.networkPolicy()
	p.Kind, p.Subject.Pods = model.KindLatchPolicy, pick(w, labels.Everything(), p.Subject.Pods)
	for direction := range p.Sides {
		peer := func() model.Peer {
			switch kind := pick(w, "service", "domain", "nodes", "service"); {
			case kind == "nodes" || model.Direction(direction) == model.Ingress:
				return model.Peer{Nodes: w.selector()}
			case kind == "domain":
				return model.Peer{Domain: pick(w, domains...)}
			}
			return model.Peer{Service: new(w.serviceKey())}
		}
		side := &p.Sides[direction]
		side.Isolates, side.Rules = true, append(several(w, 1, 3, func() model.Rule { return w.rule(false, peer) }), side.Rules...)
	}
	return p
}

// adminPolicy returns an AdminNetworkPolicy or a BaselineAdminNetworkPolicy, by way of its translation.
func (w *world) adminPolicy() *model.Policy {
	selector := func() *metav1.LabelSelector {
		return &metav1.LabelSelector{MatchLabels: pick(w, nil, map[string]string{pick(w, labelKeys...): pick(w, labelValues...)})}
	}
	pods := func() *anp.NamespacedPod {
		return &anp.NamespacedPod{NamespaceSelector: *selector(), PodSelector: *selector()}
	}
	ports := func(named bool) *[]anp.AdminNetworkPolicyPort {
		protocol := pick(w, corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP)
		choices := []*[]anp.AdminNetworkPolicyPort{
			nil, {{PortNumber: &anp.Port{Protocol: protocol, Port: int32(pick(w, portNumbers...))}}}, {{PortRange: &anp.PortRange{Protocol: protocol, Start: 53, End: 255}}},
		}
		if named {
			choices = append(choices, &[]anp.AdminNetworkPolicyPort{{NamedPort: new(pick(w, portNames...))}})
		}
		return pick(w, choices...)
	}
	subject, from := anp.AdminNetworkPolicySubject{Pods: pods()}, []anp.AdminNetworkPolicyIngressPeer{{Pods: pods()}}
	networks := []anp.CIDR{anp.CIDR(w.block().Net.String())}

	admin, errs := model.FromAdminNetworkPolicy(&anp.AdminNetworkPolicy{ObjectMeta: metav1.ObjectMeta{Name: "p"}, Spec: anp.AdminNetworkPolicySpec{
		Priority: pick[int32](w, 0, 1, 2), Subject: subject,
		Ingress: []anp.AdminNetworkPolicyIngressRule{{Action: pick[anp.AdminNetworkPolicyRuleAction](w, "Allow", "Deny", "Pass"), From: from, Ports: ports(true)}},
		Egress: []anp.AdminNetworkPolicyEgressRule{{
			Action: pick[anp.AdminNetworkPolicyRuleAction](w, "Allow", "Deny", "Pass"), Ports: ports(false),
			To: []anp.AdminNetworkPolicyEgressPeer{{Networks: networks}, {Nodes: selector()}},
		}},
	}})
	baseline, more := model.FromBaselineAdminNetworkPolicy(&anp.BaselineAdminNetworkPolicy{ObjectMeta: metav1.ObjectMeta{Name: "default"}, Spec: anp.BaselineAdminNetworkPolicySpec{
		Subject: subject,
		Ingress: []anp.BaselineAdminNetworkPolicyIngressRule{{Action: pick[anp.BaselineAdminNetworkPolicyRuleAction](w, "Allow", "Deny"), From: from, Ports: ports(true)}},
		Egress: []anp.BaselineAdminNetworkPolicyEgressRule{{
			Action: pick[anp.BaselineAdminNetworkPolicyRuleAction](w, "Allow", "Deny"), Ports: ports(false), To: []anp.BaselineAdminNetworkPolicyEgressPeer{{Networks: networks}},
		}},
	}})
	if len(errs)+len(more) > 0 {
		w.t.Fatal(errs, more)
	}
	return pick(w, admin, baseline)
}
