package manifest

import (
	"bytes"
	"iter"
	"regexp"
)

// documents cuts a YAML stream at its "---" lines, as kubectl does.
func documents(data []byte) iter.Seq[piece] {
	inDirectives := false
	return piece{data, 1}.split(func(line []byte) bool {
		directive := hasMark(line, "%YAML") || hasMark(line, "%TAG")
		if !directive && !hasMark(line, "---") {
			return false
		}
		starts := !inDirectives
		inDirectives = directive
		return starts
	})
}

// hasMark reports whether a line starts with mark, as a word of its own.
func hasMark(line []byte, mark string) bool {
	rest, ok := bytes.CutPrefix(line, []byte(mark))
	return ok && (len(rest) == 0 || rest[0] <= ' ')
}

var (
	itemsKey      = regexp.MustCompile(`^items:(\s+#.*)?\s*$`)
	documentStart = regexp.MustCompile(`^---(\s+#.*)?\s*$`)
)

const longLayout = "a list this long must be laid out as kubectl prints it"

// findItems finds the block sequence that is a document or its field "items".
// The dash starts each item, with its indentation, and is "" if there is none.
func findItems(doc []byte) (start, end int, dash string, keyed bool) {
	bare := true
	for line := range bytes.Lines(doc) {
		content := bytes.TrimLeft(line, " \t\r\n")
		switch {
		case len(content) == 0 || content[0] == '#':
		case dash != "":
			if line[0] > ' ' && !hasMark(line, dash) {
				return start, end, dash, keyed
			}
		case (bare || keyed) && hasMark(content, "-"):
			start, dash = end, string(line[:len(line)-len(content)+1])
		default:
			bare, keyed = bare && documentStart.Match(line), itemsKey.Match(line)
		}
		end += len(line)
	}
	return start, end, dash, keyed
}

// list reads a document that is too large to parse, item by item. Each part must
// parse by itself, so a cut within quotes or brackets is an error, not a misreading.
func (r *yamlReader) list(doc piece, visit func(*value) error) error {
	start, end, dash, keyed := findItems(doc.text)
	if dash == "" {
		return doc.excess()
	}
	rest, after := doc.cut(end)
	before, items := rest.cut(start)
	if !after.fits() {
		return after.excess()
	}
	fields, err := r.fieldsAfter(after)
	if err != nil {
		return err
	}
	switch {
	case keyed:
		head, err := r.only(before, mapping)
		if err != nil {
			return err
		}
		if field := head.get("items"); field == nil || !field.isNull() {
			return doc.excess()
		}
		head.members = append(head.members, fields...)
		if visit, err = asLists(head, visit); err != nil {
			return err
		}
	case len(fields) > 0:
		return errorAt(after.line, "expected an item of the list")
	case !before.fits():
		return before.excess()
	default:
		// The parser knows more line breaks, and may find an item in what looked like a comment.
		if err := r.whole(before, refuseAllButNull); err != nil {
			return err
		}
	}
	for part := range items.split(func(line []byte) bool { return hasMark(line, dash) }) {
		list, err := r.only(part, sequence)
		if err != nil {
			return err
		}
		if err := visitAll(list.members, visit); err != nil {
			return err
		}
	}
	return nil
}

// fieldsAfter parses the fields that follow a list's items.
func (r *yamlReader) fieldsAfter(after piece) ([]*value, error) {
	// The key makes a mapping of what follows, even if nothing does.
	tail, err := r.only(piece{append([]byte("'':\n"), after.text...), after.line - 1}, mapping)
	if err != nil {
		return nil, err
	}
	if !tail.members[0].isNull() {
		return nil, errorAt(after.line, "an item is indented unlike those before it")
	}
	return tail.members[1:], nil
}

func refuseAllButNull(v *value) error {
	if !v.isNull() {
		return errorAt(v.line, longLayout)
	}
	return nil
}

// only parses a part of a list, which must be one value of the given shape.
func (r *yamlReader) only(part piece, want shape) (*value, error) {
	if !part.fits() {
		return nil, part.excess()
	}
	values, err := r.parse(part)
	if err != nil {
		return nil, err
	}
	if len(values) != 1 || values[0].shape != want {
		return nil, errorAt(part.line, longLayout)
	}
	return values[0], nil
}
