package manifest

import (
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/latch-policy/latch/daemon/internal/model"
)

var serviceVersions = map[string]string{model.KindService: "v1", model.KindEndpointSlice: "discovery.k8s.io/v1"}

// serviceList holds Services and EndpointSlices. Leaving one out allows nothing, so a
// bad or repeated one never keeps a file's policies from taking effect.
type serviceList struct {
	services []*model.Service
	slices   []*model.EndpointSlice
}

func (l *serviceList) add(other serviceList) {
	l.services, l.slices = append(l.services, other.services...), append(l.slices, other.slices...)
}

func (l *serviceList) join() map[model.Key]*model.Service {
	return model.JoinServices(l.services, l.slices)
}

func (l *serviceList) read(doc document, id model.ObjectID) error {
	if id.Kind == model.KindService {
		svc, err := convertWith(doc, id, decodeSubset[object[serviceSpec, serviceStatus], corev1.Service], model.FromService)
		if err == nil {
			l.services = append(l.services, svc)
		}
		return err
	}
	slice, err := convertWith(doc, id, decodeSubset[sliceSubset, discoveryv1.EndpointSlice], model.FromEndpointSlice)
	if err == nil {
		l.slices = append(l.slices, slice)
	}
	return err
}

type serviceSpec struct {
	Type                  string            `json:"type"`
	Selector              map[string]string `json:"selector"`
	ClusterIP             string            `json:"clusterIP"`
	ClusterIPs            []string          `json:"clusterIPs"`
	ExternalIPs           []string          `json:"externalIPs"`
	ExternalName          string            `json:"externalName"`
	InternalTrafficPolicy string            `json:"internalTrafficPolicy"`
	ExternalTrafficPolicy string            `json:"externalTrafficPolicy"`
	Ports                 []struct {
		Name       string             `json:"name"`
		Protocol   string             `json:"protocol"`
		Port       float64            `json:"port"`
		NodePort   float64            `json:"nodePort"`
		TargetPort intstr.IntOrString `json:"targetPort"`
	} `json:"ports"`
}

type serviceStatus struct {
	LoadBalancer struct {
		Ingress []struct {
			IP     string `json:"ip"`
			IPMode string `json:"ipMode"`
		} `json:"ingress"`
	} `json:"loadBalancer"`
}

type sliceSubset struct {
	APIVersion  string                     `json:"apiVersion"`
	Kind        string                     `json:"kind"`
	Metadata    metadata                   `json:"metadata"`
	AddressType string                     `json:"addressType"`
	Ports       []discoveryv1.EndpointPort `json:"ports"`
	Endpoints   []struct {
		Addresses  []string                       `json:"addresses"`
		Conditions discoveryv1.EndpointConditions `json:"conditions"`
		Hostname   string                         `json:"hostname"`
		NodeName   string                         `json:"nodeName"`
		Hints      discoveryv1.EndpointHints      `json:"hints"`
	} `json:"endpoints"`
}
