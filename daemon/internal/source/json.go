package source

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"strings"
)

func checkJSON(data []byte) *syntaxError {
	decoder := json.NewDecoder(bytes.NewReader(data))
	for {
		err := decoder.Decode(new(json.RawMessage))
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			offset := len(data)
			if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
				offset = int(syntax.Offset)
			}
			return &syntaxError{lineError{lineAt(data, offset-1), err.Error()}}
		}
	}
}

// eachJSON reads a stream that checkJSON has passed. The YAML parser would
// refuse some of JSON's escapes, and objects that merely follow one another.
func eachJSON(data []byte, visit func(*value) error) error {
	r := jsonReader{decoder: json.NewDecoder(bytes.NewReader(data)), data: data, line: 1}
	r.decoder.UseNumber()
	for r.decoder.More() {
		v, err := r.read(0)
		if err != nil {
			return err
		}
		if err := visit(v); err != nil {
			return err
		}
	}
	return nil
}

type jsonReader struct {
	decoder *json.Decoder
	data    []byte
	offset  int64
	line    int
}

func (r *jsonReader) next() (json.Token, error) {
	token, err := r.decoder.Token()
	end := r.decoder.InputOffset()
	r.line += bytes.Count(r.data[r.offset:end], []byte("\n"))
	r.offset = end
	return token, err
}

func (r *jsonReader) read(depth int) (*value, error) {
	token, err := r.next()
	if err != nil {
		return nil, err
	}
	if depth > maxDepth {
		return nil, tooDeep(r.line)
	}
	v := &value{line: r.line}
	switch token {
	case json.Delim('{'):
		v.shape = mapping
	case json.Delim('['):
		v.shape = sequence
	default:
		// To kubectl, as to YAML, 80.0 is a whole number.
		if number, ok := token.(json.Number); ok {
			token = json.Number(strings.TrimSuffix(number.String(), ".0"))
		}
		text, err := json.Marshal(token)
		v.json = string(text)
		return v, err
	}
	for r.decoder.More() {
		var key json.Token
		if v.shape == mapping {
			if key, err = r.next(); err != nil {
				return nil, err
			}
		}
		member, err := r.read(depth + 1)
		if err != nil {
			return nil, err
		}
		member.key, _ = key.(string)
		v.members = append(v.members, member)
	}
	if _, err := r.next(); err != nil {
		return nil, err
	}
	return v, v.checkKeys()
}
