package datapath

import (
	"errors"
	"io/fs"
	"os"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

// links are the pinned links. A pin keeps a link while no daemon runs. The
// descriptor held here keeps it attached if someone deletes the pin.
type links struct {
	pins pins

	mu   sync.Mutex
	held map[string]link.Link // by the pin's name
}

func newLinks(p pins) *links { return &links{pins: p, held: map[string]link.Link{}} }

// open returns a link, or nil if there is none of that name. The caller holds mu.
func (ls *links) open(name string) (link.Link, error) {
	if l := ls.held[name]; l != nil {
		return l, nil
	}
	l, err := link.LoadPinnedLink(ls.pins.linkPath(name), nil)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err == nil {
		ls.held[name] = l
	}
	return l, err
}

// info describes a link, or returns nil if there is none of that name.
func (ls *links) info(name string) (*link.Info, error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	l, err := ls.open(name)
	if l == nil {
		return nil, err
	}
	return l.Info()
}

// update gives a link another program.
func (ls *links) update(name string, program *ebpf.Program) error {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	l, err := ls.open(name)
	if l == nil {
		return errors.Join(err, fs.ErrNotExist)
	}
	return l.Update(program)
}

// put takes over a new link, in place of any of that name. It holds the link even if pinning fails.
func (ls *links) put(name string, l link.Link) error {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.release(name)
	ls.held[name] = l
	return repin(l, ls.pins.linkPath(name))
}

// swap is put, and returns once the link that it replaces is detached. Without a pin, that would happen only later.
func (ls *links) swap(name string, l link.Link) error {
	ls.mu.Lock()
	old := ls.held[name]
	ls.held[name] = l
	err := repin(l, ls.pins.linkPath(name))
	ls.mu.Unlock()
	if old == nil {
		return err
	}
	defer old.Close()
	if err != nil {
		return err // the old pin still holds the old link, should the daemon stop
	}
	return old.Detach()
}

// drop lets a link go if unwanted says so. The kernel frees it later, which is much quicker than detaching.
func (ls *links) drop(name string, unwanted func(*link.Info) bool) error {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	l, err := ls.open(name)
	if l == nil {
		return err
	}
	info, err := l.Info()
	if err != nil || !unwanted(info) {
		return err
	}
	ls.release(name)
	return unpin(ls.pins.linkPath(name))
}

func always(*link.Info) bool { return true }

func (ls *links) release(name string) {
	if l := ls.held[name]; l != nil {
		l.Close()
		delete(ls.held, name)
	}
}

// restore pins again the links whose pins have gone, and counts them.
func (ls *links) restore() (restored int, _ error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	for name, l := range ls.held {
		pinned, err := restorePin(l, ls.pins.linkPath(name))
		if err != nil {
			return restored, err
		}
		if pinned {
			restored++
		}
	}
	return restored, nil
}

// names lists the pins.
func (ls *links) names() (names []string, _ error) {
	entries, err := os.ReadDir(ls.pins.linkPath(""))
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names, err
}

// Close leaves the links to their pins.
func (ls *links) Close() error {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	for name := range ls.held {
		ls.release(name)
	}
	return nil
}
