package manifest

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
)

// value is a piece of a YAML or JSON document that remembers its line.
type value struct {
	line int
	// key is set if the value is a member of a mapping.
	key   string
	shape shape
	// json is a scalar's text.
	json    string
	members []*value
}

type shape uint8

const (
	scalar shape = iota
	mapping
	sequence
)

// lineError is a fault at a known line of a manifest.
type lineError struct {
	line int
	text string
}

func (e *lineError) Error() string { return fmt.Sprintf("line %d: %s", e.line, e.text) }

func errorAt(line int, format string, args ...any) error {
	return &lineError{line, fmt.Sprintf(format, args...)}
}

func quoteJSON(s string) string {
	if !strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r > '~' || r == '"' || r == '\\' }) {
		return `"` + s + `"`
	}
	quoted, _ := json.Marshal(s) // A string always encodes.
	return string(quoted)
}

func (v *value) isNull() bool { return v == nil || v.json == "null" }

// get follows keys through mappings, and returns nil if one is missing.
func (v *value) get(keys ...string) *value {
	if v == nil || len(keys) == 0 {
		return v
	}
	for _, m := range v.members {
		if m.key == keys[0] {
			return m.get(keys[1:]...)
		}
	}
	return nil
}

// items returns the members of a value that may be missing.
func (v *value) items() []*value {
	if v == nil {
		return nil
	}
	return v.members
}

// size counts v and all the values within it.
func (v *value) size() int {
	n := 1
	for _, m := range v.members {
		n += m.size()
	}
	return n
}

// text returns the string that v holds, or "" if it is anything else.
func (v *value) text() string {
	if v == nil || !strings.HasPrefix(v.json, `"`) {
		return ""
	}
	if !strings.Contains(v.json, `\`) {
		return v.json[1 : len(v.json)-1]
	}
	var s string
	_ = json.Unmarshal([]byte(v.json), &s) // A reader has checked it.
	return s
}

// checkKeys refuses a mapping that has a key twice.
func (v *value) checkKeys() error {
	if v.shape != mapping {
		return nil
	}
	lines := make(map[string]int, len(v.members))
	for _, m := range v.members {
		if first, seen := lines[m.key]; seen {
			return errorAt(m.line, "duplicate key %q, first at line %d", m.key, first)
		}
		lines[m.key] = m.line
	}
	return nil
}

func (v *value) appendJSON(out []byte) []byte {
	if v.shape == scalar {
		return append(out, v.json...)
	}
	brackets := [...]string{mapping: "{}", sequence: "[]"}[v.shape]
	out = append(out, brackets[0])
	for i, m := range v.members {
		if i > 0 {
			out = append(out, ',')
		}
		if v.shape == mapping {
			out = append(append(out, quoteJSON(m.key)...), ':')
		}
		out = m.appendJSON(out)
	}
	return append(out, brackets[1])
}

// step returns how a field path names v's i-th member.
func (v *value) step(i int) string {
	if v.shape == sequence {
		return "[" + strconv.Itoa(i) + "]"
	}
	return "." + v.members[i].key
}

// lineOf returns the line of the field at a path such as "spec.ingress[0]",
// or of as much of the path as exists.
func (v *value) lineOf(path string) int { return v.follow("." + path).line }

func (v *value) follow(path string) *value {
	for i, m := range v.members {
		if rest, ok := strings.CutPrefix(path, v.step(i)); ok && (rest == "" || rest[0] == '.' || rest[0] == '[') {
			return m.follow(rest)
		}
	}
	return v
}

// blame finds the innermost value that decode refuses, by offering it documents
// of one branch each. Decoders' own errors lack indices, and often the field.
func (v *value) blame(decode func(*value) error) (path string, culprit *value) {
	with := func(members ...*value) error {
		return decode(&value{key: v.key, shape: v.shape, members: members})
	}
	if v.shape == scalar || with() != nil {
		return "", v
	}
	for i, m := range v.members {
		if with(m) != nil {
			path, culprit = m.blame(func(branch *value) error { return with(branch) })
			return v.step(i) + path, culprit
		}
	}
	return "", v
}
