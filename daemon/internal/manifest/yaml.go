package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"slices"
	"sort"
	"strconv"

	"go.yaml.in/yaml/v3"
)

func eachYAML(data []byte, visit func(*value) error) error {
	var r yamlReader
	for doc := range documents(data) {
		read := r.whole
		if !doc.fits() {
			read = r.list
		}
		if err := read(doc, visit); err != nil {
			return err
		}
	}
	return nil
}

func (r *yamlReader) whole(doc piece, visit func(*value) error) error {
	values, err := r.parse(doc)
	if err != nil {
		return err
	}
	return visitAll(values, visit)
}

func visitAll(values []*value, visit func(*value) error) error {
	for _, v := range values {
		if err := visit(v); err != nil {
			return err
		}
	}
	return nil
}

// tagDirective defines a prefix, which the parser would copy into each value that uses it.
var tagDirective = regexp.MustCompile(`(?:^|[^\t -~])(%TAG)[ \t]`)

func (r *yamlReader) parse(p piece) (values []*value, _ error) {
	if bytes.Contains(p.text, []byte("%TAG")) {
		if at := tagDirective.FindSubmatchIndex(p.text); at != nil {
			return nil, errorAt(p.lineAt(at[2]), "%%TAG has no use in a manifest")
		}
	}
	r.linesBefore = p.line - 1
	in := bytes.NewReader(p.text)
	for decoder := yaml.NewDecoder(in); ; {
		var doc yaml.Node
		if err := decoder.Decode(&doc); errors.Is(err, io.EOF) {
			return values, nil
		} else if err != nil {
			return nil, locate(err, piece{p.text[:len(p.text)-in.Len()], p.line})
		}
		for _, root := range doc.Content {
			v, err := r.read(root, 0, false)
			if err != nil {
				return nil, err
			}
			values = append(values, v)
		}
	}
}

var parserMessage = regexp.MustCompile(`^(?s)(?:yaml: )?(?:line (\d+): )?(.*)`)

// maxSearch bounds the text that locate parses some twenty times.
const maxSearch = 512 << 10

// locate finds the line of a parser's error. The parser names no line for some,
// and for a wrong indentation the start of the enclosing block. So it looks for
// the shortest text that fails in the same way.
func locate(err error, read piece) *syntaxError {
	parts := parserMessage.FindStringSubmatch(err.Error())
	named, _ := strconv.Atoi(parts[1])
	rest := read.text
	failure := func(offset int) string {
		tail, _, _ := bytes.Cut(rest[offset:], []byte("\n"))
		// The parser takes its first line for no line at all.
		decoder := yaml.NewDecoder(bytes.NewReader(slices.Concat([]byte("\n"), rest[:offset], tail, []byte("\n"))))
		for {
			if err := decoder.Decode(new(yaml.Node)); err != nil {
				return err.Error()
			}
		}
	}
	if len(rest) <= maxSearch {
		if want := failure(len(rest)); parserMessage.FindStringSubmatch(want)[2] == parts[2] {
			offset := sort.Search(len(rest), func(offset int) bool { return failure(offset) == want })
			return &syntaxError{lineError{read.lineAt(offset), parts[2]}}
		}
	}
	return &syntaxError{lineError{read.line + max(named-1, 0), "here or below: " + parts[2]}}
}

// yamlReader expands aliases and merge keys, within a budget for the whole file.
type yamlReader struct {
	aliasSize int
	// linesBefore is where in the file the present piece starts.
	linesBefore int
}

func (r *yamlReader) line(n *yaml.Node) int { return r.linesBefore + n.Line }

func (r *yamlReader) read(n *yaml.Node, depth int, aliased bool) (*value, error) {
	if depth > maxDepth {
		return nil, tooDeep(r.line(n))
	}
	if aliased {
		if r.aliasSize += valueSize + len(quoteJSON(n.Value)); r.aliasSize > maxAliasSize {
			return nil, errorAt(r.line(n), "aliases expand to more than %d MiB", maxAliasSize>>20)
		}
	}
	switch n.Kind {
	case yaml.AliasNode:
		return r.read(n.Alias, depth+1, true)
	case yaml.MappingNode:
		return r.readMapping(n, depth, aliased)
	case yaml.SequenceNode:
		v := &value{line: r.line(n), shape: sequence}
		for _, item := range n.Content {
			member, err := r.read(item, depth+1, aliased)
			if err != nil {
				return nil, err
			}
			v.members = append(v.members, member)
		}
		return v, nil
	}
	return readScalar(n, r.line(n))
}

func readScalar(n *yaml.Node, line int) (*value, error) {
	switch tag := n.ShortTag(); tag {
	case "!!str", "!!timestamp", "!!binary", "!!merge":
		return &value{line: line, json: quoteJSON(n.Value)}, nil
	case "!!null", "!!bool", "!!int", "!!float":
		if tag == "!!null" && n.Style == 0 {
			return &value{line: line, json: "null"}, nil
		}
		var decoded any
		if err := n.Decode(&decoded); err == nil {
			if text, err := json.Marshal(decoded); err == nil {
				return &value{line: line, json: string(text)}, nil
			}
		}
		return nil, errorAt(line, "%q has no value in JSON: put it in quotes", n.Value)
	default:
		return nil, errorAt(line, "unknown tag %q", tag)
	}
}

func (r *yamlReader) readMapping(n *yaml.Node, depth int, aliased bool) (*value, error) {
	v := &value{line: r.line(n), shape: mapping}
	var merged []*value
	for pair := range slices.Chunk(n.Content, 2) {
		key := pair[0]
		if key.Kind == yaml.AliasNode {
			key = key.Alias
		}
		if key.Kind != yaml.ScalarNode {
			return nil, errorAt(r.line(key), "a key must be plain text; is this a template that was not rendered?")
		}
		if aliased || key != pair[0] {
			r.aliasSize += len(quoteJSON(key.Value))
		}
		member, err := r.read(pair[1], depth+1, aliased || key != pair[0])
		switch {
		case err != nil:
			return nil, err
		case key.ShortTag() != "!!merge":
			member.key, member.line = key.Value, r.line(pair[0])
			v.members = append(v.members, member)
		case member.shape == sequence:
			merged = append(merged, member.members...)
		default:
			merged = append(merged, member)
		}
	}
	if err := v.checkKeys(); err != nil || len(merged) == 0 {
		return v, err
	}
	return v, v.merge(merged)
}

// merge gives v the keys that it lacks, from the first of others that has each.
func (v *value) merge(others []*value) error {
	has := map[string]bool{}
	for _, m := range v.members {
		has[m.key] = true
	}
	for _, other := range others {
		if other.shape != mapping {
			return errorAt(other.line, "<< takes a mapping or a list of mappings")
		}
		for _, m := range other.members {
			if !has[m.key] {
				has[m.key] = true
				v.members = append(v.members, m)
			}
		}
	}
	return nil
}
