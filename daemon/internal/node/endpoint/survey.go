package endpoint

import (
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// Survey returns the sandboxes that a daemon would adopt if it started now, and attaches
// nothing. Of the Node, it needs only Config, Datapath, Health and Log.
func (n *Node) Survey(state *model.State) (found []*reconcile.Sandbox, _ error) {
	veths, err := podnet.ListVeths()
	if err != nil {
		return nil, err
	}
	adoptions, err := (&adopter{Node: n}).search(&reconcile.Snapshot{Model: state}, veths)
	for _, a := range adoptions {
		found = append(found, a.sandbox)
	}
	return found, err
}
