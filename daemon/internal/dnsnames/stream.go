package dnsnames

import (
	"encoding/binary"
	"net/netip"
	"slices"
)

// Bounds on what resolvers' TCP connections can make us hold.
const (
	maxStreams       = 1024
	maxEarlySegments = 64
)

// streams cuts resolvers' TCP connections into messages.
type streams map[[2]netip.AddrPort]*stream

type stream struct {
	next    uint32 // the sequence number after partial
	partial []byte
	early   []segment // arrived ahead of a gap
}

// messages returns the messages that a segment completes.
func (all streams) messages(s segment) (messages [][]byte) {
	key := [2]netip.AddrPort{s.from, s.to}
	st := all[key]
	if s.syn {
		st, s.seq = nil, s.seq+1
	}
	if st == nil {
		// In a connection whose start we missed, only a whole message shows where one begins.
		whole := len(s.payload) > 2 && int(binary.BigEndian.Uint16(s.payload)) == len(s.payload)-2
		if !s.syn && !whole {
			return nil
		}
		for victim := range all {
			if len(all) < maxStreams {
				break
			}
			delete(all, victim)
		}
		st = &stream{next: s.seq}
		all[key] = st
	}
	if len(s.payload) > 0 {
		s.payload = slices.Clone(s.payload)
		st.early = append(st.early, s)
		st.assemble()
	}
	for len(st.partial) >= 2 {
		end := 2 + int(binary.BigEndian.Uint16(st.partial))
		if end > len(st.partial) {
			break
		}
		messages, st.partial = append(messages, st.partial[2:end]), st.partial[end:]
	}
	if s.end && len(st.early) == 0 || len(st.early) > maxEarlySegments {
		delete(all, key)
	}
	return messages
}

// assemble moves the segments that no gap holds back into partial.
func (st *stream) assemble() {
	slices.SortFunc(st.early, func(a, b segment) int { return int(int32(a.seq - b.seq)) })
	for len(st.early) > 0 && int32(st.early[0].seq-st.next) <= 0 {
		s := st.early[0]
		fresh := s.payload[min(int(st.next-s.seq), len(s.payload)):]
		st.partial, st.next, st.early = append(st.partial, fresh...), st.next+uint32(len(fresh)), st.early[1:]
	}
}
