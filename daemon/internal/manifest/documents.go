package manifest

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// maxFileSize has room for 10,000 pods as kubectl prints them in JSON.
const maxFileSize = 128 << 20

var (
	errTooLarge = fmt.Errorf("larger than %d MiB: split it into several files", maxFileSize>>20)
	errEmpty    = errors.New("the file is empty, as after a failed export: restore it, delete it, or put a comment in it")
)

// UTF8 drops a byte-order mark, and decodes UTF-16 that has one.
func UTF8(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(unicode.UTF8.NewDecoder()))
}

// readText returns all of r as UTF-8.
func readText(r io.Reader) ([]byte, error) {
	text, err := io.ReadAll(io.LimitReader(UTF8(r), maxFileSize+1))
	if len(text) > maxFileSize {
		return nil, errTooLarge
	}
	return text, err
}

// document is a YAML or JSON document, or an item of a list in one.
type document struct {
	// place locates it in errors, where it has no name.
	place string
	json  []byte
	// keys is set for YAML, whose duplicate keys are missing from json. See parseYAML.
	keys []byte
	// plain is set in place of keys if there are no duplicates, and numbers are as kubectl sends them.
	plain bool
	at    position
}

// origin returns the Origin of the document's object, less its file.
func (doc document) origin(annotations ...map[string]string) *model.Origin {
	return &model.Origin{Annotations: model.OwnAnnotations(annotations...), Locate: doc.at.line}
}

// splitDocuments reads a stream of JSON values or of YAML documents.
func splitDocuments(text []byte) ([]document, error) {
	docs, notJSON := splitJSON(text)
	if notJSON == nil {
		return docs, nil
	}
	docs, err := splitYAML(text)
	if err != nil && utilyaml.IsJSONBuffer(text) {
		return nil, fmt.Errorf("%w; %w", notJSON, err)
	}
	return docs, err
}

func splitJSON(text []byte) ([]document, error) {
	var docs []document
	decoder := json.NewDecoder(bytes.NewReader(text))
	line, counted := 1, int64(0)
	lineAt := func(offset int64) int {
		line += countLines(text[counted:offset])
		counted = offset
		return line
	}
	for {
		var value json.RawMessage
		err := decoder.Decode(&value)
		if errors.Is(err, io.EOF) {
			return docs, nil
		}
		if err != nil {
			// A Decoder's offsets leave out white space between values.
			offset := int64(len(text))
			if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(text[decoder.InputOffset():], &value)); ok {
				offset = decoder.InputOffset() + syntax.Offset
			}
			return nil, fmt.Errorf("json: line %d: %w", lineAt(offset), err)
		}
		// Indentation is most of what kubectl prints, and each later pass would scan it.
		var compact bytes.Buffer
		if err := json.Compact(&compact, value); err != nil {
			return nil, err
		}
		start := decoder.InputOffset() - int64(len(value))
		first := lineAt(start)
		docs = append(docs, document{place: placeAt(first), json: compact.Bytes(), at: newPosition(text[start:decoder.InputOffset()], first)})
	}
}

func splitYAML(text []byte) ([]document, error) {
	var docs []document
	// The reader can drop a last line that has no newline.
	reader := utilyaml.NewYAMLReader(bufio.NewReader(io.MultiReader(bytes.NewReader(text), strings.NewReader("\n"))))
	for line := 1; ; {
		part, err := reader.Read()
		if errors.Is(err, io.EOF) {
			return docs, nil
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", placeAt(line), err)
		}
		tree, err := parseYAML(part)
		if err != nil {
			// With blank lines before it, the parser's line number is the file's.
			_, inFile := parseYAML(append(bytes.Repeat([]byte("\n"), line-1), part...))
			return nil, fmt.Errorf("%s: %w", placeAt(line), cmp.Or(inFile, err))
		}
		doc := document{place: placeAt(line), json: plainJSON(part, tree), at: newPosition(part, line)}
		doc.plain = doc.json != nil
		if !doc.plain {
			doc.keys = appendKeys(nil, tree)
			doc.json, err = yaml.YAMLToJSON(part)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", placeAt(line), err)
		}
		docs = append(docs, doc)
		line += countLines(part) + 1
	}
}

func countLines(text []byte) int { return bytes.Count(text, []byte("\n")) }

func placeAt(line int) string { return fmt.Sprintf("document at line %d", line) }
