package compile

import (
	"crypto/sha256"
	"encoding/binary"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Salt keys the hashes that name things, so that no tenant can craft a collision.
type Salt [16]byte

// Owner returns the number that stands for a pod.
func (s Salt) Owner(pod model.PodID) tables.Owner { return s.hasher("pod").owner(pod) }

func (h *hasher) owner(pod model.PodID) tables.Owner {
	h.text(pod.Namespace, pod.Name, pod.UID)
	return tables.Owner(h.sum())
}

// hasher collects values in a form that no other sequence of values has.
type hasher []byte

func (s Salt) hasher(kind string) *hasher {
	h := append(make(hasher, 0, 256), s[:]...)
	h.text(kind)
	return &h
}

// hasher is Salt.hasher without the allocation. It is good until the next call.
func (c *Compiler) hasher(kind string) *hasher {
	c.scratch = append(c.scratch[:0], c.salt[:]...)
	c.scratch.text(kind)
	return &c.scratch
}

// sum is never zero, and leaves the two low bits for flags.
func (h *hasher) sum() uint64 {
	sum := sha256.Sum256(*h)
	return binary.LittleEndian.Uint64(sum[:])&^3 | 4
}

func (h *hasher) number(numbers ...uint64) {
	for _, n := range numbers {
		*h = binary.AppendUvarint(*h, n)
	}
}

func (h *hasher) flag(flags ...bool) {
	for _, f := range flags {
		if f {
			h.number(1)
		} else {
			h.number(0)
		}
	}
}

func (h *hasher) text(texts ...string) {
	for _, t := range texts {
		h.number(uint64(len(t)))
		*h = append(*h, t...)
	}
}

func (h *hasher) namedPorts(ports []model.NamedPort) {
	h.number(uint64(len(ports)))
	for _, p := range ports {
		h.text(p.Name)
		h.number(uint64(p.Protocol), uint64(p.Port))
	}
}

func (h *hasher) selector(s labels.Selector) {
	h.flag(s != nil)
	if s == nil {
		return
	}
	requirements, selectable := s.Requirements()
	h.flag(selectable)
	texts := make([]string, len(requirements))
	for i, r := range requirements {
		var one hasher
		one.text(r.Key(), string(r.Operator()))
		one.text(r.Values().List()...)
		texts[i] = string(one)
	}
	slices.Sort(texts)
	h.number(uint64(len(texts)))
	h.text(texts...)
}

func (h *hasher) rule(r *model.Rule) {
	h.text(r.Name)
	h.flag(r.AnyPeer, r.AnyPort)
	h.number(uint64(r.Action), uint64(len(r.Peers)), uint64(len(r.Ports)))
	for _, peer := range r.Peers {
		h.peer(peer)
	}
	for _, port := range r.Ports {
		h.text(port.Name)
		h.number(uint64(port.Protocol), uint64(port.First), uint64(port.Last))
	}
}

func (h *hasher) peer(p model.Peer) {
	h.flag(p.Pods != nil, p.Block != nil)
	h.text(p.Domain)
	h.selector(p.Nodes)
	if p.Pods != nil {
		h.text(p.Pods.Namespace)
		h.selector(p.Pods.Namespaces)
		h.selector(p.Pods.Pods)
	}
	if p.Block != nil {
		h.text(p.Block.Net.String())
		h.number(uint64(len(p.Block.Except)))
		for _, hole := range p.Block.Except {
			h.text(hole.String())
		}
	}
}
