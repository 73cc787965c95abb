package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

// factorWords complete "it depends on".
var factorWords = map[string]string{
	adminv1.FactorSender:           "which pod sends",
	adminv1.FactorSenderPlacement:  "where the sender runs",
	adminv1.FactorNode:             "which node it reaches",
	adminv1.FactorBackend:          "the backend",
	adminv1.FactorBackendPlacement: "where the backend runs",
	adminv1.FactorReceiver:         "which pod receives",
	adminv1.FactorAddress:          "which address is dialed",
	adminv1.FactorAssumedAddress:   "the name's address",
}

func (p *printer) explanation(resp *adminv1.ExplainResponse) {
	p.linef("%s", headline(resp))
	toBackend := func(c *adminv1.Choice) bool { return c.Factor == adminv1.FactorBackend }
	if len(resp.Paths) == 1 && !slices.ContainsFunc(resp.Paths[0].Choices, toBackend) {
		p.sides("  ", resp.Paths[0])
	} else {
		p.paths(resp)
	}
	if resp.AuditVerdict != "" {
		p.linef("  audit: the verdict becomes %s once the policies in audit mode are enforced", resp.AuditVerdict)
	}
	for _, note := range resp.Notes {
		p.linef("  note: %s", note)
	}
	p.fixes(resp)
}

// fixes prints its policies without indentation, so that they can be pasted.
func (p *printer) fixes(resp *adminv1.ExplainResponse) {
	const most = 4
	var printed []string
	for _, path := range resp.Paths {
		for _, fix := range []*adminv1.Fix{path.Egress.GetFix(), path.Ingress.GetFix()} {
			key := fix.GetPolicy() + fix.GetNote()
			if fix == nil || len(printed) == most || slices.Contains(printed, key) {
				continue
			}
			printed = append(printed, key)
			if fix.Policy == "" {
				p.linef("# To allow it: %s.", fix.Note)
				continue
			}
			p.linef("---")
			p.linef("# To allow it, apply this in namespace %s%s.", fix.Namespace, pick(fix.Note != "", "; "+fix.Note, ""))
			p.lines(fix.Policy)
		}
	}
}

func headline(resp *adminv1.ExplainResponse) string {
	to := receiver(resp.To, resp.Protocol)
	if t := resp.Target; t != nil {
		to = t.Name
		if t.Service != "" && t.Name != "service:"+t.Service {
			to += " (service:" + t.Service + ")"
		}
		to += " " + cmp.Or(t.PortName, portText(t.Port, resp.Protocol))
	}
	line := fmt.Sprintf("%s %s -> %s", resp.Verdict, addressed(resp.From), to)
	switch {
	case resp.Obstacle != "":
		return line + ": " + resp.Obstacle
	case len(resp.DependsOn) == 0:
		return line
	}
	var factors []string
	for _, factor := range resp.DependsOn {
		factors = append(factors, cmp.Or(factorWords[factor], factor))
	}
	allowed := slices.DeleteFunc(slices.Clone(resp.Paths), func(p *adminv1.Path) bool { return p.Verdict != adminv1.VerdictAllow })
	return fmt.Sprintf("%s: it depends on %s; only some paths are allowed (%d of %d)", line, strings.Join(factors, ", and on "), len(allowed), len(resp.Paths))
}

func addressed(party *adminv1.Party) string {
	if party.GetKind() == adminv1.KindExternal || party.GetAddress() == "" {
		return cmp.Or(partyName(party), "its address")
	}
	return fmt.Sprintf("%s (%s)", partyName(party), party.Address)
}

func portText(port uint32, protocol string) string {
	if port == 0 {
		return "protocol " + protocol
	}
	return fmt.Sprintf("%d/%s", port, protocol)
}

func receiver(party *adminv1.Party, protocol string) string {
	return addressed(party) + " " + portText(party.GetPort(), protocol)
}

// paths explains the first of each set of paths that are decided alike, and names a few of the rest.
func (p *printer) paths(resp *adminv1.ExplainResponse) {
	const mostNamed = 4
	var order []string
	alike := map[string][]*adminv1.Path{}
	for _, path := range resp.Paths {
		key := reasons(adminv1.DirectionEgress, path.Egress) + reasons(adminv1.DirectionIngress, path.Ingress)
		if alike[key] == nil {
			order = append(order, key)
		}
		alike[key] = append(alike[key], path)
	}
	for _, key := range order {
		first, rest := alike[key][0], alike[key][1:]
		p.linef("  %s %s", first.Verdict, pathName(first, resp.DependsOn))
		p.sides("    ", first)
		for _, path := range rest[:min(len(rest), mostNamed)] {
			p.linef("  %s %s, for the same reasons", path.Verdict, pathName(path, resp.DependsOn))
		}
		if len(rest) > mostNamed {
			p.linef("  and %d more such paths, which -o json lists", len(rest)-mostNamed)
		}
	}
}

func reasons(direction string, side *adminv1.Side) string {
	mismatch := side.Kernel != nil && !side.Kernel.Agrees
	return fmt.Sprintln(side.Enforced.GetVerdict(), because(direction, side.Enforced), side.Audit.GetVerdict(), mismatch, side.Peer != nil)
}

func pathName(path *adminv1.Path, dependsOn []string) string {
	name := "to " + receiver(path.To, path.Protocol)
	for _, c := range path.Choices {
		switch {
		case c.Factor == adminv1.FactorBackend:
			name = strings.Replace(name, "to ", "to backend ", 1)
		case !slices.Contains(dependsOn, c.Factor):
		case c.Factor == adminv1.FactorSender:
			name += ", from " + c.Value
		case c.Factor == adminv1.FactorNode:
			name += ", through node " + c.Value
		case c.Factor == adminv1.FactorSenderPlacement:
			name += ", with the sender " + c.Value
		case c.Factor == adminv1.FactorBackendPlacement:
			name += ", with the backend " + c.Value
		case c.Factor == adminv1.FactorAssumedAddress:
			name = "to an address such as " + c.Value
		}
	}
	return name
}

func (p *printer) sides(indent string, path *adminv1.Path) {
	egress, ingress := "from "+partyName(path.From), "to "+cmp.Or(partyName(path.To), "its address")
	if peer := path.Egress.GetPeer(); peer != nil {
		egress += ", to " + receiver(peer, path.Protocol)
	}
	if peer := path.Ingress.GetPeer(); peer != nil {
		ingress += ", arriving from " + addressed(peer)
	}
	p.side(indent, adminv1.DirectionEgress, egress, path.Egress)
	p.side(indent, adminv1.DirectionIngress, ingress, path.Ingress)
}

func (p *printer) side(indent, direction, whose string, side *adminv1.Side) {
	if side.GetUnknown() != "" {
		p.linef("%s%s %s: unknown: %s", indent, direction, whose, side.Unknown)
	} else {
		p.decision(indent, direction+" "+whose, direction, side.GetEnforced())
	}
	if side.GetAudit() != nil {
		p.decision(indent+"  ", "after audit", direction, side.Audit)
	}
	switch k := side.GetKernel(); {
	case k == nil:
	case k.Agrees:
		p.linef("%s  the kernel of node %s agrees", indent, k.Node)
	default:
		p.linef("%s  MISMATCH: the kernel of node %s says %s; run verify", indent, k.Node, k.Verdict)
	}
}

func (p *printer) decision(indent, title, direction string, d *adminv1.Decision) {
	p.linef("%s%s: %s, %s", indent, title, d.GetVerdict(), because(direction, d))
	for _, passed := range d.GetPassed() {
		p.linef("%s  passed on by %s", indent, ruleName(direction, passed))
	}
	for _, near := range d.GetNearest() {
		var details []string
		for _, miss := range near.Misses {
			details = append(details, fmt.Sprintf("%s: %s", miss.Kind, miss.Detail))
		}
		p.linef("%s  %s misses on %s", indent, ruleName(direction, near.Rule), strings.Join(details, "; and on "))
	}
}
