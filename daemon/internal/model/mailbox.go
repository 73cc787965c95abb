package model

import "sync"

// A Mailbox merges updates until their reader is ready, so that a slow reader delays no writer.
type Mailbox struct {
	// Filled is signalled after each Put.
	Filled chan struct{}

	mu      sync.Mutex
	pending *Update
}

// NewMailbox returns an empty one.
func NewMailbox() *Mailbox { return &Mailbox{Filled: make(chan struct{}, 1)} }

// Put adds an update.
func (m *Mailbox) Put(u Update) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pending == nil {
		m.pending = new(NewUpdate())
	}
	m.pending.Merge(u)
	if len(m.Filled) == 0 {
		m.Filled <- struct{}{}
	}
}

// Take returns all that was put since the last call, or nil.
func (m *Mailbox) Take() *Update {
	m.mu.Lock()
	defer m.mu.Unlock()
	u := m.pending
	m.pending = nil
	return u
}
