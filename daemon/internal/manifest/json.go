package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"iter"
	"strings"
)

// skip drops the white space and separators that p starts with.
func (p piece) skip(separators string) piece {
	for ; len(p.text) > 0; p.text = p.text[1:] {
		if c := p.text[0]; c == '\n' {
			p.line++
		} else if c != ' ' && c != '\t' && c != '\r' && strings.IndexByte(separators, c) < 0 {
			break
		}
	}
	return p
}

// nextJSON cuts the first value off p, which may start with any of the
// separators. It checks no syntax and, unlike a json.Decoder, copies nothing.
func nextJSON(p piece, separators string) (first, rest piece) {
	p = p.skip(separators)
	depth, quoted := 0, false
	for i := 0; i < len(p.text); i++ {
		switch c := p.text[i]; {
		case quoted && c == '\\':
			i++
		case c == '"':
			if quoted = !quoted; !quoted && depth == 0 {
				return p.cut(i + 1)
			}
		case quoted:
		case c == '{' || c == '[':
			depth++
		case depth == 0 && i > 0 && (c <= ' ' || c == ',' || c == '}' || c == ']'):
			return p.cut(i)
		case c == '}' || c == ']':
			if depth--; depth <= 0 {
				return p.cut(i + 1)
			}
		}
	}
	return p.cut(len(p.text))
}

// jsonValues returns the values that follow one another in p.
func jsonValues(p piece, separators string) iter.Seq[piece] {
	return func(yield func(piece) bool) {
		for first, rest := nextJSON(p, separators); len(first.text) > 0 && yield(first); {
			first, rest = nextJSON(rest, separators)
		}
	}
}

// inside returns an array's items, or an object's keys and values in turn.
func inside(p piece) iter.Seq[piece] {
	return jsonValues(piece{p.text[1 : len(p.text)-1], p.line}, ",:")
}

func checkJSON(data []byte) *syntaxError {
	for doc := range jsonValues(piece{data, 1}, "") {
		if !json.Valid(doc.text) {
			syntax, _ := errors.AsType[*json.SyntaxError](json.Unmarshal(doc.text, new(json.RawMessage)))
			return &syntaxError{lineError{doc.lineAt(int(syntax.Offset) - 1), syntax.Error()}}
		}
	}
	return nil
}

// eachJSON reads a stream that checkJSON has passed. The YAML parser would
// refuse some of JSON's escapes, and objects that merely follow one another.
func eachJSON(data []byte, visit func(*value) error) error {
	for doc := range jsonValues(piece{data, 1}, "") {
		read := parseJSON
		if !doc.fits() {
			read = listJSON
		}
		if err := read(doc, visit); err != nil {
			return err
		}
	}
	return nil
}

// listJSON reads a document that is too large to parse, item by item.
func listJSON(doc piece, visit func(*value) error) (err error) {
	items := doc
	if doc.text[0] == '{' {
		var head *value
		if head, items, err = headJSON(doc); err != nil {
			return err
		}
		if visit, err = asLists(head, visit); err != nil {
			return err
		}
	}
	// Without an item, nothing would look at the head.
	if items.text[0] != '[' || len(bytes.TrimSpace(items.text[1:])) == 1 {
		return doc.excess()
	}
	for item := range inside(items) {
		if err := parseJSON(item, visit); err != nil {
			return err
		}
	}
	return nil
}

// headJSON parses an object but for its items.
func headJSON(doc piece) (head *value, items piece, err error) {
	head = &value{line: doc.line, shape: mapping}
	var key *value
	size := 0
	for part := range inside(doc) {
		if key.text() == "items" {
			items, part.text = part, []byte("null")
		}
		if size += len(part.text); size > maxHeadSize {
			return nil, items, doc.excess()
		}
		err := parseJSON(part, func(v *value) error {
			if key == nil {
				key = v
			} else {
				v.key, key, head.members = key.text(), nil, append(head.members, v)
			}
			return nil
		})
		if err != nil {
			return nil, items, err
		}
	}
	if items.text == nil {
		return nil, items, doc.excess()
	}
	return head, items, nil
}

func parseJSON(p piece, visit func(*value) error) error {
	if !p.fits() {
		return p.excess()
	}
	v, _, err := readJSON(p, 0)
	if err != nil {
		return err
	}
	return visit(v)
}

// readJSON reads the first value of p, whose syntax is sound.
func readJSON(p piece, depth int) (v *value, rest piece, err error) {
	p = p.skip(":")
	if depth > maxDepth {
		return nil, p, tooDeep(p.line)
	}
	v = &value{line: p.line}
	switch p.text[0] {
	case '{':
		v.shape = mapping
	case '[':
		v.shape = sequence
	default:
		p, rest = nextJSON(p, "")
		// To kubectl, as to YAML, 80.0 is a whole number.
		v.json = strings.TrimSuffix(string(p.text), ".0")
		return v, rest, nil
	}
	for p.text = p.text[1:]; ; {
		if p = p.skip(","); p.text[0] == '}' || p.text[0] == ']' {
			return v, piece{p.text[1:], p.line}, v.checkKeys()
		}
		var key piece
		if v.shape == mapping {
			key, p = nextJSON(p, "")
		}
		var member *value
		if member, p, err = readJSON(p, depth+1); err != nil {
			return nil, p, err
		}
		member.key = (&value{json: string(key.text)}).text()
		v.members = append(v.members, member)
	}
}
