package traffic

import (
	"errors"
	"strings"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
)

// Disclosure is how much a namespace is told of a peer in another namespace. It is a flag's value.
type Disclosure string

// The levels, from most to least.
const (
	DiscloseWorkload  Disclosure = "workload"
	DiscloseNamespace Disclosure = "namespace"
	DiscloseNothing   Disclosure = "nothing"
)

func (d *Disclosure) String() string { return string(*d) }

// Type implements pflag.Value.
func (*Disclosure) Type() string { return "level" }

// Set implements pflag.Value.
func (d *Disclosure) Set(text string) error {
	*d = Disclosure(text)
	if *d != DiscloseWorkload && *d != DiscloseNamespace && *d != DiscloseNothing {
		return errors.New("want workload, namespace or nothing")
	}
	return nil
}

// For returns c as the readers of a namespace may see it.
func (d Disclosure) For(namespace string, c v1alpha1.Connection) v1alpha1.Connection {
	if c.From.Namespace != namespace {
		c.From, c.Egress, c.Service, c.Domain = d.peer(c.From), nil, "", ""
	}
	if c.To.Namespace != namespace {
		c.To = d.peer(c.To)
		switch {
		case c.Ingress == nil:
		case c.Ingress.Verdict.Stops():
			c.Ingress = &v1alpha1.Decision{Verdict: c.Ingress.Verdict}
		case c.Egress == nil: // its audit mode is the other namespace's affair
			c.Ingress, c.Verdict = &v1alpha1.Decision{Verdict: v1alpha1.VerdictAllow}, v1alpha1.VerdictAllow
		default:
			c.Ingress, c.Verdict = &v1alpha1.Decision{Verdict: v1alpha1.VerdictAllow}, c.Egress.Verdict
		}
	}
	if d != DiscloseWorkload {
		if !strings.HasPrefix(c.Service, namespace+"/") {
			c.Service = ""
		}
		if c.To.IsPod() && c.To.Namespace != namespace {
			c.Domain = ""
		}
	}
	return c
}

func (d Disclosure) peer(e v1alpha1.End) v1alpha1.End {
	switch {
	case !e.IsPod() || d == DiscloseWorkload:
		return e
	case d == DiscloseNamespace:
		return v1alpha1.End{Namespace: e.Namespace, Workload: v1alpha1.Any}
	}
	return anyPod
}
