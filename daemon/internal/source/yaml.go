package source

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
	in := bytes.NewReader(data)
	decoder := yaml.NewDecoder(in)
	var reader yamlReader
	for lastGood := 1; ; {
		var doc yaml.Node
		if err := decoder.Decode(&doc); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return locate(err, data[:len(data)-in.Len()], lastGood)
		}
		lastGood = doc.Line
		for _, root := range doc.Content {
			v, err := reader.read(root, 0, false)
			if err != nil {
				return err
			}
			if err := visit(v); err != nil {
				return err
			}
		}
	}
}

var parserMessage = regexp.MustCompile(`^(?s)(?:yaml: )?(?:line (\d+): )?(.*)`)

// maxSearch bounds the text that locate parses some twenty times.
const maxSearch = 512 << 10

// locate finds the line of a parser's error. The parser names no line for some,
// and for a wrong indentation the start of the enclosing block. So it looks for
// the shortest text that fails in the same way, from a document's first line on.
func locate(err error, read []byte, firstLine int) *syntaxError {
	parts := parserMessage.FindStringSubmatch(err.Error())
	named, _ := strconv.Atoi(parts[1])
	rest := read
	for range firstLine - 1 {
		_, rest, _ = bytes.Cut(rest, []byte("\n"))
	}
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
			return &syntaxError{lineError{lineAt(read, len(read)-len(rest)+offset), parts[2]}}
		}
	}
	return &syntaxError{lineError{max(named, firstLine), "here or below: " + parts[2]}}
}

// yamlReader expands aliases and merge keys, within a budget for the whole file.
type yamlReader struct {
	aliasSize int
}

func (r *yamlReader) read(n *yaml.Node, depth int, aliased bool) (*value, error) {
	if depth > maxDepth {
		return nil, tooDeep(n.Line)
	}
	if aliased {
		if r.aliasSize += valueSize + len(n.Value); r.aliasSize > maxAliasSize {
			return nil, errorAt(n.Line, "aliases expand to more than %d MiB", maxAliasSize>>20)
		}
	}
	switch n.Kind {
	case yaml.AliasNode:
		return r.read(n.Alias, depth+1, true)
	case yaml.MappingNode:
		return r.readMapping(n, depth, aliased)
	case yaml.SequenceNode:
		v := &value{line: n.Line, shape: sequence}
		for _, item := range n.Content {
			member, err := r.read(item, depth+1, aliased)
			if err != nil {
				return nil, err
			}
			v.members = append(v.members, member)
		}
		return v, nil
	}
	return readScalar(n)
}

func readScalar(n *yaml.Node) (*value, error) {
	switch tag := n.ShortTag(); tag {
	case "!!str", "!!timestamp", "!!binary", "!!merge":
		return &value{line: n.Line, json: quoteJSON(n.Value)}, nil
	case "!!null", "!!bool", "!!int", "!!float":
		var decoded any
		if err := n.Decode(&decoded); err == nil {
			if text, err := json.Marshal(decoded); err == nil {
				return &value{line: n.Line, json: string(text)}, nil
			}
		}
		return nil, errorAt(n.Line, "%q has no value in JSON: put it in quotes", n.Value)
	default:
		return nil, errorAt(n.Line, "unknown tag %q", tag)
	}
}

func (r *yamlReader) readMapping(n *yaml.Node, depth int, aliased bool) (*value, error) {
	v := &value{line: n.Line, shape: mapping}
	var merged []*value
	for pair := range slices.Chunk(n.Content, 2) {
		key := pair[0]
		if key.Kind == yaml.AliasNode {
			key = key.Alias
		}
		if key.Kind != yaml.ScalarNode {
			return nil, errorAt(key.Line, "a key must be plain text; is this a template that was not rendered?")
		}
		if aliased || key != pair[0] {
			r.aliasSize += len(key.Value)
		}
		member, err := r.read(pair[1], depth+1, aliased || key != pair[0])
		switch {
		case err != nil:
			return nil, err
		case key.ShortTag() != "!!merge":
			member.key, member.line = key.Value, pair[0].Line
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
