package endpoint

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
)

const (
	tooLarge = "its namespace's rules need more rows or work than latchd's --max-rows leaves room for; it isolates its pods and allows nothing until it is changed"
	crowded  = "its pods have too many identities; no selector accepts the further ones, and any that might deny them does"
	unlisted = "no selector accepts those that do not fit, and any that might deny them does; raise --max-addresses"
	listed   = 20
)

var stripped = map[compile.Strip]string{
	compile.Unaudited: "audited cluster policies are left out for its pods",
	compile.Closed:    "cluster policies accept nothing for its pods, and those that can deny or pass deny everything",
}

// reportLimits tells the operator and the tenant of what does not fit.
func (m *Manager) reportLimits() {
	var errs []error
	if short := m.compiler.Unlisted(); short != nil {
		errs = append(errs, fmt.Errorf("map addresses is full, and lacks some of %s: %s", someOf(short), unlisted))
	}
	for _, namespace := range m.compiler.Crowded() {
		errs = append(errs, fmt.Errorf("namespace %s: %s", namespace, crowded))
	}
	blinded, strips := m.compiler.Blinded(), m.compiler.Stripped()
	for _, namespace := range slices.Sorted(maps.Keys(blinded)) {
		errs = append(errs, fmt.Errorf("namespace %s: selectors of %s split its pods into too many identities, and so select none of them", namespace, someOf(blinded[namespace])))
	}
	for _, namespace := range slices.Sorted(maps.Keys(strips)) {
		errs = append(errs, fmt.Errorf("namespace %s: for lack of room under --max-rows, %s", namespace, stripped[strips[namespace]]))
	}
	refused, reported := m.compiler.Refused(), m.refused
	m.refused = map[*model.Policy]bool{}
	for i, key := range refused {
		policy := m.state.Policy(key)
		if m.refused[policy] = true; !reported[policy] {
			m.source.Record(policy.Warning(tooLarge))
		}
		if i < listed {
			errs = append(errs, fmt.Errorf("NetworkPolicy %s: %s", key, tooLarge))
		}
	}
	if len(refused) > listed {
		errs = append(errs, fmt.Errorf("and so for %d more", len(refused)-listed))
	}
	m.note("limits", errors.Join(errs...))
}

func someOf(names []string) string {
	if len(names) > listed {
		return fmt.Sprintf("%s and %d more", someOf(names[:listed]), len(names)-listed)
	}
	return strings.Join(names, ", ")
}
