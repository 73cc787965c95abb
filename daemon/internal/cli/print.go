package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"text/tabwriter"

	"golang.org/x/term"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/latch-policy/latch/daemon/internal/wire"
	"github.com/latch-policy/latch/internal/printable"
)

// printer writes all output. It escapes all that it prints, since
// names and labels are written by others, and keeps its first error for Run.
type printer struct {
	w io.Writer

	mu  sync.Mutex
	err error
}

func (p *printer) failure() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err
}

func (p *printer) terminal() bool {
	f, ok := p.w.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

func (p *printer) write(data []byte, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err == nil && err == nil {
		_, err = p.w.Write(data)
	}
	if p.err == nil {
		p.err = err
	}
}

// linef prints exactly one line.
func (p *printer) linef(format string, args ...any) {
	p.write([]byte(printable.Text(fmt.Sprintf(format, args...))+"\n"), nil)
}

// lines prints text and keeps its line breaks.
func (p *printer) lines(text string) {
	for line := range strings.SplitSeq(strings.TrimRight(text, "\n"), "\n") {
		p.linef("%s", strings.ReplaceAll(line, "\t", "  "))
	}
}

// table prints rows in aligned columns.
func (p *printer) table(rows [][]string) {
	var buf bytes.Buffer
	tw := tabwriter.NewWriter(&buf, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = printable.Text(cell)
		}
		fmt.Fprintln(tw, strings.Join(cells, "\t"))
	}
	err := tw.Flush()
	p.write(buf.Bytes(), err)
}

// message prints m as a JSON document that spells out false, zero and empty.
func (p *printer) message(m proto.Message) {
	raw, err := protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(m)
	if err != nil {
		p.write(nil, err)
		return
	}
	p.document(json.RawMessage(raw))
}

// document prints v as a JSON document.
func (p *printer) document(v any) {
	var buf bytes.Buffer
	encoder := json.NewEncoder(&buf)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(v)
	p.write(printable.JSON(buf.Bytes()), err)
}

// record prints m as one line of JSON.
func (p *printer) record(m proto.Message) { p.write(wire.Line(m)) }

// progressf shows a line that the next one replaces, if a person is watching.
// An empty line clears it.
func (p *printer) progressf(format string, args ...any) {
	if p.terminal() {
		p.write([]byte("\r\x1b[K"+printable.Text(fmt.Sprintf(format, args...))), nil)
	}
}
