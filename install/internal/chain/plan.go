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
	"cilium-cni": "forwards packets past netfilter, where Latch evaluates them",

	"antrea": onOVS, "kube-ovn": onOVS, "openshift-sdn": onOVS, "ovn-k8s-cni-overlay": onOVS, "ovs": onOVS,

	"host-device": noVeth, "ipvlan": noVeth, "macvlan": noVeth, "sriov": noVeth, "vlan": noVeth,
}

const (
	onOVS  = "puts pods on Open vSwitch, which takes packets past netfilter"
	noVeth = "gives pods an interface that is not a veth"
)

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
	kinds  []string // of its plugins
	old    snapshot // of source
	text   []byte   // what source is to hold

	copy     string // the path of Latch's copy; empty for none
	copyText []byte
	dropIn   string // empty for none

	refusal error // why Latch stays out of this network
}

// plans covers the file that runtimes would load without Latch and, if that was
// made from later files, those too. An error comes with the plans before it.
func (n Node) plans() (plans []plan, err error) {
	// An entry that the plugin refuses would keep every pod from starting.
	if _, _, err := settings.Parse(newEntry(n.RunDir).text()); err != nil {
		return nil, fmt.Errorf("the run directory %q is not a valid runDir: %w", n.RunDir, err)
	}
	files, err := n.confFiles()
	if err != nil {
		return nil, err
	}
	var previous, orphan string
	for i, file := range files {
		// A copy keeps its name when the primary's file goes and a later one takes
		// over, so it still sorts first if that file comes back.
		if settings.IsCopy(file) {
			orphan = cmp.Or(orphan, file)
			continue
		}
		p := plan{source: file, copy: cmp.Or(orphan, copyName(previous, file))}
		p.old, err = readAtMost(file, settings.MaxFileSize)
		if err != nil {
			return plans, err
		}
		if err := n.fill(&p, files[i+1:]); err != nil {
			return plans, fmt.Errorf("%s: %w", file, err)
		}
		plans, orphan, previous = append(plans, p), "", file
		if p.owner == primary {
			break
		}
	}
	if len(plans) == 0 || orphan != "" {
		return plans, fmt.Errorf("%s: %w", n.ConfDir, ErrNoNetwork)
	}
	return plans, nil
}

// fill completes a plan that has its source and a name for the copy.
func (n Node) fill(p *plan, later []string) error {
	c, err := parseFile(p.source, p.old.text)
	if err != nil {
		return err
	}
	p.text, p.owner, p.kinds = p.old.text, ownerOf(p.source, c, later), c.kinds()
	if p.owner == multus {
		p.copy = "" // Multus runs the primary's list, and would take a copy of its own file for that
		return nil
	}
	if refusal := c.refusal(); refusal != nil {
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
	p.copyText, err = n.renewCopy(p.copy, p.text, chained)
	return err
}

func (c conflist) refusal() error {
	for _, kind := range c.kinds() {
		if reason, ok := unsupported[kind]; ok {
			return fmt.Errorf("Latch is not chained and cannot enforce policy on this node: the plugin %q %s", kind, reason) //nolint:staticcheck // a name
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
