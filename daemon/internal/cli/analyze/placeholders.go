package analyze

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// placeholderPorts gives each port name in the policies a number, for made-up pods to declare.
// The numbers are not adjacent, so that they never print as a range.
func placeholderPorts(policies []*model.Policy) (ports []model.NamedPort) {
	var taken Ports
	for at := range rulesOf(policies...) {
		for _, p := range at.rule().Ports {
			if p.Name != "" {
				ports = appendNew(ports, model.NamedPort{Name: p.Name, Protocol: cmp.Or(p.Protocol, model.TCP)})
			} else if p.Last-p.First < math.MaxUint16/2 {
				// Avoiding a wider range could leave no number.
				taken = taken.union(portRange(p.Protocol, p.First, p.Last))
			}
		}
	}
	next := uint16(math.MaxUint16)
	for i := range ports {
		for next > math.MaxUint16/2 && taken.Contains(ports[i].Protocol, next) {
			next -= 2
		}
		ports[i].Port = next
		next -= 2
	}
	return ports
}

// portsLike returns the placeholders, with the real number for each name that one of the pods declares.
func portsLike(pods []*model.Pod, placeholders []model.NamedPort) []model.NamedPort {
	ports := slices.Clone(placeholders)
	for _, pod := range slices.SortedFunc(slices.Values(pods), func(a, b *model.Pod) int { return model.Key.Compare(b.Key, a.Key) }) {
		for _, declared := range pod.Ports {
			if i := slices.IndexFunc(ports, func(p model.NamedPort) bool { return p.Name == declared.Name && p.Protocol == declared.Protocol }); i >= 0 {
				ports[i] = declared
			}
		}
	}
	return ports
}

// placeholderNotes explains the placeholders that show in the text of ports.
func placeholderNotes(ports Ports, placeholders []model.NamedPort) (notes []string) {
	for _, p := range placeholders {
		if ports.Contains(p.Protocol, p.Port) != ports.Contains(p.Protocol, p.Port-1) {
			notes = append(notes, fmt.Sprintf("on a pod in parentheses, %d/%s stands for the port named %s, whose number is unknown", p.Port, p.Protocol, p.Name))
		}
	}
	return notes
}
