package wire

import (
	"fmt"
	"iter"
	"slices"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// Services describes Services, in order of namespace and name.
func Services(all iter.Seq[*model.Service]) []*adminv1.Service {
	return slices.SortedFunc(slices.Values(each(slices.Collect(all), encodeService)), ByName)
}

func encodeService(svc *model.Service) *adminv1.Service {
	return &adminv1.Service{
		Namespace: svc.Namespace, Name: svc.Name, Selector: svc.Selector, Headless: svc.Headless, ExternalName: svc.ExternalName,
		ClusterIps: Addrs(svc.ClusterIPs), ExternalIps: Addrs(svc.ExternalIPs), InternalLocal: svc.InternalLocal, ExternalLocal: svc.ExternalLocal,
		Ports: each(svc.Ports, func(p model.ServicePort) *adminv1.ServicePort {
			return &adminv1.ServicePort{
				Name: p.Name, Protocol: uint32(p.Protocol), Port: uint32(p.Port), NodePort: uint32(p.NodePort), TargetPort: uint32(p.TargetPort), TargetName: p.TargetName,
			}
		}),
		Slices: each(svc.Slices, func(slice *model.EndpointSlice) *adminv1.EndpointSlice {
			return &adminv1.EndpointSlice{Ports: each(slice.Ports, encodeNamedPort), Backends: each(slice.Endpoints, func(e model.Endpoint) *adminv1.Backend {
				return &adminv1.Backend{
					Address: e.Addr.String(), Node: e.Node, Hostname: e.Hostname, Ready: e.Ready, Draining: e.Draining, ForNodes: e.ForNodes, ForZones: e.ForZones,
				}
			})}
		}),
	}
}

// SetServices adds Services to s, and takes it that there are no others.
func SetServices(s *model.State, services []*adminv1.Service) error {
	var d decoder
	u := model.NewUpdate()
	for _, svc := range each(services, d.service) {
		u.Services[svc.Key] = svc
	}
	if d.err != nil {
		return fmt.Errorf("read the Services: %w", d.err)
	}
	s.Apply(u)
	s.AllServices = true
	return nil
}

func (d *decoder) service(m *adminv1.Service) *model.Service {
	key := model.Key{Namespace: m.Namespace, Name: m.Name}
	return &model.Service{
		Key: key, Selector: m.Selector, Headless: m.Headless, ExternalName: m.ExternalName,
		ClusterIPs: each(m.ClusterIps, d.addr), ExternalIPs: each(m.ExternalIps, d.addr), InternalLocal: m.InternalLocal, ExternalLocal: m.ExternalLocal,
		Ports: each(m.Ports, func(p *adminv1.ServicePort) model.ServicePort {
			return model.ServicePort{
				Name: p.Name, Protocol: model.Protocol(p.Protocol), Port: uint16(p.Port), NodePort: uint16(p.NodePort), TargetPort: uint16(p.TargetPort), TargetName: p.TargetName,
			}
		}),
		Slices: each(m.Slices, func(slice *adminv1.EndpointSlice) *model.EndpointSlice {
			return &model.EndpointSlice{Service: key, Ports: each(slice.Ports, decodeNamedPort), Endpoints: each(slice.Backends, func(b *adminv1.Backend) model.Endpoint {
				return model.Endpoint{
					Addr: d.addr(b.Address), Node: b.Node, Hostname: b.Hostname, Ready: b.Ready, Draining: b.Draining, ForNodes: b.ForNodes, ForZones: b.ForZones,
				}
			})}
		}),
	}
}

func encodeNamedPort(port model.NamedPort) *adminv1.NamedPort {
	return &adminv1.NamedPort{Name: port.Name, Protocol: uint32(port.Protocol), Port: uint32(port.Port)}
}

func decodeNamedPort(port *adminv1.NamedPort) model.NamedPort {
	return model.NamedPort{Name: port.Name, Protocol: model.Protocol(port.Protocol), Port: uint16(port.Port)}
}
