package server

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/internal/printable"
)

// verifyRounds is how often a difference must be seen. The kernel is read
// while the loop writes, so one that is seen only once may be a change under way.
const verifyRounds = 4

func (s *adminService) Verify(ctx context.Context, _ *adminv1.VerifyRequest) (*adminv1.VerifyResponse, error) {
	if !s.Health.HasStarted() {
		return nil, status.Error(codes.Unavailable, "latchd has not yet written the cluster to the kernel; see its status")
	}
	var lasting []string
	for round := 0; round == 0 || round < verifyRounds && len(lasting) > 0; round++ {
		snapshot, err := s.current(ctx)
		if err != nil {
			return nil, err
		}
		s.verifying.Lock()
		found, err := s.differences(snapshot)
		s.verifying.Unlock()
		if err != nil {
			return nil, err
		}
		if round > 0 {
			found = slices.DeleteFunc(found, func(line string) bool {
				_, before := slices.BinarySearch(lasting, line)
				return !before
			})
		}
		lasting = found
	}
	return &adminv1.VerifyResponse{Node: s.NodeName, Differences: lasting}, nil
}

// differences returns, in order, how the kernel differs from a snapshot and from the learned names.
func (a Admin) differences(s *reconcile.Snapshot) ([]string, error) {
	want, wantNames := s.Tables(), a.Names.Tables()
	haveNames, err := a.Datapath.ReadNames()
	if err != nil {
		return nil, err
	}
	have, err := a.Datapath.Read()
	if err != nil {
		return nil, err
	}
	maps.Copy(want.Ports, wantNames.Ports)
	maps.Copy(have.Ports, haveNames.Ports)
	lines := slices.Concat(
		differing("addresses", have.Addresses, want.Addresses),
		differing("denials", have.Denials, want.Denials),
		differing("host_ports", have.HostPorts, want.HostPorts),
		differing("endpoints", have.Endpoints, want.Endpoints),
		differing("locals", have.Locals, want.Locals),
		differing("names", haveNames.Names, wantNames.Names),
		differing("nets", have.Nets, want.Nets),
		differing("peers", have.Peers, want.Peers),
		differing("ports", have.Ports, want.Ports),
	)
	for _, sandbox := range s.Sandboxes {
		if settled(sandbox) {
			for _, err := range a.MissingHooks(sandbox) {
				lines = append(lines, printable.Text(err.Error()))
			}
		}
	}
	slices.Sort(lines)
	return lines, nil
}

func differing[K, V comparable](name string, have, want map[K]V) (lines []string) {
	for key := range tables.DiffMap(have, want) {
		cause := "has the wrong value"
		if _, there := have[key]; !there {
			cause = "is missing"
		} else if _, wanted := want[key]; !wanted {
			cause = "should not be there"
		}
		lines = append(lines, fmt.Sprintf("map %s: entry %+v %s", name, key, cause))
	}
	return lines
}
