package model

import (
	"fmt"
	"strings"
)

// A policy or namespace labelled ModeLabel: ModeAudit is recorded, not enforced.
const (
	ModeLabel = "latch-mode"
	ModeAudit = "audit"
)

// IsAudit reports whether an object's labels ask for audit mode.
func IsAudit(labels map[string]string) bool { return strings.EqualFold(labels[ModeLabel], ModeAudit) }

// ModeProblem describes a value of ModeLabel that means nothing, or is empty.
func ModeProblem(labels map[string]string) string {
	value, labelled := labels[ModeLabel]
	if !labelled || IsAudit(labels) {
		return ""
	}
	return fmt.Sprintf("the label %s has the value %q, so policy is enforced; write %q, or remove the label", ModeLabel, value, ModeAudit)
}
