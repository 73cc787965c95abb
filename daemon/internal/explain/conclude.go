package explain

import (
	"cmp"
	"slices"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// Conclude derives a response's verdicts from its paths' sides. A connection is
// allowed only if every path is. The first path that is denied, or else the first, gives the reasons.
func Conclude(resp *adminv1.ExplainResponse) {
	allowed, audited := resp.Obstacle == "", resp.Obstacle == ""
	for _, p := range resp.Paths {
		p.Verdict = wire.Verdict(allows(p.Egress.Enforced) && allows(p.Ingress.Enforced))
		if p.Verdict == adminv1.VerdictDeny && !denies(p.Egress.Enforced) && !denies(p.Ingress.Enforced) {
			p.Verdict = adminv1.VerdictUnknown
		}
		allowed = allowed && p.Verdict == adminv1.VerdictAllow
		audited = audited && allows(cmp.Or(p.Egress.Audit, p.Egress.Enforced)) && allows(cmp.Or(p.Ingress.Audit, p.Ingress.Enforced))
	}
	resp.Verdict, resp.AuditVerdict, resp.DependsOn = wire.Verdict(allowed), "", dependsOn(resp.Paths)
	denied := func(p *adminv1.Path) bool { return p.Verdict == adminv1.VerdictDeny }
	if !allowed && resp.Obstacle == "" && !slices.ContainsFunc(resp.Paths, denied) {
		resp.Verdict = adminv1.VerdictUnknown
	}
	if audited != allowed {
		resp.AuditVerdict = wire.Verdict(audited)
	}
	if len(resp.Paths) > 0 {
		p := resp.Paths[max(0, slices.IndexFunc(resp.Paths, denied))]
		resp.From, resp.To, resp.Protocol, resp.Egress, resp.Ingress = p.From, p.To, p.Protocol, p.Egress, p.Ingress
	}
}

func allows(d *adminv1.Decision) bool { return d.GetVerdict() == adminv1.VerdictAllow }

func denies(d *adminv1.Decision) bool { return d.GetVerdict() == adminv1.VerdictDeny }

var factors = []string{
	adminv1.FactorSender, adminv1.FactorSenderPlacement, adminv1.FactorNode, adminv1.FactorBackend,
	adminv1.FactorBackendPlacement, adminv1.FactorReceiver, adminv1.FactorAddress, adminv1.FactorAssumedAddress,
}

// dependsOn returns the factors of which one choice alone can change the verdict.
// If the verdicts differ and there is none, it returns those that vary.
func dependsOn(paths []*adminv1.Path) []string {
	var deciding, varying []string
	for _, factor := range factors {
		verdicts, values, decides := map[string]string{}, map[string]bool{}, false
		for _, p := range paths {
			others := ""
			for _, c := range p.Choices {
				if c.Factor == factor {
					values[c.Value] = true
				} else {
					others += c.Factor + "=" + c.Value + "\n"
				}
			}
			verdicts[others] = cmp.Or(verdicts[others], p.Verdict)
			decides = decides || verdicts[others] != p.Verdict
		}
		if len(values) > 1 {
			varying = append(varying, factor)
		}
		if len(values) > 1 && decides {
			deciding = append(deciding, factor)
		}
	}
	if deciding == nil && slices.ContainsFunc(paths, func(p *adminv1.Path) bool { return p.Verdict != paths[0].Verdict }) {
		return varying
	}
	return deciding
}
