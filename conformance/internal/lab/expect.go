package lab

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
)

// Expectation says what should become of new connections from one host to
// another, on each of some ports and over every family that both have.
type Expectation struct {
	From, To *Host
	Ports    []Port
	Want     Outcome
	// Addrs are dialled in place of To's own, if set.
	Addrs []netip.Addr
	// DialPort is dialled in place of each port's number, if set.
	DialPort uint16
	// NoRetry forbids TCP to send its SYN twice.
	NoRetry bool
}

// Allow expects an answer. The servers are started as needed.
func Allow(from, to Peer, ports ...Port) Expectation {
	return Expectation{From: from.host(), To: to.host(), Ports: ports, Want: Allowed}
}

// Deny expects silence, and that no packet of the attempt reaches the other host.
func Deny(from, to Peer, ports ...Port) Expectation {
	return Expectation{From: from.host(), To: to.host(), Ports: ports, Want: Dropped}
}

// Refuse expects a reset or an ICMP error. It starts no server.
func Refuse(from, to Peer, ports ...Port) Expectation {
	return Expectation{From: from.host(), To: to.host(), Ports: ports, Want: Refused}
}

// Via dials addresses, such as a Service's, that lead to the host. Port 0 keeps the port.
func (e Expectation) Via(port uint16, addrs ...netip.Addr) Expectation {
	e.DialPort, e.Addrs = port, addrs
	return e
}

// FirstTime expects an allowed connection to need no retry.
func (e Expectation) FirstTime() Expectation {
	e.NoRetry = true
	return e
}

// Over keeps to one family.
func (e Expectation) Over(f Family) Expectation { return e.Via(e.DialPort, e.To.Addr(f)) }

// Expect tries all the expectations at once, and reports each that is not met.
func Expect(t T, expectations ...Expectation) {
	t.Helper()
	if err := Verify(expectations...); err != nil {
		t.Errorf("%v", err)
	}
}

// Verify is Expect with an error, for Eventually and for other goroutines.
func Verify(expectations ...Expectation) error {
	type attempt struct {
		Expectation
		witness *Witness
	}
	type watch struct {
		host     *Host
		family   Family
		protocol string
	}
	var attempts []attempt
	var probes []Probe
	witnesses := map[watch]*Witness{}
	defer func() {
		for _, w := range witnesses {
			w.Close()
		}
	}()
	for _, e := range expectations {
		some, err := e.prepare()
		if err != nil {
			return err
		}
		for _, p := range some {
			key := watch{e.To, FamilyOf(p.To), p.Port.Protocol}
			if e.Want == Dropped && witnesses[key] == nil {
				w, err := e.To.Witness(key.family, p.Port)
				if err != nil {
					return err
				}
				witnesses[key] = w
			}
			probes, attempts = append(probes, p), append(attempts, attempt{e, witnesses[key]})
		}
	}

	var errs []error
	for i, r := range RunAll(probes...) {
		switch a := attempts[i]; {
		case r.Outcome != a.Want:
			errs = append(errs, fmt.Errorf("%s (%s): %s, want %s (error: %w)", probes[i], a.To.Name, r.Outcome, a.Want, cmp.Or(r.Err, errNone)))
		case a.NoRetry && r.Retransmits > 0:
			errs = append(errs, fmt.Errorf("%s (%s): allowed, but after %d retransmissions", probes[i], a.To.Name, r.Retransmits))
		case a.Want == Dropped && a.witness.Saw(r.SourcePort):
			errs = append(errs, fmt.Errorf("%s (%s): no answer came, but the packet arrived", probes[i], a.To.Name))
		}
	}
	return errors.Join(errs...)
}

var errNone = errors.New("none")

// prepare starts the servers and returns the probes.
func (e Expectation) prepare() ([]Probe, error) {
	addrs := e.Addrs
	if addrs == nil {
		addrs = e.To.Addrs
	}
	var probes []Probe
	for _, port := range e.Ports {
		if e.Want != Refused {
			if _, err := e.To.Listen(port); err != nil {
				return nil, err
			}
		}
		port.Number = cmp.Or(e.DialPort, port.Number)
		for _, addr := range addrs {
			if !addr.IsValid() || !e.From.Addr(FamilyOf(addr)).IsValid() {
				continue
			}
			p := Probe{From: e.From, To: addr, Port: port}
			if e.Want == Dropped {
				p.Wait, p.handshakeOnly = Silence(), true
			}
			probes = append(probes, p)
		}
	}
	if probes == nil {
		return nil, fmt.Errorf("%s -> %s: no port, or no family in common", e.From.Name, e.To.Name)
	}
	return probes, nil
}
