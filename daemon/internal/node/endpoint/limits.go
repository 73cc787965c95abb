package endpoint

import (
	"errors"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// reportLimits tells the operator and the tenant of what does not fit.
func (m *Manager) reportLimits() {
	var errs []error
	for _, problem := range m.compiler.Result().Problems {
		errs = append(errs, errors.New(problem))
	}
	reported := m.refused
	m.refused = map[model.Event]bool{}
	for _, warning := range m.compiler.Result().Warnings {
		m.refused[warning] = true
		if !reported[warning] {
			m.source.Record(warning)
		}
	}
	m.note("limits", errors.Join(errs...))
}
