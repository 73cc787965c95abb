package analyze

import (
	"crypto/sha256"
	_ "embed" // for the page's parts
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/daemon/internal/traffic"
	"github.com/latch-policy/latch/internal/printable"
)

var (
	//go:embed page/page.html
	pageHTML string
	//go:embed page/page.css
	pageStyle string
	//go:embed page/page.js
	pageScript string
)

// maxPeriods is how many reports' periods the page states.
const maxPeriods = 10

// pageData is what the script reads. Cells and sides are few, so it refers to them by index.
type pageData struct {
	Ends    []pageEnd     `json:"ends"`
	Traffic []pageTraffic `json:"traffic"`
	Notes   []string      `json:"notes"`
	// Grid is indexed by sender, then receiver. It holds -1 where there is no cell.
	Grid  [][]int          `json:"grid"`
	Cells []pageCell       `json:"cells"`
	Sides [][]pageDecision `json:"sides"`

	cellIndex map[cellKey]int
	sideIndex map[*side]int
}

// cellKey identifies a cell that has one case.
type cellKey struct {
	sides   sides
	backend *backend
}

type pageCell struct {
	// Kind is "allowed", "partial", "default" if no rule matched, "denied", or "forbidden" by a rule.
	Kind  string     `json:"kind"`
	Ports string     `json:"ports"`
	Cases []pageCase `json:"cases"`
}

type pageCase struct {
	Example string `json:"example,omitempty"`
	Ports   string `json:"ports"`
	Egress  int    `json:"egress"`
	Ingress int    `json:"ingress"`
}

type pageDecision struct {
	Allowed bool   `json:"allowed"`
	Ports   string `json:"ports"`
	Because string `json:"because"`
	// Rule spells the deciding rule out, as terms and their values.
	Rule [][2]string `json:"rule,omitempty"`
	// Removal is the patch that takes away a rule which allows.
	Removal string `json:"removal,omitempty"`
}

// WritePage writes the matrix as one HTML page that needs, and may load, nothing else.
func (m *Matrix) WritePage(w io.Writer) error {
	data := &pageData{Ends: m.pageEnds(m.opts.Observed), Notes: slices.Clone(m.Notes), cellIndex: map[cellKey]int{}, sideIndex: map[*side]int{}}
	var unplaced int
	data.Traffic, unplaced = m.pageTraffic(m.opts.Observed)
	if unplaced > 0 {
		data.Notes = append(data.Notes, fmt.Sprintf("%d reported connections are not shown, since a workload has no pod now; `kubectl latch traffic` lists them", unplaced))
	}
	for _, o := range m.opts.Observed {
		if gaps := traffic.Gaps(o.Coverage); len(m.opts.Observed) <= maxPeriods || gaps != nil {
			data.Notes = append(data.Notes, strings.Join(append([]string{"the traffic of " + o.Namespace + " is that of " + traffic.PeriodText(o.Coverage)}, gaps...), "; "))
		}
	}
	for _, from := range m.Ends {
		indexes := slices.Repeat([]int{-1}, len(m.Ends))
		for i, to := range m.Ends {
			if m.opts.covers(from.Namespace) || m.opts.covers(to.Namespace) {
				indexes[i] = data.cell(m.evaluator.cell(from, to))
			}
		}
		data.Grid = append(data.Grid, indexes)
	}
	// Marshal escapes < and >, so no name can end the element that holds the data.
	encoded, err := json.Marshal(data)
	if err != nil {
		return err
	}
	digest := sha256.Sum256([]byte(pageScript))
	_, err = strings.NewReplacer(
		"{{digest}}", base64.StdEncoding.EncodeToString(digest[:]), "{{style}}", pageStyle, "{{script}}", pageScript, "{{data}}", string(printable.JSON(encoded)),
	).WriteString(w, pageHTML)
	return err
}

func (d *pageData) cell(c cell) int {
	if len(c.cases) == 0 {
		return -1
	}
	key := cellKey{c.cases[0].sides, c.cases[0].backend}
	if i, known := d.cellIndex[key]; known && len(c.cases) == 1 {
		return i
	}
	made := pageCell{Kind: c.kind(), Ports: c.ports.String()}
	for _, one := range c.cases {
		pc := pageCase{Ports: one.ports.String(), Egress: d.side(one.sides[model.Egress]), Ingress: d.side(one.sides[model.Ingress])}
		if one.backend != nil {
			pc.Example = "the backend " + one.backend.String()
		} else if len(c.cases) > 1 {
			pc.Example = one.example[0].String() + " → " + one.example[1].String()
		}
		made.Cases = append(made.Cases, pc)
	}
	if len(c.cases) == 1 {
		d.cellIndex[key] = len(d.Cells)
	}
	d.Cells = append(d.Cells, made)
	return len(d.Cells) - 1
}

func (c cell) kind() string {
	byRule := func(allowed bool) bool {
		return slices.ContainsFunc(c.cases, func(one cellCase) bool {
			return slices.ContainsFunc(slices.Concat(one.sides[0].decisions, one.sides[1].decisions), func(r portDecision) bool {
				return r.Reason == policy.ByRule && r.Allowed == allowed && (!allowed || len(r.ports.intersect(one.backend.targets(one.ports))) > 0)
			})
		})
	}
	switch {
	case len(c.ports) == 0 && byRule(false):
		return "forbidden"
	case len(c.ports) == 0:
		return "denied"
	case len(c.partial) > 0:
		return "partial"
	case byRule(true):
		return "allowed"
	default:
		return "default"
	}
}

func (d *pageData) side(s *side) int {
	if i, known := d.sideIndex[s]; known {
		return i
	}
	var byRule, rest []pageDecision
	for _, r := range s.decisions {
		made := pageDecision{Allowed: r.Allowed, Ports: r.ports.String(), Because: r.because()}
		if r.Reason == policy.ByRule {
			made.Rule = spellOut(r.at())
			if r.Allowed {
				made.Removal = removal(r.at())
			}
			byRule = append(byRule, made)
		} else {
			rest = append(rest, made)
		}
	}
	d.sideIndex[s], d.Sides = len(d.Sides), append(d.Sides, append(byRule, rest...))
	return d.sideIndex[s]
}

func removal(at ruleAt) string {
	p, where := at.policy, ""
	if p.Namespace != "" {
		where = " -n " + p.Namespace
	}
	return fmt.Sprintf("# kubectl%s patch %s %s --type json --patch-file FILE\n- op: remove\n  path: /spec/%s/%d", where, strings.ToLower(p.Kind), p.Name, at.dir, at.index)
}

func spellOut(at ruleAt) [][2]string {
	rule, towards := at.rule(), policy.PeersField(at.dir)
	lines := [][2]string{{"selects", podsText(&at.policy.Subject)}}
	if rule.AnyPeer {
		lines = append(lines, [2]string{towards, "anywhere"})
	}
	for _, peer := range rule.Peers {
		lines = append(lines, [2]string{towards, peerText(peer)})
	}
	var ports []string
	if rule.AnyPort {
		ports = []string{"all"}
	}
	for _, port := range rule.Ports {
		ports = append(ports, policy.PortText(port))
	}
	return append(lines, [2]string{"ports", strings.Join(ports, ", ")})
}
