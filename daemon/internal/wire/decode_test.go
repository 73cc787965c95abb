package wire

import (
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

func TestAModelWithSomeServicesDoesNotPassForOneWithAll(t *testing.T) {
	for _, all := range []bool{false, true} {
		s, key := model.NewState(), model.Key{Namespace: "shop", Name: "db"}
		s.AllServices = all
		s.Apply(model.Update{Services: map[model.Key]*model.Service{key: {Key: key}}})
		if got := must.Get(State(Model(s))); got.AllServices != all || got.Service(key) == nil {
			t.Errorf("sent with AllServices %t, it has %t and the Service %v", all, got.AllServices, got.Service(key))
		}
	}
}
