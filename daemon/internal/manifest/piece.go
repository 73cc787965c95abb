package manifest

import (
	"bytes"
	"iter"
)

// A piece is text that is parsed at one time: a document, or an item of a long
// list. A parser spends up to 400 bytes on a value, so no file is parsed whole.
type piece struct {
	text []byte
	line int
}

// cut returns what is before an offset, and the rest.
func (p piece) cut(offset int) (before, rest piece) {
	return piece{p.text[:offset], p.line}, piece{p.text[offset:], p.lineAt(offset)}
}

func (p piece) lineAt(offset int) int { return p.line - 1 + lineAt(p.text, offset) }

// split cuts p before each line that starts holds for.
func (p piece) split(starts func(line []byte) bool) iter.Seq[piece] {
	return func(yield func(piece) bool) {
		rest, length := p, 0
		for line := range bytes.Lines(p.text) {
			if starts(line) && length > 0 {
				var part piece
				if part, rest = rest.cut(length); !yield(part) {
					return
				}
				length = 0
			}
			length += len(line)
		}
		yield(rest)
	}
}

func (p piece) fits() bool {
	return len(p.text) <= maxObjectSize && countValues(p.text) <= maxObjectValues
}

// excess says why p does not fit.
func (p piece) excess() error {
	if len(p.text) > maxObjectSize {
		return errorAt(p.line, "more than %d MiB in one object", maxObjectSize>>20)
	}
	return errorAt(p.line, "more than %d values in one object, where commas and brackets in text count too", maxObjectValues)
}

// asLists returns a visitor for the items of a long list, which hands each to
// visit as a list of one. The head has the list's other fields, and a null for items.
func asLists(head *value, visit func(*value) error) (func(*value) error, error) {
	if err := head.checkKeys(); err != nil {
		return nil, err
	}
	if len(head.appendJSON(nil)) > maxHeadSize {
		return nil, errorAt(head.line, "a list this long may have only %d KiB beside its items", maxHeadSize>>10)
	}
	items := head.get("items")
	items.shape, items.json = sequence, ""
	return func(item *value) error {
		items.members = []*value{item}
		return visit(head)
	}, nil
}
