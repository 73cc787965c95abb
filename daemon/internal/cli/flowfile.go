package cli

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/manifest"
)

// maxRecordSize has room for a pod that thousands of policies isolate. docs/dev/daemon.md states it.
const maxRecordSize = 1 << 20

var (
	// linePrefix is what kubectl logs --prefix and --timestamps, or a container runtime, put before a line.
	linePrefix = regexp.MustCompile(`^(\[pod/\S+\] )?(\d{4}-\S+ (std(out|err) [FP] )?)?`)
	ownMessage = regexp.MustCompile(`^time=\S+ level=`)
	listStart  = regexp.MustCompile(`^\[\s*(\{|$)`)
	// recordStart begins each record that Latch writes, and nothing within one.
	recordStart = []byte(`{"time":`)
)

// blank includes the zeros that a crash can leave in a file.
const blank = " \t\r\n\x00"

// flowFile reads flow records, on one line each or on many as jq prints them.
// It skips text that is not JSON, and refuses JSON that is no record.
type flowFile struct {
	// line is where the latest record, or an error, starts.
	line                 int
	messages, unreadable lineList
}

// lineList counts lines, and keeps the numbers of the first few.
type lineList struct {
	count, last int
	first       []string
}

func (l *lineList) add(line int) {
	if line == l.last {
		return
	}
	l.count, l.last = l.count+1, line
	if len(l.first) < 3 {
		l.first = append(l.first, fmt.Sprint(line))
	}
}

func (l *lineList) String() string {
	text := pick(l.count == 1, "line ", "lines ") + strings.Join(l.first, ", ")
	if more := l.count - len(l.first); more > 0 {
		text += fmt.Sprintf(" and %d more", more)
	}
	return text
}

func (f *flowFile) read(in io.Reader, add func(*adminv1.Flow) error) error {
	next := 1
	scanner := bufio.NewScanner(manifest.UTF8(in))
	scanner.Buffer(make([]byte, 64<<10), maxRecordSize)
	scanner.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		f.line = next
		size, record, err := f.split(data, atEOF)
		next += bytes.Count(data[:size], []byte("\n"))
		// At the end of its input, a Scanner stops at the first step that has no token.
		if record == nil && size > 0 {
			record = []byte{}
		}
		return size, record, err
	})
	for scanner.Scan() {
		if len(scanner.Bytes()) == 0 {
			continue
		}
		flow := &adminv1.Flow{}
		if err := protojson.Unmarshal(scanner.Bytes(), flow); err != nil {
			return err
		}
		if err := add(flow); err != nil {
			return err
		}
	}
	if errors.Is(scanner.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("larger than %d MiB", maxRecordSize>>20)
	}
	return scanner.Err()
}

// split returns the size of the record or other text that data starts with, or 0 if it needs more data to tell.
func (f *flowFile) split(data []byte, atEOF bool) (size int, record []byte, err error) {
	if rest := bytes.TrimLeft(data, blank); len(rest) < len(data) || len(data) == 0 {
		return len(data) - len(rest), nil, nil
	}
	line, _, whole := bytes.Cut(data, []byte("\n"))
	if !whole && !atEOF {
		return 0, nil, nil
	}
	start := 0
	if line[0] != '{' {
		start = len(linePrefix.Find(line))
	}
	text := bytes.TrimRight(line[start:], blank)
	switch {
	case len(text) == 0:
		return len(line), nil, nil
	case text[0] == '{' && json.Valid(text):
		return len(line), text, nil
	case text[0] == '{':
		record, undecided := leadingObject(data[start:])
		if undecided && !atEOF {
			return 0, nil, nil
		}
		if record != nil {
			return start + len(record), record, nil
		}
	case listStart.Match(text):
		return 0, nil, errors.New("it is a list, which `jq '.[]'` takes apart")
	case ownMessage.Match(text):
		f.messages.add(f.line)
		return len(line), nil, nil
	}
	f.unreadable.add(f.line)
	// A writer that was cut off leaves no newline before the next record. A record that is commented out is skipped.
	if i := bytes.LastIndex(text, recordStart); i > 0 && (text[0] == '{' || bytes.ContainsRune(text[:i], '"')) {
		return start + i, nil, nil
	}
	return len(line), nil, nil
}

// leadingObject returns the JSON object that data starts with, unless that is
// broken or is one field of a torn record. More data may change an undecided answer.
func leadingObject(data []byte) (object json.RawMessage, undecided bool) {
	if err := json.NewDecoder(bytes.NewReader(data)).Decode(&object); err != nil {
		return nil, errors.Is(err, io.ErrUnexpectedEOF)
	}
	rest := bytes.TrimLeft(data[len(object):], blank)
	if len(rest) > 0 && bytes.ContainsAny(rest[:1], ",]}") {
		return nil, false
	}
	return object, len(rest) == 0
}
