package main

import (
	"context"
	"net/netip"
	"sync"

	"github.com/aws/amazon-vpc-cni-k8s/pkg/ipamd/datastore"
	"github.com/aws/amazon-vpc-cni-k8s/pkg/networkutils"
	"github.com/aws/amazon-vpc-cni-k8s/rpc"
)

// poolSize is how many addresses each interface has for pods.
const poolSize = 120

// A pool hands out addresses from each interface in turn, and reuses a released
// one last. Like ipamd, it forgets everything at a reboot.
type pool struct {
	rpc.UnimplementedCNIBackendServer

	mu    sync.Mutex
	free  []*rpc.IPAllocationMetadata
	taken map[string]*rpc.IPAllocationMetadata // by sandbox
}

func newPool(enis []eni) *pool {
	p := &pool{taken: map[string]*rpc.IPAllocationMetadata{}}
	last := make([]netip.Addr, len(enis))
	for device, e := range enis {
		last[device] = e.pods.Addr()
	}
	for range poolSize {
		for device := range enis {
			last[device] = last[device].Next()
			p.free = append(p.free, allocation(device, last[device]))
		}
	}
	return p
}

func allocation(device int, address netip.Addr) *rpc.IPAllocationMetadata {
	a := &rpc.IPAllocationMetadata{DeviceNumber: int32(device), RouteTableId: int32(networkutils.CalculateRouteTableId(device, 0))}
	if address.Is4() {
		a.IPv4Addr = address.String()
	} else {
		a.IPv6Addr = address.String()
	}
	return a
}

func (p *pool) AddNetwork(_ context.Context, request *rpc.AddNetworkRequest) (*rpc.AddNetworkReply, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	sandbox := request.GetContainerID()
	if p.taken[sandbox] == nil {
		if len(p.free) == 0 {
			return &rpc.AddNetworkReply{}, nil
		}
		p.taken[sandbox], p.free = p.free[0], p.free[1:]
	}
	return &rpc.AddNetworkReply{Success: true, IPAllocationMetadata: []*rpc.IPAllocationMetadata{p.taken[sandbox]}}, nil
}

func (p *pool) DelNetwork(_ context.Context, request *rpc.DelNetworkRequest) (*rpc.DelNetworkReply, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	released := p.taken[request.GetContainerID()]
	if released == nil {
		return nil, datastore.ErrUnknownPod
	}
	delete(p.taken, request.GetContainerID())
	p.free = append(p.free, released)
	return &rpc.DelNetworkReply{Success: true, IPAllocationMetadata: []*rpc.IPAllocationMetadata{released}}, nil
}
