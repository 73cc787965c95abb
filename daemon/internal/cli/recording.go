package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
	"github.com/latch-policy/latch/daemon/internal/manifest"
)

// record gathers the connections in files or, with none, those that the daemons know of.
// It fails if one does not answer, since its pods' traffic would be forbidden.
func (a *app) record(ctx context.Context, input *modelSource, files []string) (*analyze.Recording, error) {
	recording := &analyze.Recording{}
	switch {
	case slices.Contains(files, "-") && slices.Contains(input.files, "-"):
		return nil, errors.New("standard input can hold the cluster or the flows, not both")
	case len(files) > 0:
		for _, path := range files {
			if err := a.readFlows(recording, path); err != nil {
				return nil, err
			}
		}
		return recording, nil
	case !input.live():
		return nil, errors.New("there is no daemon to ask for flows: name a file of them with --flows")
	}
	connections, err := a.connections(ctx, nil)
	if err != nil {
		return nil, err
	}
	flows, err := a.recentFlows(ctx, &adminv1.StreamFlowsRequest{})
	for _, c := range connections {
		err = errors.Join(err, recording.AddConnection(c))
	}
	for _, flow := range flows {
		err = errors.Join(err, recording.Add(flow))
	}
	return recording, err
}

func (a *app) readFlows(recording *analyze.Recording, path string) error {
	in := a.stdin
	if path == "-" {
		path = "standard input"
	} else {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		in = file
	}
	defer a.errOut.progressf("")
	count := 0
	line, err := eachRecord(in, func(flow *adminv1.Flow) error {
		count++
		if count%20000 == 0 {
			a.errOut.progressf("read %d records of %s", count, path)
		}
		return recording.Add(flow)
	})
	if err != nil {
		// protojson writes some spaces as no-break ones.
		cause := strings.Join(strings.Fields(fmt.Sprintf("%.300v", err)), " ")
		return fmt.Errorf("%s:%d: not a flow record as `flows -o json` prints them: %s", path, line, cause)
	}
	return nil
}

// maxRecordSize has room for a pod that thousands of policies isolate. docs/dev/daemon.md states it.
const maxRecordSize = 1 << 20

// eachRecord reads flow records, on one line each or on many as jq prints them.
// An error comes with the line on which its record starts.
func eachRecord(in io.Reader, add func(*adminv1.Flow) error) (line int, err error) {
	newlines := func(text []byte) int { return bytes.Count(text, []byte("\n")) }
	var pending bytes.Buffer // what the decoder has read since the last record
	bounded := &io.LimitedReader{R: io.TeeReader(manifest.UTF8(in), &pending)}
	decoder := json.NewDecoder(bounded)
	for line = 1; ; {
		bounded.N = int64(maxRecordSize - pending.Len())
		start := decoder.InputOffset()
		var text json.RawMessage
		err := decoder.Decode(&text)
		line += newlines(pending.Bytes()[:pending.Len()-len(bytes.TrimLeft(pending.Bytes(), " \t\r\n"))])
		switch {
		case bounded.N == 0 && (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)):
			return line, fmt.Errorf("larger than %d MiB", maxRecordSize>>20)
		case errors.Is(err, io.EOF):
			return line, nil
		case err != nil:
			return line, err
		case text[0] == '[':
			return line, errors.New("it is a list, which `jq '.[]'` takes apart")
		}
		flow := &adminv1.Flow{}
		if err := protojson.Unmarshal(text, flow); err != nil {
			return line, err
		}
		if err := add(flow); err != nil {
			return line, err
		}
		pending.Next(int(decoder.InputOffset() - start))
		line += newlines(text)
	}
}
