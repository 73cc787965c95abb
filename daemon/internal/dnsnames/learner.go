// Package dnsnames learns addresses for domain-name rules from the DNS answers
// that pods receive. An answer reaches its pod after the kernel has its addresses.
package dnsnames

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

	"github.com/latch-policy/latch/daemon/internal/cluster"
	"github.com/latch-policy/latch/daemon/internal/datapath"
	"github.com/latch-policy/latch/daemon/internal/endpoint"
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
	// Finding out which expired addresses are in use means reading every flow.
	trimInterval = 30 * time.Second
)

// Learner keeps the model's resolved names.
type Learner struct {
	config   Config
	manager  *endpoint.Manager
	datapath *datapath.Datapath
	log      *slog.Logger
	streams  streams

	mu      sync.Mutex
	book    *book
	journal journal
	refused int // since the last log line
}

// New gives the model what an earlier daemon learned. Call it before the manager runs.
func New(config Config, runDir string, manager *endpoint.Manager, dp *datapath.Datapath, log *slog.Logger) (*Learner, error) {
	l := &Learner{
		config: config, manager: manager, datapath: dp, log: log,
		streams: streams{}, book: newBook(), journal: journal(endpoint.NamesFile(runDir)),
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
	// Until then the rules are not known, and answers are better left alone.
	select {
	case <-l.manager.Started():
	case <-ctx.Done():
	}
	for ctx.Err() == nil {
		tap, err := l.datapath.OpenDNSTap()
		if err == nil {
			l.manager.Note("domain names", nil)
			err = tap.Serve(ctx, l.receive)
			tap.Close()
		}
		if l.wanted() {
			l.manager.Note("domain names", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(2 * time.Second):
		}
	}
}

// wanted reports whether any pod here is under a domain-name rule.
func (l *Learner) wanted() (wanted bool) {
	l.manager.View(func(s *cluster.State) {
		for _, sandbox := range s.Sandboxes() {
			wanted = wanted || domainPeers(s, sandbox.Pod) != nil
		}
	})
	return wanted
}

func domainPeers(s *cluster.State, pod *cluster.Pod) (peers []cluster.Peer) {
	for _, p := range s.PoliciesFor(pod) {
		for _, r := range p.Sides[cluster.Egress].Rules {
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
	s, ok := parseFrame(frame)
	if !ok {
		return 0
	}
	e, ok := l.manager.EndpointAt(s.to.Addr())
	if !ok {
		return 0
	}
	for _, i := range e.Interfaces {
		if slices.Contains(i.Addrs, s.to.Addr()) {
			ifindex = i.Index
		}
	}
	// The flow knows that the pod asked, and who stands behind a Service.
	q, _ := l.datapath.Question(datapath.Tuple{Pod: e.Interfaces[0].Index, Local: s.to, Remote: s.from, Protocol: s.protocol})
	var peers []cluster.Peer
	l.manager.View(func(state *cluster.State) {
		if q.Egress && l.trusts(state, s.from.Addr(), q.Peer) {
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
			if slices.ContainsFunc(peers, func(p cluster.Peer) bool { return p.MatchesDomain(b.name) }) {
				wanted = append(wanted, b)
			}
		}
	}
	if wanted != nil {
		l.manager.Note("learned names", l.learn(e.Pod.ID(), wanted))
	}
	return ifindex
}

func (l *Learner) trusts(s *cluster.State, dialled, backend netip.Addr) bool {
	if len(l.config.Trusted) == 0 {
		pod := s.Owner(backend).Pod
		return pod != nil && pod.Namespace == "kube-system" && pod.Labels["k8s-app"] == "kube-dns"
	}
	return slices.ContainsFunc(l.config.Trusted, func(net netip.Prefix) bool { return net.Contains(dialled) || net.Contains(backend) })
}

func (l *Learner) learn(pod cluster.PodID, bindings []binding) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var lines []line
	for _, b := range bindings {
		learned, expiry := pair{b.addr, b.name}, time.Now().Add(min(max(b.ttl, l.config.MinTTL, time.Second), maxTTL))
		if l.book.add(pod, learned, expiry) {
			lines = append(lines, lineOf(pod, learned, expiry))
		} else {
			l.refused++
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
	return l.manager.Change(func(s *cluster.State) {
		for r, names := range changes {
			s.SetResolved(r, names)
		}
	})
}

// tend expires and trims the book until ctx ends.
func (l *Learner) tend(ctx context.Context) {
	var trimmed time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Second):
		}
		if l.manager.Ready() != nil {
			continue
		}
		now := time.Now()
		l.mu.Lock()
		l.book.expire(now)
		due := l.book.crowded() || len(l.book.pods) > 0 && now.Sub(trimmed) > trimInterval
		err := l.commit()
		l.mu.Unlock()
		if due {
			trimmed = now
			l.manager.Note("learned names", errors.Join(err, l.trim(now)))
		}
	}
}

// trim drops what had expired by a time, so that every flow that it allowed can be seen.
func (l *Learner) trim(by time.Time) error {
	pods := map[int]cluster.PodID{}
	for _, e := range l.manager.Endpoints() {
		pods[e.Interfaces[0].Index] = e.Pod.ID()
	}
	inUse := map[cluster.Resolution]bool{}
	err := l.datapath.Flows(func(f datapath.Flow) {
		if f.Question.Egress && f.Stage != datapath.Closed && f.Stage != datapath.Reset {
			inUse[cluster.Resolution{Pod: pods[f.Tuple.Pod], Addr: f.Question.Peer}] = true
		}
	})
	if err != nil {
		return err
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	// Asked again, since a pod may have started and learned meanwhile.
	present := map[cluster.PodID]bool{}
	for _, e := range l.manager.Endpoints() {
		present[e.Pod.ID()] = true
	}
	l.book.each(func(pod cluster.PodID, learned pair, _ time.Time) {
		if !present[pod] {
			l.book.remove(pod, learned)
		}
	})
	l.book.trim(by, inUse)
	if l.refused > 0 {
		l.log.Warn("pods at their limit of learned addresses were denied more", "addresses", l.refused)
		l.refused = 0
	}
	return errors.Join(l.commit(), l.journal.rewrite(l.book))
}
