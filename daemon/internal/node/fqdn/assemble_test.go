package fqdn

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

func framed(message []byte) []byte {
	return append(be.AppendUint16(nil, uint16(len(message))), message...)
}

func synTo(port uint16, seq uint32) segment {
	return segment{from: resolver4, to: netip.AddrPortFrom(pod4.Addr(), port), seq: seq, syn: true}
}

func dataAfter(syn segment, offset int, payload []byte) segment {
	return segment{from: syn.from, to: syn.to, seq: syn.seq + 1 + uint32(offset), payload: payload}
}

func TestAStreamYieldsEachMessageAsSoonAsThePodCouldReadIt(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		var want [][]byte
		var stream []byte
		var ends []int
		for i := range 4 {
			want = append(want, bytes.Repeat([]byte{byte(i)}, random.IntN(40)))
			stream = append(stream, framed(want[i])...)
			ends = append(ends, len(stream))
		}
		// Sequence numbers wrap in mid-stream. Segments overlap, repeat and come in any order.
		syn := synTo(1, -uint32(random.IntN(len(stream))))
		parts := []segment{syn}
		for at := 0; at < len(stream); {
			start, end := max(at-random.IntN(4), 0), min(at+1+random.IntN(20), len(stream))
			parts, at = append(parts, slices.Repeat([]segment{dataAfter(syn, start, stream[start:end])}, 1+random.IntN(2))...), end
		}
		random.Shuffle(len(parts), func(i, j int) { parts[i], parts[j] = parts[j], parts[i] })

		all, arrived := buffers{}, make([]bool, len(stream)+1)
		got := all.messages(syn)
		for _, s := range parts {
			for i := range s.payload {
				arrived[int(s.seq-syn.seq-1)+i] = true
			}
			s.payload = slices.Clone(s.payload)
			got = append(got, all.messages(s)...)
			clear(s.payload) // the tap's buffer is used again
			readable, _ := slices.BinarySearch(ends, slices.Index(arrived, false)+1)
			if !slices.EqualFunc(got, want[:readable], bytes.Equal) {
				t.Fatalf("seed %d: got %v, want %v", seed, got, want[:readable])
			}
		}
	}
}

func TestAStreamEndsOnlyWhenAllBeforeItsEndHasArrived(t *testing.T) {
	all, syn, data := buffers{}, synTo(1, 100), framed([]byte("last"))
	fin := dataAfter(syn, len(data), nil)
	fin.end = true
	all.messages(syn)
	all.messages(fin)
	if got := all.messages(dataAfter(syn, 0, data)); len(got) != 1 || len(all) != 0 {
		t.Errorf("got %q, and %d buffers are left", got, len(all))
	}
}

func TestAStreamWhoseStartWasMissedTeachesNothing(t *testing.T) {
	if got := (buffers{}).messages(dataAfter(synTo(1, 100), 0, framed([]byte("inside a TXT record")))); got != nil {
		t.Errorf("got %q", got)
	}
}

func TestANewConnectionOnOldPortsStartsAfresh(t *testing.T) {
	all, old, syn := buffers{}, synTo(1, 100), synTo(1, 9000)
	for _, s := range []segment{old, dataAfter(old, 0, []byte{0, 9, 1}), syn} {
		all.messages(s)
	}
	if got := all.messages(dataAfter(syn, 0, framed([]byte("new")))); len(got) != 1 || string(got[0]) != "new" {
		t.Errorf("got %q", got)
	}
}

func TestIdleStreamsMakeWayForBusyOnes(t *testing.T) {
	all, busy, data := buffers{}, synTo(0, 0), framed([]byte("x"))
	all.messages(busy)
	for i := range 2 * maxBuffers {
		all.messages(synTo(uint16(1+i), 0))
		if got := all.messages(dataAfter(busy, i*len(data), data)); len(got) != 1 || len(all) > maxBuffers {
			t.Fatalf("after %d other streams: got %q, with %d buffers", i+1, got, len(all))
		}
	}
}

func TestAGapThatNeverFillsEndsItsStream(t *testing.T) {
	for size, count := range map[int]int{1: maxEarlyParts, maxEarlyBytes / 4: 4} {
		all, syn := buffers{}, synTo(1, 0)
		all.messages(syn)
		for i := range count + 1 {
			all.messages(dataAfter(syn, 1+i*size, make([]byte, size)))
			if (len(all) == 1) != (i < count) {
				t.Fatalf("%d buffers after %d early segments of %d bytes", len(all), i+1, size)
			}
		}
	}
}
