package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"iter"

	"github.com/latch-policy/latch/internal/printable"
)

// longList marks the place in a document at which printLong writes a list.
const longList = "(the list)"

// printLong prints a JSON document that has longList as the value of a top-level
// field other than the last. It writes items there, without holding them all in memory.
func printLong[T any](ctx context.Context, p *printer, document any, items iter.Seq[T]) error {
	var whole, batch bytes.Buffer
	(&printer{w: &whole}).document(document)
	// No other value can match, since only a top-level field is followed by one with this indentation.
	before, after, _ := bytes.Cut(whole.Bytes(), []byte(`: "`+longList+"\",\n  \""))
	batch.Write(before)
	batch.WriteString(": [")
	flush := func() {
		p.write(printable.JSON(batch.Bytes()), nil)
		batch.Reset()
	}
	encoder := json.NewEncoder(&batch)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("    ", "  ")
	separator, end := "\n    ", "],"
	for item := range items {
		if err := errors.Join(ctx.Err(), p.failure()); err != nil {
			return err
		}
		batch.WriteString(separator)
		if err := encoder.Encode(item); err != nil {
			return err
		}
		batch.Truncate(batch.Len() - len("\n"))
		separator, end = ",\n    ", "\n  ],"
		if batch.Len() > 1<<16 {
			flush()
		}
	}
	batch.WriteString(end + "\n  \"")
	batch.Write(after)
	flush()
	return nil
}
