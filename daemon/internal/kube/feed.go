package kube

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/json"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// feed is one stream from one replica of the hub.
type feed struct {
	source  *Source
	address string
	stream  hubv1.FeedService_FollowClient
	// silence ends the stream when it fires.
	silence *time.Timer
	ctx     context.Context
	close   func()
	heard   time.Time
	// held has the messages that have been received and not yet taken.
	held []*hubv1.FollowResponse
	// reached has the replica's version of each kind that it serves.
	reached map[string]uint64
	// awaited has, by kind, a change that the daemon knew of at some time.
	awaited map[string]change
	// parts collects a kind that comes whole.
	parts []*entry
	// unnamed has the Services that the replica lacks. They stay until the policies that name them have caught up.
	unnamed map[model.Key]bool
}

type change struct {
	version uint64
	known   time.Time
}

var errSilent = fmt.Errorf("it has sent nothing for %s", hubv1.MaxSilence)

// openFeed returns once a replica has agreed to serve this daemon. The feed is never nil.
func (k *Source) openFeed(ctx context.Context, avoid string) (*feed, error) {
	f := &feed{source: k, heard: time.Now(), awaited: map[string]change{}}
	conn, err := k.hub.Replica(ctx, avoid)
	if err != nil {
		return f, err
	}
	streamCtx, cancel := context.WithCancelCause(ctx)
	f.address, f.ctx, f.silence = conn.Address, streamCtx, time.AfterFunc(hubv1.MaxSilence, func() { cancel(errSilent) })
	f.close = func() { f.silence.Stop(); cancel(nil); conn.Close() }
	f.stream, err = hubv1.NewFeedServiceClient(conn).Follow(streamCtx, k.position())
	var first *hubv1.FollowResponse
	if err == nil {
		first, err = f.stream.Recv()
	}
	if err != nil {
		err = f.failure(err)
		f.close()
		k.checkForRestore(ctx)
		return f, err
	}
	f.silence.Stop()
	f.held, f.reached = append(f.held, first), first.Versions
	maps.DeleteFunc(f.reached, func(kind string, _ uint64) bool { return k.stores[kind] == nil })
	return f, nil
}

func (k *Source) position() *hubv1.FollowRequest {
	k.mu.Lock()
	defer k.mu.Unlock()
	request := &hubv1.FollowRequest{Versions: map[string]uint64{}, Seen: map[string]uint64{}}
	for kind, s := range k.stores {
		if kind != model.KindService {
			request.Versions[kind], request.Seen[kind] = model.VersionNumber(s.watched), s.seen
		}
	}
	return request
}

// checkForRestore lists every kind again if resource versions have gone back. After an
// etcd restore every replica seems to be behind this daemon, and would refuse it.
func (k *Source) checkForRestore(ctx context.Context) {
	if !k.restoreChecks.Allow() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	known := k.position().Seen[model.KindPod]
	if list, err := k.client.builtIn()[model.KindNamespace].probe(ctx); err == nil && model.VersionNumber(list.GetResourceVersion()) < known {
		k.relistAll(errors.New("resource versions went back, as after an etcd restore"))
	}
}

func (f *feed) failure(err error) error {
	if errors.Is(context.Cause(f.ctx), errSilent) {
		err = errSilent
	}
	return fmt.Errorf("the hub at %s: %s", f.address, status.Convert(err).Message())
}

// unserved returns the kinds that an older hub does not know.
func (f *feed) unserved() []string {
	return slices.DeleteFunc(slices.Collect(maps.Keys(f.source.stores)), func(kind string) bool {
		_, served := f.reached[kind]
		return served
	})
}

func (f *feed) receive() (*hubv1.FollowResponse, error) {
	f.silence.Reset(hubv1.MaxSilence)
	defer f.silence.Stop()
	return f.stream.Recv()
}

// readAhead holds messages until the stream is current, and checks that they decode. Watches may be filling the stores.
func (f *feed) readAhead() error {
	for {
		message, err := f.receive()
		if err == nil {
			_, _, err = f.decode(message)
		}
		if err != nil {
			return f.failure(err)
		}
		f.held = append(f.held, message)
		if message.Current {
			return nil
		}
	}
}

func (f *feed) next() (*hubv1.FollowResponse, error) {
	if len(f.held) == 0 {
		f.held = nil // frees the messages
		return f.receive()
	}
	message := f.held[0]
	f.held = f.held[1:]
	return message, nil
}

// read fills the stores until the stream fails or, with io.EOF, the replica ends it. Nothing else may be filling them.
func (f *feed) read(current func()) error {
	k := f.source
	k.mu.Lock()
	k.feedAddress, k.fellBack = f.address, false
	k.stores[model.KindService].watched = ""
	for kind := range f.reached {
		k.stores[kind].outage, k.stores[kind].stopWatch = outage{}, f.close
	}
	k.mu.Unlock()
	for {
		message, err := f.next()
		if err == nil {
			f.heard = time.Now()
			err = f.take(message)
		}
		if errors.Is(err, io.EOF) {
			return err
		}
		if err != nil {
			return f.failure(err)
		}
		if message.Current {
			current()
		}
	}
}

// decode returns a message's sections of known kinds, and the entries of each.
func (f *feed) decode(message *hubv1.FollowResponse) ([]*hubv1.Section, [][]*entry, error) {
	batch, err := message.Expand()
	if err != nil {
		return nil, nil, err
	}
	k := f.source
	sections := slices.DeleteFunc(batch.Sections, func(s *hubv1.Section) bool { return k.stores[s.Kind] == nil })
	entries := make([][]*entry, len(sections))
	for i, section := range sections {
		for _, object := range section.Objects {
			e, err := k.stores[section.Kind].decode(object)
			if err != nil {
				return nil, nil, fmt.Errorf("read a %s: %w", section.Kind, err)
			}
			entries[i] = append(entries[i], e)
		}
	}
	return sections, entries, nil
}

func (f *feed) take(message *hubv1.FollowResponse) error {
	sections, entries, err := f.decode(message)
	if err != nil {
		return err
	}
	k := f.source
	k.mu.Lock()
	defer k.mu.Unlock()
	for i, section := range sections {
		f.reached[section.Kind] = max(f.reached[section.Kind], section.Version)
		if err := f.apply(k.stores[section.Kind], section, entries[i]); err != nil {
			return err
		}
	}
	return f.check(message)
}

func (s *store) decode(object *hubv1.Object) (*entry, error) {
	if text := object.GetPolicy(); text != nil {
		var d document
		if err := json.Unmarshal(text, &d); err != nil {
			return nil, err
		}
		return s.convert(&d), nil
	}
	key, decoded, err := wire.FromFeed(s.kind, object)
	if err != nil {
		return nil, err
	}
	return s.keep(&entry{key: key, version: object.ResourceVersion, Object: decoded}), nil
}

// apply is called with the source's lock held, as is check.
func (f *feed) apply(s *store, section *hubv1.Section, entries []*entry) error {
	have, version := model.VersionNumber(s.watched), strconv.FormatUint(section.Version, 10)
	switch {
	case have >= section.Version:
	case section.More:
		f.parts = append(f.parts, entries...)
	case section.Whole && s.kind == model.KindService:
		f.unnamed = map[model.Key]bool{}
		for key := range s.objects.all() {
			f.unnamed[key] = true
		}
		f.takeChanges(s, append(f.parts, entries...), version)
		f.parts = nil
	case section.Whole:
		s.takeList(append(f.parts, entries...), version)
		f.parts = nil
	case have < section.After || section.Gap && have != section.After:
		return fmt.Errorf("it lacks the changes to the kind %s after version %d", s.kind, have)
	default:
		if len(entries) > 0 && !section.Gap && s.kind != model.KindService {
			s.seen = max(s.seen, section.Version)
		}
		f.takeChanges(s, entries, version)
	}
	return nil
}

func (f *feed) takeChanges(s *store, entries []*entry, version string) {
	for _, e := range entries {
		s.takeChange(e, version)
		if s.kind == model.KindService {
			delete(f.unnamed, e.key)
		}
	}
	s.advance(version)
}

// check returns why the daemon should leave the replica.
func (f *feed) check(message *hubv1.FollowResponse) error {
	k, now, stale := f.source, time.Now(), message.Stale.AsDuration()
	if stale > hubv1.MaxLag {
		f.heard = now.Add(-stale)
		return fmt.Errorf("it has not followed the API server for %s", stale.Round(time.Second))
	}
	if !message.Current {
		return nil
	}
	for key := range f.unnamed {
		k.stores[model.KindService].set(&entry{key: key})
	}
	f.unnamed = nil
	for kind, reached := range f.reached {
		s := k.stores[kind]
		switch awaited := f.awaited[kind]; {
		case reached >= awaited.version:
			f.awaited[kind] = change{s.seen, now}
		case now.Sub(awaited.known) > hubv1.MaxLag:
			f.heard = awaited.known
			return fmt.Errorf("it has missed a change to the kind %s for over %s", kind, hubv1.MaxLag)
		}
		if !s.listed {
			s.listed = true
			signal(k.queued)
		}
	}
	k.endOutage(&k.feedOutage)
	return nil
}
