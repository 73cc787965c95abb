package flowlog

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/types/known/timestamppb"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/internal/must"
)

// flows makes one record for each word: a denial if it starts with d.
func flows(words string) (made []*adminv1.Flow) {
	for word := range strings.FieldsSeq(words) {
		flow := &adminv1.Flow{Node: word, Verdict: adminv1.VerdictAllow}
		if word[0] == 'd' {
			flow.Verdict = adminv1.VerdictDeny
		}
		made = append(made, flow)
	}
	return made
}

// numbered returns n words, of which every third is a denial.
func numbered(n int) (words []string) {
	for i := range n {
		words = append(words, fmt.Sprintf("%c%d", "daa"[i%3], i))
	}
	return words
}

// answer is what a stream has sent.
type answer struct {
	words []string
	lost  uint64
}

func (a *answer) take(resp *adminv1.StreamFlowsResponse) error {
	for _, flow := range resp.Flows {
		a.words = append(a.words, flow.Node)
	}
	a.lost += resp.Lost
	return nil
}

func (a *answer) expect(t *testing.T, what, words string, lost uint64) {
	t.Helper()
	if got := strings.Join(a.words, " "); got != words || a.lost != lost {
		t.Errorf("%s: got %.200q and lost %d, want %.200q and %d", what, got, a.lost, words, lost)
	}
}

func query(t *testing.T, request string) Query {
	t.Helper()
	req := &adminv1.StreamFlowsRequest{}
	must.NoError(t, prototext.Unmarshal([]byte(request), req))
	return must.Get(NewQuery(req))
}

func expectAnswer(t *testing.T, h *History, request, words string, lost uint64) {
	t.Helper()
	var got answer
	must.NoError(t, h.Stream(t.Context(), query(t, request), got.take))
	got.expect(t, request, words, lost)
}

func TestAllowedTrafficDoesNotPushOutDenials(t *testing.T) {
	h := NewHistory(2)
	h.Add(flows("a1 d1 a2 a3 a4 d2 a5"), 0)
	expectAnswer(t, h, "", "d1 a4 d2 a5", 0)
}

func TestLastAndSinceSelectRecordsAndTheLossesOfTheirPeriod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := NewHistory(8)
		time.Sleep(time.Second)
		h.Add(nil, 1)
		// A record every two seconds, each followed by twice the last loss.
		for i, flow := range flows("a1 d1 a2 d2 a3") {
			time.Sleep(time.Second)
			flow.Time = timestamppb.Now()
			h.Add([]*adminv1.Flow{flow}, 0)
			time.Sleep(time.Second)
			h.Add(nil, 2<<i)
		}
		expectAnswer(t, h, "", "a1 d1 a2 d2 a3", 63)
		expectAnswer(t, h, "last:9", "a1 d1 a2 d2 a3", 63)
		expectAnswer(t, h, "last:2", "d2 a3", 48)
		expectAnswer(t, h, "last:0", "", 0)
		expectAnswer(t, h, "since{seconds:5}", "a2 d2 a3", 56)
		expectAnswer(t, h, "since{seconds:5} last:1", "a3", 32)
		expectAnswer(t, h, `filter{verdicts:"deny"} last:1`, "d2", 48)
		expectAnswer(t, h, `filter{verdicts:"deny"} last:2`, "d1 d2", 63)
	})
}

func TestThePeriodStartsWhereRecordsMayBeMissing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, began := NewHistory(2), time.Now()
		add := func(words string) {
			for _, flow := range flows(words) {
				time.Sleep(time.Second)
				flow.Time = timestamppb.Now()
				h.Add([]*adminv1.Flow{flow}, 0)
			}
		}
		expect := func(request, want string) {
			t.Helper()
			var got []string
			must.NoError(t, h.Stream(t.Context(), query(t, request), func(resp *adminv1.StreamFlowsResponse) error {
				if p := resp.Period; p != nil {
					got = append(got, fmt.Sprint(p.Start.AsTime().Sub(began), p.End.AsTime().Sub(began), " ", p.Limit))
				}
				return nil
			}))
			if strings.Join(got, ", ") != want {
				t.Errorf("%s: got the periods %q, want %q", request, got, want)
			}
		}
		expect("with_period:true", "0s 0s start")
		// The kernel kept this one while no daemon ran, and perhaps dropped others.
		h.Add([]*adminv1.Flow{{Verdict: adminv1.VerdictDeny, Time: timestamppb.New(began.Add(-time.Hour))}}, 0)
		add("a1 a2 d3")
		expect("", "")
		expect("with_period:true since{seconds:600}", "0s 3s start")
		add("a4")
		expect("with_period:true", "2s 4s history")
		expect("with_period:true since{seconds:1}", "3s 4s since")
		expect(`with_period:true filter{verdicts:"deny"}`, "0s 4s start")
		add("d5")
		expect(`with_period:true filter{verdicts:"deny"}`, "3s 5s history")
	})
}

func TestALongAnswerKeepsItsOrderAcrossBatches(t *testing.T) {
	words := numbered(9000)
	h := NewHistory(len(words))
	h.Add(flows(strings.Join(words, " ")), 0)
	expectAnswer(t, h, "", strings.Join(words, " "), 0)
	expectAnswer(t, h, "last:5000", strings.Join(words[4000:], " "), 0)
}

func TestASlowAnswerEndsAndCountsWhatWasOverwritten(t *testing.T) {
	words := numbered(9000)
	h := NewHistory(6000)
	h.Add(flows(strings.Join(words, " ")), 0)
	var got answer
	must.NoError(t, h.Stream(t.Context(), query(t, ""), func(resp *adminv1.StreamFlowsResponse) error {
		h.Add(flows(strings.Repeat("a d ", 7000)), 5)
		return got.take(resp)
	}))
	sent := len(got.words)
	if sent == 0 || sent >= len(words) {
		t.Fatalf("%d records were sent, want one batch", sent)
	}
	got.expect(t, "overtaken", strings.Join(words[:sent], " "), uint64(len(words)-sent))
}

func TestAnOvertakenFollowerIsToldWhatItLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		h, q := NewHistory(2), query(t, "follow:true")
		var quick, slow answer
		resume := make(chan struct{})
		for _, send := range []func(*adminv1.StreamFlowsResponse) error{
			quick.take,
			func(resp *adminv1.StreamFlowsResponse) error { <-resume; return slow.take(resp) },
		} {
			go func() {
				if err := h.Stream(ctx, q, send); !errors.Is(err, context.Canceled) {
					t.Errorf("the stream ended with %v", err)
				}
			}()
		}
		for _, words := range []string{"a1", "a2 a3", "a4 a5"} {
			synctest.Wait()
			h.Add(flows(words), 10)
		}
		synctest.Wait()
		close(resume)
		synctest.Wait()
		quick.expect(t, "quick", "a1 a2 a3 a4 a5", 30)
		slow.expect(t, "slow", "a1 a4 a5", 32)
	})
}

// flowServer serves a History, and counts the calls to Send: those under way, and all.
type flowServer struct {
	adminv1.UnimplementedAdminServiceServer
	history        *History
	sending, sends atomic.Int64
}

func (s *flowServer) StreamFlows(req *adminv1.StreamFlowsRequest, stream adminv1.AdminService_StreamFlowsServer) error {
	return s.history.Stream(stream.Context(), must.Get(NewQuery(req)), func(resp *adminv1.StreamFlowsResponse) error {
		s.sends.Add(1)
		s.sending.Add(1)
		defer s.sending.Add(-1)
		return stream.Send(resp)
	})
}

func liveHeap() int64 {
	// The second collection empties the buffer pools.
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// The figure includes the clients' own buffers, since they share the process.
func TestAStalledReaderRetainsUnderOneMiB(t *testing.T) {
	const readers, size = 8, 16384
	party := &adminv1.Party{Kind: "pod", Address: "10.244.1.17", Port: 40000, Namespace: "shop", Pod: "web-7d9f8b6c5-x2x9q", Workload: "Deployment/web", Node: "node1"}
	policy := &adminv1.PolicyRef{Namespace: "shop", Name: "default-deny"}
	for _, policies := range []int{1, 20} {
		flow := &adminv1.Flow{Time: timestamppb.Now(), Verdict: "deny", Source: party, Destination: party, Isolating: slices.Repeat([]*adminv1.PolicyRef{policy}, policies)}
		service := &flowServer{history: NewHistory(size)}
		fill := func() { service.history.Add(slices.Repeat([]*adminv1.Flow{flow}, size), 0) }
		fill()
		socket := t.TempDir() + "/admin.sock"
		listener := must.Get(net.Listen("unix", socket))
		server := grpc.NewServer()
		adminv1.RegisterAdminServiceServer(server, service)
		go func() { _ = server.Serve(listener) }()
		t.Cleanup(server.Stop)

		before := liveHeap()
		for range readers {
			conn := must.Get(grpc.NewClient("unix:"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(64<<10)))
			t.Cleanup(func() { conn.Close() })
			must.Get(adminv1.NewAdminServiceClient(conn).StreamFlows(t.Context(), &adminv1.StreamFlowsRequest{Follow: true}))
		}
		must.Become(t, "every stream is stalled", func() bool {
			sends := service.sends.Load()
			time.Sleep(50 * time.Millisecond)
			return service.sending.Load() == readers && service.sends.Load() == sends
		})
		// Readers must not keep overwritten records alive either.
		fill()
		each := (liveHeap() - before) / readers
		t.Logf("with %d policies in a record, a reader retains %d KiB", policies, each>>10)
		if each >= 1<<20 {
			t.Error("want under 1 MiB")
		}
	}
}
