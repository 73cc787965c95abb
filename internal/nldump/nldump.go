// Package nldump reads netlink's lists while they change.
package nldump

import (
	"errors"

	"github.com/vishvananda/netlink"
)

const tries = 10

// Whole repeats a dump that a change has interrupted. If every try is
// interrupted, it returns the last try's items with netlink.ErrDumpInterrupted.
func Whole[T any](list func() ([]T, error)) ([]T, error) {
	for try := 1; ; try++ {
		items, err := list()
		if !errors.Is(err, netlink.ErrDumpInterrupted) || try == tries {
			return items, err
		}
	}
}

// Addresses lists every address in a handle's namespace. The zero handle's is the calling thread's.
func Addresses(h *netlink.Handle) ([]netlink.Addr, error) {
	return Whole(func() ([]netlink.Addr, error) { return h.AddrList(nil, netlink.FAMILY_ALL) })
}
