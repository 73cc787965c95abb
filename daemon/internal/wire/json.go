package wire

import (
	"bytes"
	"encoding/json"
	"fmt"
	"unicode"
	"unicode/utf16"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// Line returns m as one line of JSON, without the fields that are empty.
func Line(m proto.Message) ([]byte, error) {
	raw, err := protojson.Marshal(m)
	if err != nil {
		return nil, err
	}
	// protojson varies its spacing on purpose, which would defeat grep.
	var compact bytes.Buffer
	if err := json.Compact(&compact, raw); err != nil {
		return nil, err
	}
	return append(Printable(compact.Bytes()), '\n'), nil
}

// Printable escapes what JSON lets through but a terminal would act on, such
// as C1 controls and changes of writing direction.
func Printable(document []byte) []byte {
	out := make([]byte, 0, len(document)+1)
	for _, r := range string(document) {
		if r == '\n' || unicode.IsPrint(r) {
			out = append(out, string(r)...)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	return out
}
