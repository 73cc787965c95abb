// Package printable keeps text that others wrote from acting on a terminal or a log.
package printable

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
)

// Text returns s as one line of valid UTF-8, with Go's escapes for what is not printable.
func Text(s string) string {
	return escape(s, func(r rune) string { return strings.Trim(strconv.QuoteRune(r), "'") })
}

// JSON escapes what an encoder lets through, such as C1 controls and changes
// of writing direction. The document keeps its meaning and its lines.
func JSON(document []byte) []byte {
	return []byte(escape(string(document), func(r rune) (escaped string) {
		if r == '\n' {
			return "\n"
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			escaped += fmt.Sprintf(`\u%04x`, unit)
		}
		return escaped
	}))
}

func escape(s string, replace func(rune) string) string {
	var out strings.Builder
	out.Grow(len(s))
	for _, r := range s {
		if strconv.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(replace(r))
		}
	}
	return out.String()
}
