package chain

import (
	"cmp"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"

	"github.com/latch-policy/latch/internal/settings"
)

// unsupported are the plugins behind which every ADD would fail, with the reason.
var unsupported = map[string]string{
	"cilium-cni":  "forwards packets past netfilter, where Latch evaluates them",
	"host-device": noVeth,
	"ipvlan":      noVeth,
	"macvlan":     noVeth,
	"sriov":       noVeth,
	"vlan":        noVeth,
}

const noVeth = "gives pods an interface that is not a veth"

// owner is the kind of program that wrote a configuration file.
type owner int

const (
	primary owner = iota
	// multus and istio write a file that sorts first, from the one after it.
	multus
	istio
)

// plan is what one configuration file of another program needs.
type plan struct {
	source string
	owner  owner
	old    snapshot // of source
	text   []byte   // what source is to hold

	copy     string // the path of Latch's copy; empty for none
	copyText []byte
	dropIn   string // empty for none

	refusal error // why Latch stays out of this network
}

// plans covers the file that runtimes would load without Latch and, if that was
// made from later files, those too. An error comes with the plans before it.
// orphan is a copy that no file follows.
func (n Node) plans() (plans []plan, orphan string, err error) {
	// An entry that the plugin refuses would keep every pod from starting.
	if _, _, err := settings.Parse(newEntry(n.RunDir).text()); err != nil {
		return nil, "", fmt.Errorf("the run directory %q is not a valid runDir: %w", n.RunDir, err)
	}
	files, err := n.confFiles()
	if err != nil {
		return nil, "", err
	}
	for i, file := range files {
		// A copy keeps its name when the primary's file goes and a later one takes
		// over, so it still sorts first if that file comes back.
		if settings.IsCopy(file) {
			orphan = cmp.Or(orphan, file)
			continue
		}
		p := plan{source: file, copy: cmp.Or(orphan, copyName(file))}
		p.old, err = readAtMost(file, settings.MaxFileSize)
		if err != nil {
			return plans, "", err
		}
		later := files[i+1:]
		if err := n.fill(&p, later); err != nil {
			return plans, "", fmt.Errorf("%s: %w", file, err)
		}
		plans, orphan = append(plans, p), ""
		// Multus may have taken an existing copy for its delegate, so that one stays current.
		if p.owner == primary || p.owner == multus && !slices.ContainsFunc(later, settings.IsCopy) {
			break
		}
	}
	if len(plans) == 0 {
		return nil, "", fmt.Errorf("%s: %w", n.ConfDir, ErrNoNetwork)
	}
	return plans, orphan, nil
}

// fill completes a plan that has its source and a name for the copy.
func (n Node) fill(p *plan, later []string) error {
	c, err := parseFile(p.source, p.old.text)
	if err != nil {
		return err
	}
	p.text, p.owner = p.old.text, ownerOf(p.source, c, later)
	if refusal := c.refusal(p.source, later); refusal != nil {
		p.copy, p.refusal = "", fmt.Errorf("%s: %w", p.source, refusal)
		if isList(p.source) {
			p.text = c.without()
		}
		return nil
	}
	network, err := c.network()
	if err != nil {
		return err
	}
	dir := filepath.Join(n.ConfDir, network.Name)
	if len(c.plugins) == 0 {
		others, _ := libcni.ConfFiles(dir, []string{".conf"})
		if !slices.ContainsFunc(others, func(f string) bool { return filepath.Base(f) != dropInName }) {
			return fmt.Errorf(`network %s: "plugins" is missing, and %s has no plugin either`, network.Name, dir)
		}
	}
	if (n.DropIn || len(c.plugins) == 0) && !network.LoadOnlyInlinedPlugins {
		p.dropIn = filepath.Join(dir, dropInName)
	}
	chained := c.with(newEntry(n.RunDir))
	if isList(p.source) {
		p.text = chained
	}
	// Istio insists on sorting first, and would copy a copy of its own file.
	// A list without plugins works only where the drop-in does.
	if p.owner == istio || len(c.plugins) == 0 {
		p.copy = ""
		return nil
	}
	if p.owner == multus {
		p.copy = copyName(p.source)
	}
	p.copyText, err = n.renewCopy(p.copy, p.text, chained)
	return err
}

func (c conflist) refusal(file string, later []string) error {
	for _, kind := range append(delegatedKinds(c.text, later), c.kinds()...) {
		if reason, ok := unsupported[kind]; ok {
			return fmt.Errorf("Latch is not chained and cannot enforce policy on this node: the plugin %q %s", kind, reason) //nolint:staticcheck // a name
		}
		// No name sorts before 00-multus.conf and keeps Multus from taking the file for its delegate.
		if isMultus(kind) && !isList(file) {
			return fmt.Errorf(`"type" is %q, and Latch cannot be chained behind Multus in a single-plugin file`, kind)
		}
	}
	return nil
}

// ownerOf tells Istio's own file from a primary's that Istio has joined: it has
// Istio's name, or describes the same network as a later file.
func ownerOf(file string, c conflist, later []string) owner {
	kinds := c.kinds()
	if slices.ContainsFunc(kinds, isMultus) {
		return multus
	}
	sameNetwork := func(other string) bool {
		s, err := readAtMost(other, settings.MaxFileSize)
		return err == nil && networkName(s.text) == networkName(c.text)
	}
	if isList(file) && slices.Contains(kinds, "istio-cni") &&
		(strings.Contains(filepath.Base(file), "istio") || slices.ContainsFunc(later, sameNetwork)) {
		return istio
	}
	return primary
}

func networkName(text []byte) string {
	var network struct{ Name string }
	_ = json.Unmarshal(text, &network) // a malformed file has no name
	return network.Name
}
