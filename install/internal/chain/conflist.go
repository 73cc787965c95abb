package chain

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/utils"

	"github.com/latch-policy/latch/internal/settings"
)

// conflist is the text of a network's configuration. Edits splice that text,
// so all else keeps its spelling and removing our entry undoes adding it.
type conflist struct {
	text    []byte
	plugins []plugin
}

// plugin is one element of "plugins": text[start:end].
type plugin struct {
	start, end int
	kind       string
}

func (p plugin) ours() bool { return p.kind == pluginName }

// kinds returns the types of the plugins, without ours.
func (c conflist) kinds() (kinds []string) {
	for _, p := range c.plugins {
		if !p.ours() {
			kinds = append(kinds, p.kind)
		}
	}
	return kinds
}

// entry returns the text of our first entry, or nil.
func (c conflist) entry() []byte {
	i := slices.IndexFunc(c.plugins, plugin.ours)
	if i < 0 {
		return nil
	}
	return c.text[c.plugins[i].start:c.plugins[i].end]
}

// isList reports whether runtimes read a file as a list, and not as a single plugin.
func isList(path string) bool { return filepath.Ext(path) == ".conflist" }

// parseFile reads either kind of file as a list.
func parseFile(path string, text []byte) (conflist, error) {
	if isList(path) {
		return parseConflist(text)
	}
	list, err := listOf(text)
	if err != nil {
		return conflist{}, err
	}
	return parseConflist(list)
}

func parseConflist(text []byte) (conflist, error) {
	if _, err := parseObject(text); err != nil {
		return conflist{}, err
	}
	c := conflist{text: text}
	dec := json.NewDecoder(bytes.NewReader(text))
	if _, err := dec.Token(); err != nil {
		return conflist{}, err
	}
	var list json.RawMessage
	var offset int
	for dec.More() {
		key, err := dec.Token()
		if err != nil {
			return conflist{}, err
		}
		var value json.RawMessage
		if err := dec.Decode(&value); err != nil {
			return conflist{}, err
		}
		if key == "plugins" { // of a repeated key, runtimes read the last
			list, offset = value, int(dec.InputOffset())-len(value)
		}
	}
	if list == nil {
		return c, nil
	}
	var err error
	c.plugins, err = parsePlugins(list, offset)
	return c, err
}

func parsePlugins(list json.RawMessage, offset int) ([]plugin, error) {
	dec := json.NewDecoder(bytes.NewReader(list))
	if open, err := dec.Token(); err != nil || open != json.Delim('[') {
		return nil, errors.New(`"plugins": want a list`)
	}
	var plugins []plugin
	for dec.More() {
		var value json.RawMessage
		if err := dec.Decode(&value); err != nil {
			return nil, err
		}
		kind, err := pluginKind(value)
		if err != nil {
			return nil, fmt.Errorf("plugins[%d]: %w", len(plugins), err)
		}
		end := offset + int(dec.InputOffset())
		plugins = append(plugins, plugin{start: end - len(value), end: end, kind: kind})
	}
	if len(plugins) == 0 {
		return nil, errors.New(`"plugins": the list is empty`)
	}
	return plugins, nil
}

func pluginKind(text []byte) (string, error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(text, &fields); err != nil || fields == nil {
		return "", errors.New("want an object")
	}
	// Runtimes decode an entry and encode it again, which decides between "type" and "Type".
	text, _ = json.Marshal(fields)
	conf, err := libcni.NetworkPluginConfFromBytes(text)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return "", fmt.Errorf("%q: cannot be a JSON %s", wrong.Field, wrong.Value)
	}
	if err != nil {
		return "", err
	}
	return conf.Network.Type, nil
}

// parseObject is as strict as runtimes are, and says where the text goes wrong.
func parseObject(text []byte) (map[string]json.RawMessage, error) {
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, errors.New("the file is empty")
	}
	for _, mark := range []string{"\xef\xbb\xbf", "\xff\xfe", "\xfe\xff"} {
		if bytes.HasPrefix(text, []byte(mark)) {
			return nil, errors.New("starts with a byte order mark, which container runtimes refuse: save it as plain UTF-8")
		}
	}
	if bytes.IndexByte(text[:min(len(text), 2)], 0) >= 0 {
		return nil, errors.New("looks like UTF-16, which container runtimes refuse: save it as plain UTF-8")
	}
	var fields map[string]json.RawMessage
	err := json.Unmarshal(text, &fields)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, fmt.Errorf("line %d: %w", 1+bytes.Count(text[:max(syntax.Offset-1, 0)], []byte("\n")), err)
	}
	if err != nil || fields == nil {
		return nil, errors.New("want a JSON object")
	}
	return fields, nil
}

// network returns what a runtime makes of the list, if the plugin can join it.
func (c conflist) network() (*libcni.NetworkConfigList, error) {
	network, err := libcni.NetworkConfFromBytes(c.text)
	if err != nil {
		return nil, err
	}
	if err := utils.ValidateNetworkName(network.Name); err != nil {
		return nil, fmt.Errorf(`"name" is %q: %s`, network.Name, err.Msg)
	}
	if !slices.Contains(settings.Versions, network.CNIVersion) {
		return nil, fmt.Errorf(`network %s: "cniVersion" is %q, and Latch needs one of %s`,
			network.Name, network.CNIVersion, strings.Join(settings.Versions, ", "))
	}
	if len(c.plugins) > 0 && len(c.kinds()) == 0 {
		return nil, fmt.Errorf(`network %s: "plugins" has no primary plugin for Latch to follow`, network.Name)
	}
	for i, p := range c.plugins {
		if _, _, err := settings.Parse(c.text[p.start:p.end]); p.ours() && err != nil {
			return nil, fmt.Errorf("network %s: plugins[%d]: %w", network.Name, i, err)
		}
	}
	return network, nil
}

// with returns the text with one entry of ours. A new one goes last. One that
// works stays where it is, since service meshes want the last place too.
func (c conflist) with(e entry) []byte {
	if len(c.plugins) == 0 {
		return c.text // its plugins are all in the drop-in directory
	}
	text := e.text()
	if i := slices.IndexFunc(c.plugins, plugin.ours); i >= 0 && e.matches(c.entry()) {
		// bandwidth's qdisc must be on the veth before our hooks are.
		if i > 0 && !slices.ContainsFunc(c.plugins[i+1:], func(p plugin) bool { return p.ours() || p.kind == "bandwidth" }) {
			return c.text
		}
		text = c.entry()
	}
	return c.splice(c.separated(text))
}

// separated puts a comma and the list's indentation before the text of a plugin.
func (c conflist) separated(text []byte) []byte {
	before := c.text[:c.plugins[len(c.plugins)-1].start]
	indent := before[len(bytes.TrimRight(before, " \t\r\n")):]
	return slices.Concat([]byte(","), indent, text)
}

// without returns the text with no entry of ours.
func (c conflist) without() []byte { return c.splice(nil) }

// splice drops our entries, and puts tail after the last plugin that stays.
func (c conflist) splice(tail []byte) []byte {
	if len(c.plugins) == 0 {
		return c.text
	}
	var kept []byte
	for i, p := range c.plugins {
		switch {
		case p.ours():
		case kept == nil:
			kept = append(kept, c.text[p.start:p.end]...)
		default: // with the comma and the space before it
			kept = append(kept, c.text[c.plugins[i-1].end:p.end]...)
		}
	}
	return slices.Concat(c.text[:c.plugins[0].start], kept, tail, c.text[c.plugins[len(c.plugins)-1].end:])
}

// listOf wraps the text of a single plugin in a list, as a runtime does.
func listOf(text []byte) ([]byte, error) {
	fields, err := parseObject(text)
	if err != nil {
		return nil, err
	}
	if _, err := pluginKind(text); err != nil {
		if fields["plugins"] != nil {
			return nil, errors.New(`has "plugins", which runtimes read only in a file named *.conflist`)
		}
		return nil, err
	}
	list := []byte("{\n")
	for _, key := range []string{"cniVersion", "name"} {
		if value, ok := fields[key]; ok {
			list = fmt.Appendf(list, "  %q: %s,\n", key, value)
		}
	}
	return fmt.Appendf(list, "  \"plugins\": [\n    %s\n  ]\n}\n", bytes.TrimSpace(text)), nil
}
