package server

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

func TestAdminCallsRunOneAtATimeAndAfterThePlugins(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cni := newQuota("calls", 1)
		turns := &turns{first: cni, yield: longestYield, turn: make(chan struct{}, 1)}
		var started atomic.Int64
		finishAdmin, finishAdd := make(chan struct{}), make(chan struct{})
		for range 4 {
			go func() {
				_, _ = turns.unary(t.Context(), nil, &grpc.UnaryServerInfo{FullMethod: adminv1.AdminService_Verify_FullMethodName},
					func(context.Context, any) (any, error) { started.Add(1); return <-finishAdmin, nil })
			}()
		}
		after := func(wait time.Duration, want int64, when string) {
			t.Helper()
			time.Sleep(wait)
			if synctest.Wait(); started.Load() != want {
				t.Errorf("%s, %d admin calls have started, want %d", when, started.Load(), want)
			}
		}
		after(time.Minute, 1, "while one runs")

		go func() { _ = cni.run(func() error { <-finishAdd; return nil }) }()
		synctest.Wait()
		finishAdmin <- struct{}{}
		after(longestYield/2, 1, "during an ADD")
		after(longestYield, 2, "during an ADD that goes on and on")
		close(finishAdd)
		synctest.Wait()
		close(finishAdmin)
		after(0, 4, "after the ADD")
	})
}
