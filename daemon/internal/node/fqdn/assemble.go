package fqdn

import (
	"net/netip"
	"slices"
	"time"
)

// Bounds on what resolvers can make us hold.
const (
	maxBuffers    = 1024
	maxEarlyParts = 64
	maxEarlyBytes = 1 << 16
	maxDatagram   = 1 << 16
)

// buffers puts TCP connections, or fragmented packets, back in order.
type buffers map[bufferKey]*buffer

type bufferKey struct {
	from, to netip.AddrPort
	id       uint32
}

type buffer struct {
	first, next uint32 // the position of the first byte ever, and the one after data
	data        []byte
	early       []part // arrived ahead of a gap
	ending      bool   // the last part has arrived
	used        time.Time
}

type part struct {
	at   uint32
	data []byte
}

// open starts a buffer, if need be in place of the one that has been idle longest.
func (all buffers) open(key bufferKey, first uint32) {
	delete(all, key)
	if len(all) >= maxBuffers {
		idlest, since := key, time.Now()
		for other, b := range all {
			if !b.used.After(since) {
				idlest, since = other, b.used
			}
		}
		delete(all, idlest)
	}
	all[key] = &buffer{first: first, next: first}
}

// add returns the part's buffer, or nil if it has none. It closes the buffer
// once that has all its parts, or too many behind a gap.
func (all buffers) add(key bufferKey, p part, last bool) *buffer {
	b := all[key]
	if b == nil {
		return nil
	}
	b.used, b.ending = time.Now(), b.ending || last
	if len(p.data) > 0 || last {
		b.early = append(b.early, part{p.at, slices.Clone(p.data)})
	}
	// Positions wrap around, so only their differences count.
	slices.SortFunc(b.early, func(x, y part) int { return int(int32(x.at - y.at)) })
	for len(b.early) > 0 && int32(b.early[0].at-b.next) <= 0 {
		p := b.early[0]
		fresh := p.data[min(int(b.next-p.at), len(p.data)):]
		b.data, b.next, b.early = append(b.data, fresh...), b.next+uint32(len(fresh)), slices.Delete(b.early, 0, 1)
	}
	waiting := 0
	for _, p := range b.early {
		waiting += len(p.data)
	}
	if b.complete() || len(b.early) > maxEarlyParts || waiting > maxEarlyBytes {
		delete(all, key)
	}
	return b
}

func (b *buffer) complete() bool { return b.ending && len(b.early) == 0 }

// defragment returns the whole packet that p completes, or else one without a
// payload. A first fragment is returned as it is: the others may have overtaken
// it, and then they never come here.
func (all buffers) defragment(p packet) packet {
	key := bufferKey{netip.AddrPortFrom(p.from, 0), netip.AddrPortFrom(p.to, 0), p.id}
	if p.offset == 0 {
		if p.more {
			all.open(key, 0)
			all.add(key, part{0, p.payload}, false)
		}
		return p
	}
	if int(p.offset)+len(p.payload) > maxDatagram {
		return packet{}
	}
	b := all.add(key, part{p.offset, p.payload}, !p.more)
	if b == nil || !b.complete() {
		return packet{}
	}
	return packet{from: p.from, to: p.to, protocol: p.protocol, payload: b.data}
}

// messages returns the DNS messages that a TCP segment completes. A connection
// whose start was missed has none: a guess at where one begins could land in a
// TXT record, in which any zone's owner can write a whole message.
func (all buffers) messages(s segment) (messages [][]byte) {
	key := bufferKey{from: s.from, to: s.to}
	if s.syn {
		s.seq++
		if all[key] == nil || all[key].first != s.seq {
			all.open(key, s.seq)
		}
	}
	b := all.add(key, part{s.seq, s.payload}, s.end)
	for b != nil && len(b.data) >= 2 {
		end := 2 + int(be.Uint16(b.data))
		if end > len(b.data) {
			break
		}
		messages, b.data = append(messages, b.data[2:end]), b.data[end:]
	}
	return messages
}
