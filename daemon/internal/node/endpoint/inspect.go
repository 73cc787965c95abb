package endpoint

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Ready returns nil once ADD can be served, and until then the reason.
func (m *Manager) Ready() error {
	select {
	case <-m.ready:
		return nil
	default:
	}
	if status := m.source.Status(); !status.Synced {
		return fmt.Errorf("%w: waiting for %s", ErrNotReady, strings.Join(append([]string{status.Name}, status.Problems...), ": "))
	}
	return fmt.Errorf("%w: %s", ErrNotReady, strings.Join(append([]string{"setting up the kernel"}, m.Status().Problems...), ": "))
}

// Started is closed once Ready returns nil.
func (m *Manager) Started() <-chan struct{} { return m.ready }

// Status is the manager's health.
type Status struct {
	Endpoints int
	// Adopted and Repairs count since the daemon started.
	Adopted, Repairs uint64
	// Problems are the jobs that failed when last tried.
	Problems []string
}

// Status returns the manager's health.
func (m *Manager) Status() Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	status := Status{Endpoints: len(m.records) - len(m.learning), Adopted: m.adopted, Repairs: m.repairs}
	for _, job := range slices.Sorted(maps.Keys(m.problems)) {
		status.Problems = append(status.Problems, job+": "+m.problems[job].Error())
	}
	return status
}

// Endpoint is a guarded sandbox.
type Endpoint struct {
	Pod *model.Pod
	// ContainerID is empty if the sandbox was adopted.
	ContainerID string
	Adopted     bool
	Addrs       []netip.Addr
	// Interfaces are the node's ends of its veths. The first one's index keys its flows.
	Interfaces []Interface
}

// Interface is the node's end of a veth.
type Interface struct {
	Index int
	Name  string
	Addrs []netip.Addr
}

// Endpoints returns the guarded sandboxes, by pod.
func (m *Manager) Endpoints() []Endpoint {
	records := m.snapshot()
	m.mu.Lock()
	defer m.mu.Unlock()
	var endpoints []Endpoint
	for _, r := range records {
		if !m.learning[r.ID] {
			endpoints = append(endpoints, m.describe(r))
		}
	}
	return endpoints
}

// EndpointAt returns the newest sandbox that has an address.
func (m *Manager) EndpointAt(addr netip.Addr) (Endpoint, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var newest *record
	for _, r := range m.records {
		has := slices.ContainsFunc(r.Veths, func(v veth) bool { return slices.Contains(v.Addrs, addr) })
		if has && (newest == nil || r.Since.After(newest.Since)) {
			newest = r
		}
	}
	if newest == nil {
		return Endpoint{}, false
	}
	return m.describe(newest), true
}

func (m *Manager) describe(r *record) Endpoint {
	e := Endpoint{Pod: m.podOf(r), Adopted: r.Adopted, Addrs: r.addrs()}
	if !r.Adopted {
		e.ContainerID = r.ID
	}
	for _, v := range r.Veths {
		e.Interfaces = append(e.Interfaces, Interface{v.Index, v.Name, v.Addrs})
	}
	return e
}

// View calls f with the model, which stands still meanwhile. So does every
// ADD: f must be quick, and must not call the manager.
func (m *Manager) View(f func(*model.State)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f(m.state)
}

// Rule names what made a decision that the kernel has reported.
func (m *Manager) Rule(set tables.RuleSet, decision tables.Decision) (compile.Origin, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.compiler.Origin(set, decision)
}

// Verify returns how the kernel differs from what it should hold. It changes nothing.
func (m *Manager) Verify() (differences []string, _ error) {
	if err := m.Ready(); err != nil {
		return nil, err
	}
	m.hooks.Lock()
	for _, r := range m.snapshot() {
		for _, err := range m.unhooked(r) {
			differences = append(differences, err.Error())
		}
	}
	m.hooks.Unlock()
	if m.looksRight() {
		return differences, nil
	}
	m.mu.Lock()
	have, err := m.datapath.Read()
	want := m.interfaces(m.compiler.Tables())
	m.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return append(differences, compare(have, want)...), nil
}

// looksRight reads the kernel without holding up ADD, and so passes over the
// entries that change meanwhile. If it says no, that may be its own mistake.
func (m *Manager) looksRight() bool {
	wanted := func() tables.Tables {
		m.mu.Lock()
		defer m.mu.Unlock()
		return m.interfaces(m.compiler.Tables())
	}
	before := wanted()
	have, err := m.datapath.Read()
	if err != nil {
		return false
	}
	suspects := compare(have, before)
	slices.Sort(suspects)
	return len(suspects) == 0 || !slices.ContainsFunc(compare(have, wanted()), func(line string) bool {
		_, both := slices.BinarySearch(suspects, line)
		return both
	})
}

func compare(have, want tables.Tables) []string {
	return slices.Concat(
		differing("addresses", have.Addresses, want.Addresses),
		differing("endpoints", have.Endpoints, want.Endpoints),
		differing("locals", have.Locals, want.Locals),
		differing("names", have.Names, want.Names),
		differing("nets", have.Nets, want.Nets),
		differing("peers", have.Peers, want.Peers),
		differing("ports", have.Ports, want.Ports),
	)
}

func differing[K, V comparable](name string, have, want map[K]V) (lines []string) {
	for key := range tables.DiffMap(have, want) {
		cause := "has the wrong value"
		if _, there := have[key]; !there {
			cause = "is missing"
		} else if _, wanted := want[key]; !wanted {
			cause = "should not be there"
		}
		lines = append(lines, fmt.Sprintf("map %s: entry %+v %s", name, key, cause))
	}
	slices.Sort(lines)
	return lines
}
