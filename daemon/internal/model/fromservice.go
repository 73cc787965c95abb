package model

import (
	"cmp"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

// FromService keeps what decides where a Service sends a connection, with the API server's defaults.
func FromService(in *corev1.Service) (*Service, field.ErrorList) {
	var f faults
	spec, path := &in.Spec, field.NewPath("spec")
	svc := &Service{
		Key:           Key{Namespace: in.Namespace, Name: in.Name},
		Selector:      spec.Selector,
		InternalLocal: ptr.Deref(spec.InternalTrafficPolicy, "") == corev1.ServiceInternalTrafficPolicyLocal,
		ExternalLocal: spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal,
	}
	if spec.Type == corev1.ServiceTypeExternalName {
		svc.ExternalName = spec.ExternalName
	}
	for _, text := range append([]string{spec.ClusterIP}, spec.ClusterIPs...) {
		if text == corev1.ClusterIPNone {
			svc.Headless = true
		} else {
			svc.ClusterIPs = f.appendAddr(svc.ClusterIPs, text, path.Child("clusterIP"))
		}
	}
	for i, text := range spec.ExternalIPs {
		svc.ExternalIPs = f.appendAddr(svc.ExternalIPs, text, path.Child("externalIPs").Index(i))
	}
	for i, lb := range in.Status.LoadBalancer.Ingress {
		// kube-proxy leaves the address of a proxy alone.
		if ptr.Deref(lb.IPMode, "") != corev1.LoadBalancerIPModeProxy {
			svc.ExternalIPs = f.appendAddr(svc.ExternalIPs, lb.IP, field.NewPath("status", "loadBalancer", "ingress").Index(i).Child("ip"))
		}
	}
	for i, p := range spec.Ports {
		svc.Ports = append(svc.Ports, f.servicePort(p, path.Child("ports").Index(i)))
	}
	return svc, f.list
}

func (f *faults) servicePort(in corev1.ServicePort, path *field.Path) ServicePort {
	p := ServicePort{Name: in.Name, Protocol: f.portProtocol(in.Protocol, path), Port: f.port(in.Port, path.Child("port"))}
	if in.NodePort != 0 {
		p.NodePort = f.port(in.NodePort, path.Child("nodePort"))
	}
	if in.TargetPort.Type == intstr.String && in.TargetPort.StrVal != "" {
		p.TargetName = in.TargetPort.StrVal
		f.portName(p.TargetName, path.Child("targetPort"))
	} else {
		p.TargetPort = f.port(cmp.Or(in.TargetPort.IntVal, in.Port), path.Child("targetPort"))
	}
	return p
}

func (f *faults) portProtocol(name corev1.Protocol, port *field.Path) Protocol {
	protocol, known := portProtocol(name)
	if !known {
		oneOf(f, name, port.Child("protocol"), portProtocols...)
	}
	return protocol
}

// appendAddr adds an optional address to a list that lacks it.
func (f *faults) appendAddr(addrs []netip.Addr, text string, path *field.Path) []netip.Addr {
	if text != "" {
		f.addr(text, path)
	}
	return appendAddr(addrs, text)
}

// FromEndpointSlice keeps what kube-proxy reads of an EndpointSlice.
func FromEndpointSlice(in *discoveryv1.EndpointSlice) (*EndpointSlice, field.ErrorList) {
	var f faults
	slice := &EndpointSlice{Service: Key{Namespace: in.Namespace, Name: in.Labels[discoveryv1.LabelServiceName]}}
	for i, p := range in.Ports {
		if path := field.NewPath("ports").Index(i); p.Port != nil {
			protocol := f.portProtocol(ptr.Deref(p.Protocol, ""), path)
			slice.Ports = append(slice.Ports, NamedPort{Name: ptr.Deref(p.Name, ""), Protocol: protocol, Port: f.port(*p.Port, path.Child("port"))})
		}
	}
	for i, e := range in.Endpoints {
		if in.AddressType == discoveryv1.AddressTypeFQDN || len(e.Addresses) == 0 {
			continue
		}
		out := Endpoint{
			Node: ptr.Deref(e.NodeName, ""), Hostname: ptr.Deref(e.Hostname, ""), Ready: ptr.Deref(e.Conditions.Ready, true),
			Draining: ptr.Deref(e.Conditions.Serving, true) && ptr.Deref(e.Conditions.Terminating, false),
		}
		f.addr(e.Addresses[0], field.NewPath("endpoints").Index(i).Child("addresses").Index(0))
		out.Addr, _ = parseAddr(e.Addresses[0])
		hints := ptr.Deref(e.Hints, discoveryv1.EndpointHints{})
		for _, node := range hints.ForNodes {
			out.ForNodes = append(out.ForNodes, node.Name)
		}
		for _, zone := range hints.ForZones {
			out.ForZones = append(out.ForZones, zone.Name)
		}
		slice.Endpoints = append(slice.Endpoints, out)
	}
	return slice, f.list
}
