package manifest

import (
	"slices"
	"strings"
	"unicode"
)

// defused returns v without the scalars that would take hours and gigabytes to
// decode as a resource quantity, or v itself if it has none. Only the decoder
// knows which fields are quantities: "12e45678" is a fine label.
func (v *value) defused() *value {
	out := v
	if isVast(v.json) {
		out = &value{line: v.line, key: v.key, json: `"out of range"`}
	}
	for i, m := range v.members {
		if safe := m.defused(); safe != m {
			if out == v {
				out = &value{line: v.line, key: v.key, shape: v.shape, members: slices.Clone(v.members)}
			}
			out.members[i] = safe
		}
	}
	return out
}

// isVast reports whether text starts with over 100 digits, or an exponent of over three.
func isVast(text string) bool {
	digits := func(s string) int { return len(s) - len(strings.TrimLeft(s, "0123456789.")) }
	text = strings.TrimLeftFunc(text, func(r rune) bool { return r == '"' || r == '+' || r == '-' || unicode.IsSpace(r) })
	n := digits(text)
	return n > 100 || n < len(text) && (text[n] == 'e' || text[n] == 'E') && digits(strings.TrimLeft(text[n+1:], "+-0")) > 3
}
