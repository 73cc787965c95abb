package model

import (
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
)

// A policy or namespace labelled ModeLabel: ModeAudit is recorded, not enforced.
const (
	ModeLabel = "latch-mode"
	ModeAudit = "audit"
)

// IsAudit reports whether an object's labels ask for audit mode.
func IsAudit(l labels.Labels) bool { return strings.EqualFold(l.Get(ModeLabel), ModeAudit) }

// ModeProblem describes a value of ModeLabel that means nothing, or is empty.
func ModeProblem(l labels.Labels) string {
	value, labelled := l.Lookup(ModeLabel)
	if !labelled || IsAudit(l) {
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
	if value := strings.ToLower(ns.Labels.Get(DenyLabel)); value == DenyDrop || value == DenyReject {
		return value
	}
	return byDefault
}

// LabelProblem describes the values of ModeLabel and DenyLabel that mean nothing, or is empty.
func (ns *Namespace) LabelProblem() string {
	problem := ModeProblem(ns.Labels)
	if value, labelled := ns.Labels.Lookup(DenyLabel); labelled && ns.DenyAction("") == "" {
		problem += fmt.Sprintf("; the label %s has the value %q, and so no effect; write %q or %q", DenyLabel, value, DenyReject, DenyDrop)
	}
	return strings.TrimPrefix(problem, "; ")
}
