package source

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limits on one manifest. docs/manifests.md states them.
const (
	maxFileSize  = 64 << 20
	maxDepth     = 100
	maxAliasSize = 16 << 20
	// valueSize is what a value costs beside its text, when an alias repeats it.
	valueSize = 16
)

var errTooLarge = fmt.Errorf("larger than %d MiB: split it into several files", maxFileSize>>20)

func readLimited(r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, errTooLarge
	}
	return data, err
}

// eachDocument calls visit for the documents of a YAML or JSON stream.
func eachDocument(data []byte, visit func(*value) error) error {
	data, err := toUTF8(data)
	if err != nil {
		return err
	}
	if start := bytes.TrimSpace(data); len(start) == 0 || start[0] != '{' && start[0] != '[' {
		return eachYAML(data, visit)
	}
	notJSON := checkJSON(data)
	if notJSON == nil {
		return eachJSON(data, visit)
	}
	// YAML may start with a bracket too.
	if eachYAML(data, func(*value) error { return nil }) != nil {
		return notJSON
	}
	return eachYAML(data, visit)
}

func toUTF8(data []byte) ([]byte, error) {
	unmarked := unicode.UTF8
	switch {
	case len(data) < 2:
	case data[0] != 0 && data[1] == 0:
		unmarked = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case data[0] == 0 && data[1] != 0:
		unmarked = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(unmarked.NewDecoder()), data)
	// Files that were joined keep their byte-order marks.
	return bytes.ReplaceAll(data, []byte("\n\ufeff"), []byte("\n")), err
}

func tooDeep(line int) error { return errorAt(line, "nested more than %d deep", maxDepth) }

func eachYAML(data []byte, visit func(*value) error) error {
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	var reader yamlReader
	for {
		var doc yaml.Node
		if err := decoder.Decode(&doc); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return errors.New(strings.TrimPrefix(err.Error(), "yaml: "))
		}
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

func checkJSON(data []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	for {
		err := decoder.Decode(new(json.RawMessage))
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			before := data
			if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
				before = data[:min(int(syntax.Offset), len(data))]
			}
			return errorAt(1+bytes.Count(before, []byte("\n")), "%v", err)
		}
	}
}

// eachJSON reads a stream that checkJSON has passed. The YAML parser would
// refuse some of JSON's escapes, and objects that merely follow one another.
func eachJSON(data []byte, visit func(*value) error) error {
	r := jsonReader{decoder: json.NewDecoder(bytes.NewReader(data)), data: data, line: 1}
	r.decoder.UseNumber()
	for r.decoder.More() {
		v, err := r.read(0)
		if err != nil {
			return err
		}
		if err := visit(v); err != nil {
			return err
		}
	}
	return nil
}

type jsonReader struct {
	decoder *json.Decoder
	data    []byte
	offset  int64
	line    int
}

func (r *jsonReader) next() (json.Token, error) {
	token, err := r.decoder.Token()
	end := r.decoder.InputOffset()
	r.line += bytes.Count(r.data[r.offset:end], []byte("\n"))
	r.offset = end
	return token, err
}

func (r *jsonReader) read(depth int) (*value, error) {
	token, err := r.next()
	if err != nil {
		return nil, err
	}
	if depth > maxDepth {
		return nil, tooDeep(r.line)
	}
	v := &value{line: r.line}
	switch token {
	case json.Delim('{'):
		v.shape = mapping
	case json.Delim('['):
		v.shape = sequence
	default:
		// To kubectl, as to YAML, 80.0 is a whole number.
		if number, ok := token.(json.Number); ok {
			token = json.Number(strings.TrimSuffix(number.String(), ".0"))
		}
		text, err := json.Marshal(token)
		v.json = string(text)
		return v, err
	}
	for r.decoder.More() {
		var key json.Token
		if v.shape == mapping {
			if key, err = r.next(); err != nil {
				return nil, err
			}
		}
		member, err := r.read(depth + 1)
		if err != nil {
			return nil, err
		}
		member.key, _ = key.(string)
		v.members = append(v.members, member)
	}
	if _, err := r.next(); err != nil {
		return nil, err
	}
	return v, v.checkKeys()
}
