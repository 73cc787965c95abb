package manifest

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limits on one manifest. docs/limits.md states them.
const (
	maxFileSize  = 128 << 20
	maxValues    = 8_000_000
	maxPieces    = 200_000
	maxDepth     = 100
	maxAliasSize = 16 << 20
	// These two are for a piece.
	maxObjectSize   = 8 << 20
	maxObjectValues = 200_000
	// maxPodValues is for all kinds but policies. There a value can decode to 400 bytes.
	maxPodValues = 50_000
	// maxHeadSize bounds what is read again with each item of a long list.
	maxHeadSize = 4 << 10
	// maxKept bounds the model of a file, as keptValues counts it.
	maxKept = 1_000_000
	// valueSize is what a value costs beside its text, when an alias repeats it.
	valueSize = 16
)

var (
	errTooLarge = fmt.Errorf("larger than %d MiB: split it into several files", maxFileSize>>20)
	errTooMany  = fmt.Errorf("more than %d million values: split it into several files", maxValues/1_000_000)
)

func tooDeep(line int) error { return errorAt(line, "nested more than %d deep", maxDepth) }

func readLimited(r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, errTooLarge
	}
	return data, err
}

// countValues counts the marks that can start a value or a comment, in text
// too. A parser cannot be asked: it would first spend the memory.
func countValues(data []byte) (n int) {
	for i, c := range data {
		switch c {
		case ',', '[', '{', '?':
			n++
		case '#':
			if i == 0 || data[i-1] != '#' {
				n++
			}
		case ':', '-':
			// YAML takes some characters beyond ASCII for line breaks.
			if i+1 == len(data) || data[i+1] <= ' ' || data[i+1] > '~' {
				n++
			}
		}
	}
	return n
}

// UTF8 decodes text that may be UTF-16, and drops its byte-order mark.
func UTF8(r io.Reader) io.Reader {
	in, unmarked := bufio.NewReader(r), unicode.UTF8
	switch head, err := in.Peek(2); {
	case err != nil:
	case head[0] != 0 && head[1] == 0:
		unmarked = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case head[0] == 0 && head[1] != 0:
		unmarked = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	}
	return transform.NewReader(in, unicode.BOMOverride(unmarked.NewDecoder()))
}

func toUTF8(data []byte) ([]byte, error) {
	if utf8.Valid(data) && !bytes.Contains(data, []byte("\ufeff")) && bytes.IndexByte(data, 0) < 0 {
		return data, nil
	}
	data, err := readLimited(UTF8(bytes.NewReader(data)))
	// Files that were joined keep their byte-order marks.
	out := data[:0]
	for line := range bytes.Lines(data) {
		out = append(out, bytes.TrimPrefix(line, []byte("\ufeff"))...)
	}
	return out, err
}

// startsAsJSON is not proof, since YAML may start so too.
var startsAsJSON = regexp.MustCompile(`^[\s\[]*(\[|\{\s*["}])`)

// eachDocument calls use for the documents of a YAML or JSON stream. A long list comes as many short ones.
func eachDocument(data []byte, use func(*value) error) error {
	data, err := toUTF8(data)
	if err != nil {
		return err
	}
	if countValues(data) > maxValues {
		return errTooMany
	}
	pieces := 0
	visit := func(v *value) error {
		if pieces++; pieces > maxPieces {
			return errorAt(v.line, "more than %d documents and items: split it into several files", maxPieces)
		}
		return use(v)
	}
	err = eachYAMLOrJSON(data, visit)
	if fault, ok := errors.AsType[*syntaxError](err); ok {
		fault.text += likelyCause(data, fault.line)
	}
	return err
}

func eachYAMLOrJSON(data []byte, visit func(*value) error) error {
	if !startsAsJSON.Match(data) {
		return eachYAML(data, visit)
	}
	notJSON := checkJSON(data)
	if notJSON == nil {
		return eachJSON(data, visit)
	}
	if first, _ := nextJSON(piece{data, 1}, ""); !first.fits() {
		return notJSON // As YAML it would only be too large.
	}
	err := eachYAML(data, visit)
	// If it is neither, the reader that came further knows what was meant.
	if notYAML, ok := errors.AsType[*syntaxError](err); ok && notYAML.line <= notJSON.line {
		return notJSON
	}
	return err
}

// syntaxError is a fault that keeps a parser from going on.
type syntaxError struct{ lineError }

// slips are what a parser's message does not name, and an editor may not show.
var slips = []struct {
	pattern *regexp.Regexp
	cause   string
}{
	{regexp.MustCompile("^\\s*```"), "is a Markdown fence: delete it"},
	{regexp.MustCompile(`^\s*(//|/\*)`), "is a comment of a kind that neither YAML nor JSON has"},
	{regexp.MustCompile(`^[^#"']*\x{a0}`), "has a no-break space: type a plain one"},
	{regexp.MustCompile(`^ *\t\s*[^\s"{}\[\]]`), "is indented with a tab: use spaces"},
}

// likelyCause looks for a slip in the line of a fault, and in the two before it.
func likelyCause(data []byte, faulty int) (cause string) {
	n := 0
	for line := range bytes.Lines(data) {
		if n++; n > faulty {
			break
		}
		for _, slip := range slips {
			if n >= faulty-2 && slip.pattern.Match(line[:min(len(line), 1000)]) {
				cause = fmt.Sprintf(" (line %d %s)", n, slip.cause)
			}
		}
	}
	return cause
}

// lineAt returns the line on which data's byte at offset stands.
func lineAt(data []byte, offset int) int {
	return 1 + bytes.Count(data[:min(max(offset, 0), len(data))], []byte("\n"))
}

// blank reports whether data is only white space, in whichever encoding.
func blank(data []byte) bool {
	for text := bufio.NewReader(UTF8(bytes.NewReader(data))); ; {
		if c, err := text.ReadByte(); err != nil || c > ' ' {
			return err != nil
		}
	}
}
