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

// DenyLabel on a Namespace says whether what its pods' policies deny is dropped, or also answered with a refusal.
const (
	DenyLabel  = "latch-deny"
	DenyDrop   = "drop"
	DenyReject = "reject"
)

// DenyAction returns what the namespace's label asks for, or else the default.
func (ns *Namespace) DenyAction(byDefault string) string {
	if value := strings.ToLower(ns.Labels[DenyLabel]); value == DenyDrop || value == DenyReject {
		return value
	}
	return byDefault
}

// LabelProblem describes the values of ModeLabel and DenyLabel that mean nothing, or is empty.
func (ns *Namespace) LabelProblem() string {
	problem := ModeProblem(ns.Labels)
	if value, labelled := ns.Labels[DenyLabel]; labelled && ns.DenyAction("") == "" {
		problem += fmt.Sprintf("; the label %s has the value %q, and so no effect; write %q or %q", DenyLabel, value, DenyReject, DenyDrop)
	}
	return strings.TrimPrefix(problem, "; ")
}
