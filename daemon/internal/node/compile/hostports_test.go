package compile

import (
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

func TestHostPortsPastTheLimitAreReportedAndReturn(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 1000, defaultRoom)
	start(s, pod("guests", 0, nil))
	listening := func(n int, node string, ports int) *model.Pod {
		p := pod("vault", n, nil)
		p.Node = node
		for i := range ports {
			port := uint16(1 + i)
			forward := model.HostPort{NodeSocket: model.NodeSocket{Protocol: model.TCP, Port: port}, ContainerPort: port}
			p.SetExtras(model.Extras{HostPorts: append(p.Extras().HostPorts, forward)})
		}
		return p
	}
	expect := func(when string, ports, denials, problems int) {
		t.Helper()
		c.Update(s)
		if r, all := c.Result(), c.Result().Tables(); len(all.HostPorts) != ports || len(all.Denials) != denials || len(r.Problems) != problems {
			t.Errorf("%s: %d hostPorts, %d denials and the problems %q", when, len(all.HostPorts), len(all.Denials), r.Problems)
		}
	}
	greedy := listening(1, "one", tables.MaxHostPorts)
	addPods(s, greedy)
	expect("without a rule", 0, 0, 0)

	deny := fromPods(nil)
	deny.Action = model.Deny
	p := &model.Policy{
		Kind: model.KindClusterPolicy, Key: model.Key{Name: "closed"}, Subject: model.PodSelector{Namespaces: labels.Everything(), Pods: labels.Everything()},
		Sides: [2]model.Side{model.Ingress: {Rules: []model.Rule{deny}}},
	}
	s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{p.ObjectID(): p}})
	expect("at the limit", tables.MaxHostPorts, 1, 0)
	addPods(s, listening(2, "two", 1))
	expect("past it", tables.MaxHostPorts, 1, 1)
	s.Apply(model.Update{Pods: map[model.Key]*model.Pod{greedy.Key: nil}})
	expect("with room again", 1, 1, 0)
}
