package cli

import (
	"context"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

// failingRelay is a daemon that knows only its own node.
type failingRelay struct {
	adminv1.AdminServiceClient
	code codes.Code
}

func (r failingRelay) ClusterStatus(context.Context, *adminv1.ClusterStatusRequest, ...grpc.CallOption) (*adminv1.ClusterStatusResponse, error) {
	return nil, &callError{"the cause", status.Error(r.code, "")}
}

func (failingRelay) Status(context.Context, *adminv1.StatusRequest, ...grpc.CallOption) (*adminv1.StatusResponse, error) {
	return &adminv1.StatusResponse{}, nil
}

func TestStatusWarnsWhenTheHubDoesNotAnswer(t *testing.T) {
	for code, warns := range map[codes.Code]bool{codes.Unknown: true, codes.DeadlineExceeded: true, codes.FailedPrecondition: false, codes.Unimplemented: false} {
		var stderr strings.Builder
		a := &app{plugin: true, errOut: &printer{w: &stderr}, opened: []*daemon{{AdminServiceClient: failingRelay{code: code}, podReady: true}}}
		nodes, err := a.clusterStatus(t.Context())
		if err != nil || len(nodes) != 1 || strings.Contains(stderr.String(), "no hub answered: the cause") != warns {
			t.Errorf("%s: got %d nodes, %v and %q", code, len(nodes), err, &stderr)
		}
	}
}
