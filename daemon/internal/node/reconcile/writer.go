package reconcile

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Names keeps the rows for addresses learned from DNS, which are keyed by egress rule set.
type Names interface {
	// Prepare adds rows for the rules that the next commit brings, beside those for the present ones.
	Prepare(next map[model.PodID]*compile.Domains)
	// Commit says that the rules last prepared are in force, and the others no more.
	Commit()
}

// writer compiles the model, and commits the result to the kernel.
type writer struct {
	datapath   *datapath.Datapath
	compiler   *compile.Compiler
	names      Names
	routing    []string // namespaces
	denyAction string

	interfaces tables.Tables // the Endpoints and Locals last compiled
	inSync     bool          // the kernel has exactly what was last compiled
}

// commit brings the kernel up to date. If it fails, the last good state stays in force.
func (w *writer) commit(state *model.State, sandboxes Sandboxes, sandboxesChanged bool) error {
	change := w.compiler.Update(state)
	compiled, before := w.compiler.Result(), w.interfaces
	reassigned := sandboxesChanged || w.compiler.Reassigned() || !w.inSync
	if reassigned {
		w.interfaces = w.interfaceTables(state, compiled, sandboxes)
		change.Endpoints = tables.DiffMap(before.Endpoints, w.interfaces.Endpoints)
		change.Locals = tables.DiffMap(before.Locals, w.interfaces.Locals)
		w.names.Prepare(domainsOf(compiled, sandboxes))
	}
	byAddress := reassigned && slices.ContainsFunc(sandboxes, (*Sandbox).ByAddress)
	if byAddress {
		w.datapath.SetByAddress(true)
	}
	err := w.write(change)
	w.inSync = err == nil
	if err != nil {
		return fmt.Errorf("the kernel still has the last good policy: %w", err)
	}
	if reassigned {
		w.datapath.SetByAddress(byAddress)
		w.names.Commit()
	}
	return nil
}

func (w *writer) write(change tables.Tables) error {
	if !w.inSync {
		return w.datapath.Replace(withInterfaces(w.compiler.Result().Tables(), w.interfaces))
	}
	if w.compiler.Tight() {
		if err := w.datapath.Vacate(change); err != nil {
			return err
		}
	}
	return w.datapath.Apply(change)
}

// endpointsChanged reports whether another program has edited the map that every packet's verdict starts from.
func (w *writer) endpointsChanged() bool {
	have, err := w.datapath.Endpoints()
	return err == nil && !maps.Equal(have, w.interfaces.Endpoints)
}

func domainsOf(compiled *compile.Result, sandboxes Sandboxes) map[model.PodID]*compile.Domains {
	domains := map[model.PodID]*compile.Domains{}
	for _, s := range sandboxes {
		if d := compiled.Pod(s.Pod.ID()).Domains; d != nil {
			domains[s.Pod.ID()] = d
		}
	}
	return domains
}

// interfaceTables returns the tables that depend on interfaces.
func (w *writer) interfaceTables(state *model.State, compiled *compile.Result, sandboxes Sandboxes) tables.Tables {
	t := tables.Tables{Endpoints: map[int]tables.Endpoint{}, Locals: map[netip.Addr]tables.Local{}}
	salt := compile.Salt(w.datapath.Salt())
	// Of two sandboxes with one address, the older is on its way out.
	holders := map[netip.Addr]*Sandbox{}
	for _, s := range sandboxes {
		owner := salt.Owner(s.Pod.ID())
		for _, i := range s.Interfaces {
			t.Endpoints[i.Index] = tables.Endpoint{
				RuleSets:  compiled.Pod(s.Pod.ID()).RuleSets,
				Owner:     owner,
				Pod:       s.Interfaces[0].Index,
				Bridge:    i.Bridge,
				Routes:    slices.Contains(w.routing, s.Pod.Namespace),
				Rejects:   state.Namespace(s.Pod.Namespace).DenyAction(w.denyAction) == model.DenyReject,
				Learning:  s.Phase == Learning,
				ByAddress: i.ByAddress(),
			}
			for _, addr := range i.Addrs {
				if holder := holders[addr]; holder == nil || s.Since.After(holder.Since) {
					holders[addr], t.Locals[addr] = s, tables.Local{Owner: owner, Ifindex: i.Index}
				}
			}
		}
	}
	return t
}
