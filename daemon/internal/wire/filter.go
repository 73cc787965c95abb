package wire

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// Filter is a FlowFilter that has been checked.
type Filter struct {
	spec             *adminv1.FlowFilter
	protocol         string
	from, to, either func(*adminv1.Party) bool
}

// traffic is what flow records and connections have in common.
type traffic interface {
	GetDirection() string
	GetProtocol() string
	GetSource() *adminv1.Party
	GetDestination() *adminv1.Party
	GetService() string
}

// NewFilter checks spec, which may be nil.
func NewFilter(spec *adminv1.FlowFilter) (*Filter, error) {
	from, fromErr := partyFilter(spec.GetFrom())
	to, toErr := partyFilter(spec.GetTo())
	either, eitherErr := partyFilter(spec.GetEither())
	if err := cmp.Or(fromErr, toErr, eitherErr); err != nil {
		return nil, err
	}
	f := &Filter{spec: spec, from: from, to: to, either: either}
	if spec.GetProtocol() != "" {
		protocol, err := model.ParseProtocol(spec.Protocol)
		if err != nil {
			return nil, err
		}
		f.protocol = protocol.String()
	}
	if spec.GetPort() > math.MaxUint16 {
		return nil, fmt.Errorf("port %d is above 65535", spec.Port)
	}
	if d := spec.GetDirection(); d != "" && d != adminv1.DirectionIngress && d != adminv1.DirectionEgress {
		return nil, fmt.Errorf("unknown direction %q: use ingress or egress", d)
	}
	for _, v := range spec.GetVerdicts() {
		if !slices.Contains([]string{adminv1.VerdictAllow, adminv1.VerdictDeny, adminv1.VerdictCut, adminv1.FilterAudit}, v) {
			return nil, fmt.Errorf("unknown verdict %q: use allow, deny, cut or audit", v)
		}
	}
	return f, nil
}

func partyFilter(text string) (func(*adminv1.Party) bool, error) {
	if text == "" {
		return func(*adminv1.Party) bool { return true }, nil
	}
	network, err := netip.ParsePrefix(text)
	if addr, addrErr := netip.ParseAddr(text); addrErr == nil {
		network, err = addr.Unmap().Prefix(addr.Unmap().BitLen())
	}
	if err == nil {
		return func(p *adminv1.Party) bool {
			addr, _ := netip.ParseAddr(p.GetAddress())
			return network.Contains(addr)
		}, nil
	}
	if node, ok := strings.CutPrefix(text, "node:"); ok {
		return func(p *adminv1.Party) bool { return p.GetKind() == adminv1.KindNode && p.Node == node }, nil
	}
	namespace, name, _ := strings.Cut(text, "/")
	if _, err := netip.ParseAddr(namespace); err == nil || namespace == "" || name == "" {
		return nil, fmt.Errorf("%q is not NAMESPACE/POD, node:NAME, an IP address or a network", text)
	}
	return func(p *adminv1.Party) bool {
		_, workload, _ := strings.Cut(p.GetWorkload(), "/")
		return p.GetNamespace() == namespace && (p.Pod == name || workload == name || strings.EqualFold(p.Workload, name))
	}, nil
}

// Flow reports whether f selects a record.
func (f *Filter) Flow(flow *adminv1.Flow) bool {
	return f.selects(flow) && (f.verdict(flow.Verdict) || flow.Audit != nil && f.verdict(adminv1.FilterAudit))
}

// Connection reports whether f selects an entry of the flow table.
func (f *Filter) Connection(c *adminv1.Connection) bool {
	return f.selects(c) && (c.Cut && f.verdict(adminv1.VerdictCut) || !c.Cut && f.verdict(adminv1.VerdictAllow))
}

func (f *Filter) verdict(word string) bool {
	return len(f.spec.GetVerdicts()) == 0 || slices.Contains(f.spec.Verdicts, word)
}

func (f *Filter) selects(t traffic) bool {
	source, destination := t.GetSource(), t.GetDestination()
	dialled, _ := netip.ParseAddrPort(t.GetService())
	service := &adminv1.Party{Address: dialled.Addr().String(), Port: uint32(dialled.Port())}
	return f.from(source) &&
		(f.to(destination) || f.to(service)) &&
		(f.either(source) || f.either(destination) || f.either(service)) &&
		unsetOr(f.spec.GetNamespace(), source.GetNamespace(), destination.GetNamespace()) &&
		unsetOr(f.spec.GetPort(), destination.GetPort(), service.Port) &&
		unsetOr(f.protocol, t.GetProtocol()) &&
		unsetOr(f.spec.GetDirection(), t.GetDirection())
}

// unsetOr reports whether want is its type's zero, or one of have.
func unsetOr[T comparable](want T, have ...T) bool {
	var unset T
	return want == unset || slices.Contains(have, want)
}
