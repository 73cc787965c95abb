package fqdn

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// Config is what an operator can choose.
type Config struct {
	// Trusted has the resolvers, by their own address or the one that pods dial.
	// If it is empty, they are the pods of kube-system labelled k8s-app=kube-dns, and a cache on the node.
	Trusted []netip.Prefix
	// MinTTL covers clients that cache an answer longer than it says.
	MinTTL time.Duration
}

// Snooper reads the DNS answers to pods, and fills a Cache from them.
type Snooper struct {
	Config
	Cache    *Cache
	Loop     *reconcile.Loop
	Datapath *datapath.Datapath
	Health   *health.Health
	Log      *slog.Logger

	interceptions interceptions
	// Only Learn uses these.
	fragments, streams buffers
}

// Run learns until ctx ends. A node on which it cannot still enforces all else.
func (s *Snooper) Run(ctx context.Context) {
	s.fragments, s.streams = buffers{}, buffers{}
	var expiry sync.WaitGroup
	defer expiry.Wait()
	expiry.Go(func() {
		if s.awaitRules(ctx) == nil {
			s.expire(ctx)
		}
	})
	for ctx.Err() == nil {
		err := s.serve(ctx)
		if !s.Cache.wanted() {
			err = nil
		}
		s.Health.Report(health.DNSSnooping, err)
		pause(ctx, 2*time.Second)
	}
}

func (s *Snooper) awaitRules(ctx context.Context) error {
	_, err := s.Loop.Await(ctx, (*reconcile.Snapshot).InForce)
	return err
}

func (s *Snooper) serve(ctx context.Context) error {
	tap, err := s.Datapath.OpenDNSTap()
	if err != nil {
		return err
	}
	defer tap.Close()
	s.Health.Report(health.DNSSnooping, nil)
	// Until the rules are known, answers are better left to pass.
	_ = s.awaitRules(ctx) // fails only when ctx ends
	if ctx.Err() == nil {
		err = tap.Serve(ctx, s)
	}
	return err
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

// destination returns a frame's sandbox, and its veth if the frame is waiting there.
func (s *Snooper) destination(snapshot *reconcile.Snapshot, frame []byte) (p packet, _ *reconcile.Sandbox, ifindex int) {
	p, ok := parseFrame(frame)
	sandbox := snapshot.Sandboxes.At(p.to)
	if !ok || sandbox == nil {
		return p, nil, 0
	}
	if veth, _ := sandbox.InterfaceWith(p.to); s.Cache.held.has(sandbox.Pod.ID()) {
		ifindex = veth.Index
	}
	return p, sandbox, ifindex
}

// Classify implements datapath.DNSHandler. Namespaces take turns, so that no tenant's rules or answers slow another's.
func (s *Snooper) Classify(frame []byte) (namespace string, ifindex int) {
	_, sandbox, ifindex := s.destination(s.Loop.Snapshot(), frame)
	if sandbox == nil {
		return "", 0
	}
	return sandbox.Pod.Namespace, ifindex
}

// Learn implements datapath.DNSHandler.
func (s *Snooper) Learn(frame []byte) (ifindex int) {
	snapshot := s.Loop.Snapshot()
	p, sandbox, ifindex := s.destination(snapshot, frame)
	if sandbox == nil {
		return 0
	}
	// Parts go on at once. The pod can use none until it has the last.
	segment, ok := parseSegment(s.fragments.defragment(p))
	if !ok {
		return ifindex
	}
	// The flow knows the backend behind a Service.
	q, _ := s.Datapath.Query(datapath.Tuple{Pod: sandbox.Interfaces[0].Index, Local: segment.to, Remote: segment.from, Protocol: segment.protocol})
	fromNode := q.Relation == datapath.FromNode
	if !q.Egress && !fromNode {
		return 0 // a copy so old that its flow has gone
	}
	intercepted := fromNode && s.interceptions.note(snapshot.Model, q.Peer)
	trusted := intercepted && len(s.Trusted) == 0 || s.trusts(snapshot.Model, segment.from.Addr(), q.Peer)
	if !trusted {
		return ifindex
	}
	messages := [][]byte{segment.payload}
	if segment.protocol == unix.IPPROTO_TCP {
		messages = s.streams.messages(segment)
	}
	for _, message := range messages {
		answer := readAnswer(message)
		s.Cache.recent.note(snapshot.Sandboxes, sandbox.Pod.ID(), answer)
		if ifindex == 0 {
			continue
		}
		// Expiry clears the problem once it has made up for the failure.
		if err := s.Cache.learn(sandbox.Pod.ID(), answer, s.MinTTL); err != nil {
			s.Health.Report(health.LearnedNames, err)
		}
	}
	return ifindex
}

func isClusterDNS(pod *model.Pod) bool {
	return pod != nil && pod.Namespace == "kube-system" && pod.Labels.Get("k8s-app") == "kube-dns"
}

func (c Config) trusts(s *model.State, dialled, backend netip.Addr) bool {
	owner := s.Owner(backend)
	system := owner.Pod != nil && owner.Pod.Namespace == "kube-system"
	if len(c.Trusted) == 0 {
		// NodeLocal DNSCache listens on addresses that it adds to the node.
		nodeCache := owner.Node != nil && owner.Node.Name == s.Here && owner.Evidence == model.Reported
		return isClusterDNS(owner.Pod) || nodeCache
	}
	// With externalIPs, a tenant's Service can lead any address to a backend of its choice.
	return slices.ContainsFunc(c.Trusted, func(net netip.Prefix) bool {
		return net.Contains(backend) || net.Contains(dialled) && (system || owner.Node != nil && owner.Evidence == model.Verified)
	})
}
