package hubv1

import (
	"bytes"
	"compress/flate"
	"io"
	"sync"

	"google.golang.org/protobuf/proto"
)

// maxBatch bounds what one FollowResponse expands to.
const maxBatch = 256 << 20

// A compressor's tables take a megabyte, and a replica sends many batches a second.
var (
	compressors = sync.Pool{New: func() any {
		w, _ := flate.NewWriter(nil, flate.DefaultCompression) // only a wrong level fails
		return w
	}}
	expanders = sync.Pool{New: func() any { return flate.NewReader(nil) }}
)

// Compress returns the batch as a FollowResponse holds it.
func (b *Batch) Compress() ([]byte, error) {
	plain, err := proto.MarshalOptions{Deterministic: true}.Marshal(b)
	if err != nil {
		return nil, err
	}
	var out bytes.Buffer
	w := compressors.Get().(*flate.Writer)
	defer compressors.Put(w)
	w.Reset(&out)
	_, _ = w.Write(plain) // Close repeats its error
	err = w.Close()
	return bytes.Clone(out.Bytes()), err
}

// Expand returns the response's batch, which may be empty.
func (r *FollowResponse) Expand() (*Batch, error) {
	batch := &Batch{}
	if len(r.Batch) == 0 {
		return batch, nil
	}
	expander := expanders.Get().(io.Reader)
	defer expanders.Put(expander)
	if err := expander.(flate.Resetter).Reset(bytes.NewReader(r.Batch), nil); err != nil {
		return nil, err
	}
	plain, err := io.ReadAll(io.LimitReader(expander, maxBatch))
	if err != nil {
		return nil, err
	}
	return batch, proto.Unmarshal(plain, batch)
}
