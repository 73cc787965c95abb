// Package fqdn learns addresses for domain-name rules from the DNS answers
// that pods receive. An answer reaches its pod after the kernel has its addresses.
package fqdn

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
)

// Config is what an operator can choose.
type Config struct {
	// Trusted has the resolvers, by their own address or the one that pods dial.
	// If it is empty, they are the pods of kube-system labelled k8s-app=kube-dns.
	Trusted []netip.Prefix
	// MinTTL covers clients that cache an answer longer than it says.
	MinTTL time.Duration
}

const (
	maxTTL = 24 * time.Hour

	// Status names problems by these.
	tapJob, bookJob = "domain names", "learned names"
)

// Learner keeps the model's resolved names.
type Learner struct {
	config   Config
	manager  *endpoint.Manager
	datapath *datapath.Datapath
	log      *slog.Logger
	crowded  chan struct{} // asks for a trim
	// Only receive uses these.
	fragments, streams buffers

	mu      sync.Mutex
	book    *book
	journal journal
	refused int // since the last log line
}

// New gives the model what an earlier daemon learned. Call it before the manager runs.
func New(config Config, runDir string, manager *endpoint.Manager, dp *datapath.Datapath, log *slog.Logger) (*Learner, error) {
	l := &Learner{
		config: config, manager: manager, datapath: dp, log: log,
		crowded: make(chan struct{}, 1), fragments: buffers{}, streams: buffers{},
		book: newBook(), journal: journal(endpoint.NamesFile(runDir)),
	}
	if err := l.journal.load(l.book); err != nil {
		return nil, fmt.Errorf("read the learned names: %w", err)
	}
	l.book.expire(time.Now())
	return l, l.commit()
}

// Run learns until ctx ends. A node on which it cannot still enforces all else.
func (l *Learner) Run(ctx context.Context) {
	var tending sync.WaitGroup
	defer tending.Wait()
	tending.Go(func() { l.tend(ctx) })
	for ctx.Err() == nil {
		err := l.serve(ctx)
		if !l.wanted() {
			err = nil
		}
		l.manager.Note(tapJob, err)
		pause(ctx, 2*time.Second)
	}
}

func (l *Learner) serve(ctx context.Context) error {
	tap, err := l.datapath.OpenDNSTap()
	if err != nil {
		return err
	}
	defer tap.Close()
	l.manager.Note(tapJob, nil)
	// Until the rules are known, answers are better left to pass.
	select {
	case <-l.manager.Started():
		return tap.Serve(ctx, l.receive)
	case <-ctx.Done():
		return nil
	}
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

// wanted reports whether any pod here is under a domain-name rule.
func (l *Learner) wanted() (wanted bool) {
	l.manager.View(func(s *model.State) {
		for _, sandbox := range s.Sandboxes() {
			wanted = wanted || domainPeers(s, sandbox.Pod) != nil
		}
	})
	return wanted
}

func domainPeers(s *model.State, pod *model.Pod) (peers []model.Peer) {
	for _, p := range s.PoliciesFor(pod) {
		for _, r := range p.Sides[model.Egress].Rules {
			for _, peer := range r.Peers {
				if peer.Domain != "" {
					peers = append(peers, peer)
				}
			}
		}
	}
	return peers
}

// receive learns from a frame, and returns the veth that it was on its way to.
func (l *Learner) receive(frame []byte) (ifindex int) {
	p, ok := parseFrame(frame)
	if !ok {
		return 0
	}
	e, ok := l.manager.EndpointAt(p.to)
	if !ok {
		return 0
	}
	for _, i := range e.Interfaces {
		if slices.Contains(i.Addrs, p.to) {
			ifindex = i.Index
		}
	}
	// Parts go on at once. The pod can use none until it has the last.
	s, ok := parseSegment(l.fragments.defragment(p))
	if !ok {
		return ifindex
	}
	// The flow knows who stands behind a Service.
	q, _ := l.datapath.Query(datapath.Tuple{Pod: e.Interfaces[0].Index, Local: s.to, Remote: s.from, Protocol: s.protocol})
	if !q.Egress {
		return 0 // a copy so old that its flow has gone
	}
	var peers []model.Peer
	l.manager.View(func(state *model.State) {
		if l.trusts(state, s.from.Addr(), q.Peer) {
			peers = domainPeers(state, e.Pod)
		}
	})
	if peers == nil {
		return ifindex
	}
	messages := [][]byte{s.payload}
	if s.protocol == unix.IPPROTO_TCP {
		messages = l.streams.messages(s)
	}
	var wanted []binding
	for _, message := range messages {
		for _, b := range readAnswer(message) {
			if slices.ContainsFunc(peers, func(p model.Peer) bool { return p.MatchesDomain(b.name) }) {
				wanted = append(wanted, b)
			}
		}
	}
	if wanted != nil {
		l.manager.Note(bookJob, l.learn(e.Pod.ID(), wanted))
	}
	return ifindex
}

func (l *Learner) trusts(s *model.State, dialled, backend netip.Addr) bool {
	owner := s.Owner(backend)
	system := owner.Pod != nil && owner.Pod.Namespace == "kube-system"
	if len(l.config.Trusted) == 0 {
		return system && owner.Pod.Labels["k8s-app"] == "kube-dns"
	}
	// With externalIPs, a tenant's Service can lead any address to a backend of its choice.
	return slices.ContainsFunc(l.config.Trusted, func(net netip.Prefix) bool {
		return net.Contains(backend) || net.Contains(dialled) && (system || owner.Node != nil)
	})
}

func (l *Learner) learn(pod model.PodID, bindings []binding) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var lines []line
	for _, b := range bindings {
		// In whole seconds, so that a name asked for without pause costs one line a second.
		learned, expiry := pair{b.addr, b.name}, time.Now().Add(min(max(b.ttl, l.config.MinTTL, time.Second), maxTTL)+time.Second).Truncate(time.Second)
		if !l.book.hasRoom(pod, learned) {
			l.refused++
		} else if l.book.put(pod, learned, expiry) {
			lines = append(lines, lineOf(pod, learned, expiry))
		}
	}
	if l.book.crowded(pod) {
		select {
		case l.crowded <- struct{}{}:
		default:
		}
	}
	return errors.Join(l.journal.add(lines), l.commit())
}

// commit hands the book's changes to the kernel.
func (l *Learner) commit() error {
	changes := l.book.takeChanges()
	if len(changes) == 0 {
		return nil
	}
	return l.manager.Change(func(s *model.State) {
		for r, names := range changes {
			s.SetResolved(r, names)
		}
	})
}
