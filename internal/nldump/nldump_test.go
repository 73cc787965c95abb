package nldump

import (
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
)

func TestOnlyAnInterruptedDumpIsRepeated(t *testing.T) {
	for _, c := range []struct {
		name            string
		fault           error
		times, wantLast int
		want            error
	}{
		{"interrupted twice", netlink.ErrDumpInterrupted, 2, 3, nil},
		{"always interrupted", netlink.ErrDumpInterrupted, 1000, tries, netlink.ErrDumpInterrupted},
		{"another fault", io.EOF, 1, 1, io.EOF},
	} {
		calls := 0
		got, err := Whole(func() ([]int, error) {
			calls++
			if calls <= c.times {
				return []int{calls}, c.fault
			}
			return []int{calls}, nil
		})
		if !slices.Equal(got, []int{c.wantLast}) || !errors.Is(err, c.want) {
			t.Errorf("%s: got try %v and %v, want try %d and %v", c.name, got, err, c.wantLast, c.want)
		}
	}
}
