package model

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/util/validation/field"
	netutils "k8s.io/utils/net"
)

// parseAddr reads an address as Kubernetes always has: leading zeros are
// decimal, and an IPv4-mapped address is IPv4.
func parseAddr(text string) (netip.Addr, bool) {
	addr, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	return addr.Unmap(), ok
}

// parsePrefix reads a network in the manner of parseAddr, and clears its host bits.
func parsePrefix(text string) (netip.Prefix, bool) {
	_, network, err := netutils.ParseCIDRSloppy(text)
	if err != nil {
		return netip.Prefix{}, false
	}
	addr, _ := netip.AddrFromSlice(network.IP)
	bits, _ := network.Mask.Size()
	if addr.Is4In6() {
		addr, bits = addr.Unmap(), bits-96
	}
	return netip.PrefixFrom(addr, bits), true
}

func validPort(n int32) bool { return n >= 1 && n <= 65535 }

var portProtocols = []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP}

func portProtocol(p corev1.Protocol) (Protocol, bool) {
	switch p {
	case corev1.ProtocolTCP, "":
		return TCP, true
	case corev1.ProtocolUDP:
		return UDP, true
	case corev1.ProtocolSCTP:
		return SCTP, true
	}
	return 0, false
}

// faults reads the fields that several kinds share, and collects what is wrong
// with them. A result is good only if reading it added no fault.
type faults struct {
	list field.ErrorList
	// stored marks an object that an API server has accepted, perhaps an older one
	// that validates less. In any other, a value that can match nothing is a mistake.
	stored bool
	// unknown has the paths of the fields that decoding dropped, until allKnown takes them.
	unknown []string
}

func (f *faults) add(errs ...*field.Error) { f.list = append(f.list, errs...) }

// clean runs read, and reports whether it added no fault.
func (f *faults) clean(read func()) bool {
	before := len(f.list)
	read()
	return len(f.list) == before
}

// allKnown reports whether no unknown field is left below path. Those that are become faults.
func (f *faults) allKnown(path *field.Path) bool {
	before := len(f.list)
	f.unknown = slices.DeleteFunc(f.unknown, func(unknown string) bool {
		name, below := strings.CutPrefix(unknown, path.String()+".")
		if below {
			f.add(field.Forbidden(path.Child(name), "this version of Latch does not know the field"))
		}
		return below
	})
	return len(f.list) == before
}

// exactlyOne checks a union, given which of the fields called names are set.
func (f *faults) exactlyOne(path *field.Path, names string, set ...bool) bool {
	first := slices.Index(set, true)
	switch {
	case first < 0:
		f.add(field.Required(path, "must have one of "+names))
	case slices.Contains(set[first+1:], true):
		f.add(field.Forbidden(path, "may have only one of "+names))
	default:
		return true
	}
	return false
}

func (f *faults) port(n int32, path *field.Path) uint16 {
	if !validPort(n) {
		f.add(field.Invalid(path, n, "must be from 1 to 65535"))
	}
	return uint16(n)
}

func (f *faults) prefix(text string, path *field.Path) netip.Prefix {
	prefix, ok := parsePrefix(text)
	if !ok {
		f.add(field.Invalid(path, text, "must be a network such as 10.0.0.0/8 or 2001:db8::/64"))
	}
	return prefix
}

var operators = map[metav1.LabelSelectorOperator]selection.Operator{
	metav1.LabelSelectorOpIn:           selection.In,
	metav1.LabelSelectorOpNotIn:        selection.NotIn,
	metav1.LabelSelectorOpExists:       selection.Exists,
	metav1.LabelSelectorOpDoesNotExist: selection.DoesNotExist,
}

// selector reads a label selector; nil selects everything. Old API servers
// stored expressions with values that no label can have. Those equal no label,
// and the rest of the selector applies. LabelSelectorAsSelector would fail on them.
func (f *faults) selector(in *metav1.LabelSelector, path *field.Path) labels.Selector {
	if in == nil || len(in.MatchLabels)+len(in.MatchExpressions) == 0 {
		return labels.Everything()
	}
	options := metavalidation.LabelSelectorValidationOptions{AllowInvalidLabelValueInSelector: f.stored}
	if errs := metavalidation.ValidateLabelSelector(in, options, path); len(errs) > 0 {
		f.add(errs...)
		return labels.Nothing()
	}
	var all []labels.Requirement
	require := func(key string, op selection.Operator, values []string) {
		// An error that comes with a requirement is only about a value, and the requirement works.
		r, err := labels.NewRequirement(key, op, values)
		if r == nil {
			f.add(field.InternalError(path, err))
			return
		}
		all = append(all, *r)
	}
	for _, key := range slices.Sorted(maps.Keys(in.MatchLabels)) {
		require(key, selection.Equals, []string{in.MatchLabels[key]})
	}
	for _, e := range in.MatchExpressions {
		require(e.Key, operators[e.Operator], slices.Clone(e.Values))
	}
	return labels.NewSelector().Add(all...)
}
