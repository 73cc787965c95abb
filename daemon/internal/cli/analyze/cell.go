package analyze

import "slices"

// cell is the answer for two ends in one state.
type cell struct {
	// ports are open between some of their members, and partial ones not between all.
	ports, partial Ports
	cases          []cellCase
}

// cellCase is one way in which members are evaluated. Most cells have just one.
type cellCase struct {
	example [2]*member
	sides   sides
	// backend is set if the receiver is a Service, and ports are then the Service's.
	backend *backend
	ports   Ports
}

// denied returns the ports that can be dialled and are not open.
func (c cellCase) denied() Ports { return c.backend.dialled(allPorts).minus(c.ports) }

// cell has no cases for ends that cannot connect.
func (e *evaluator) cell(from, to *End) cell {
	var cases []cellCase
	for _, sender := range from.members {
		cases = e.appendCases(cases, from, sender, to)
	}
	return newCell(cases)
}

// appendCases adds the ways in which one member of from can connect to another end.
func (e *evaluator) appendCases(cases []cellCase, from *End, sender *member, to *End) []cellCase {
	add := func(receiver *member, b *backend) {
		if !from.sends() || !from.connects(sender, receiver) {
			return
		}
		pair := [2]*member{sender, receiver}
		both, ports := e.between(pair)
		if both != (sides{}) && !slices.ContainsFunc(cases, func(c cellCase) bool { return c.sides == both && c.backend == b }) {
			cases = append(cases, cellCase{pair, both, b, b.dialled(ports)})
		}
	}
	for _, receiver := range to.members {
		add(receiver, nil)
	}
	for _, b := range to.backends[e.cluster] {
		add(b.member, b)
	}
	return cases
}

func newCell(cases []cellCase) cell {
	if len(cases) == 1 {
		return cell{ports: cases[0].ports, cases: cases}
	}
	c := cell{cases: cases}
	var denied Ports
	for _, one := range cases {
		c.ports, denied = c.ports.union(one.ports), denied.union(one.denied())
	}
	c.partial = c.ports.intersect(denied)
	return c
}

// everywhere returns the ports that are open between all members.
func (c cell) everywhere() Ports { return c.ports.minus(c.partial) }
