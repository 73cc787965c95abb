package datapath

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// Tuple is a flow as its pod sees it, before any translation. For a pod that is enforced
// by address, Remote is the true peer: a Service's backend, or a client before masquerade.
type Tuple struct {
	// Pod is the index of the pod's first veth, or its virtual index.
	Pod           int
	Local, Remote netip.AddrPort
	Protocol      uint8
}

func (t Tuple) encode() bpfFlowKey {
	return bpfFlowKey{
		Pod: uint32(t.Pod), Protocol: t.Protocol,
		Local: encodeAddr(t.Local.Addr()), LocalPort: t.Local.Port(),
		Remote: encodeAddr(t.Remote.Addr()), RemotePort: t.Remote.Port(),
	}
}

func (k *bpfFlowKey) decode() Tuple {
	return Tuple{
		Pod: int(k.Pod), Protocol: k.Protocol,
		Local:  netip.AddrPortFrom(k.Local.decode(), k.LocalPort),
		Remote: netip.AddrPortFrom(k.Remote.decode(), k.RemotePort),
	}
}

// Flow is a tracked connection.
type Flow struct {
	Tuple Tuple
	Query Query
	Stage Stage
	// Answered flows are never evicted.
	Answered bool
	// Cut is as of the flow's last packet.
	Cut                 bool
	Age, Idle, Lifetime time.Duration // Lifetime is what is left if no packet comes
}

var flowTables = []string{bpfMapAnswered, bpfMapPending, bpfMapOverflow}

// eachFlow calls f with every flow in a map, be it the direct table or a hash table.
func (d *Datapath) eachFlow(name string, f func(*bpfFlowKey, *bpfFlow)) error {
	if name != bpfMapSeats {
		return each(d.flows[name], f)
	}
	return each(d.maps[name], func(_ *uint32, entry *bpfDirectEntry) {
		if entry.Key.Pod != 0 {
			f(&entry.Key, &entry.Flow)
		}
	})
}

// Flows calls f with every flow that has not expired, of pods that are still there.
func (d *Datapath) Flows(f func(Flow)) error {
	live, err := d.liveness()
	if err != nil {
		return err
	}
	const acked = uint8(bpfSentSENT_ACK)
	for _, name := range append([]string{bpfMapSeats}, flowTables...) {
		err := d.eachFlow(name, func(key *bpfFlowKey, raw *bpfFlow) {
			if flow, ok := live(key, raw); ok {
				flow.Answered = name == bpfMapAnswered || name == bpfMapSeats && raw.Sent[0]&raw.Sent[1]&acked != 0 && flow.Stage != Closed
				f(flow)
			}
		})
		if err != nil {
			return fmt.Errorf("read flows from %s: %w", name, err)
		}
	}
	return nil
}

// Query returns the policy query of a UDP, TCP or SCTP flow.
func (d *Datapath) Query(t Tuple) (Query, bool) {
	c := bpfCommand{Ifindex: uint32(t.Pod), Key: t.encode()}
	found, err := d.run(bpfOperationOPERATION_FIND, &c)
	return c.Flow.Query.decode(), found && err == nil
}

// liveness returns a function that decodes a flow, and says if it is live as of this call.
func (d *Datapath) liveness() (func(*bpfFlowKey, *bpfFlow) (Flow, bool), error) {
	now, err := d.now()
	if err != nil {
		return nil, err
	}
	endpoints, err := d.Endpoints()
	if err != nil {
		return nil, err
	}
	return func(key *bpfFlowKey, raw *bpfFlow) (Flow, bool) {
		flow := Flow{
			Tuple: key.decode(), Query: raw.Query.decode(), Stage: Stage(raw.Stage) % Stages, Cut: raw.Cut != 0,
			Age: max(d.between(raw.Opened, now), 0), Idle: max(d.between(raw.Seen, now), 0),
		}
		flow.Lifetime = d.config.Timeouts[flow.Stage] - flow.Idle
		if flow.Cut && flow.Stage == Established {
			flow.Lifetime = d.config.Timeouts[HalfClosed] - flow.Idle
		}
		return flow, flow.Lifetime >= 0 && uint64(endpoints[flow.Tuple.Pod].Owner) == raw.Owner
	}, nil
}

// Sweep frees the direct and answered flows that have expired or lost their
// pod. The kernel already ignores them, and checks each again before it goes.
func (d *Datapath) Sweep() error {
	live, err := d.liveness()
	if err != nil {
		return err
	}
	var failed error
	expire := func(key *bpfFlowKey, raw *bpfFlow) {
		if _, ok := live(key, raw); !ok && failed == nil {
			_, failed = d.run(bpfOperationOPERATION_EXPIRE, &bpfCommand{Ifindex: key.Pod, Key: *key})
		}
	}
	err = errors.Join(d.eachFlow(bpfMapSeats, expire), d.eachFlow(bpfMapAnswered, expire))
	if err := errors.Join(err, failed, d.deleteUsage()); err != nil {
		return fmt.Errorf("sweep flows: %w", err)
	}
	return nil
}

// deleteUsage deletes the usage of pods that are gone and have no flows left.
func (d *Datapath) deleteUsage() error {
	d.accounts.Lock()
	defer d.accounts.Unlock()
	var failed error
	err := each(d.maps[bpfMapUsage], func(pod *uint32, used *bpfUsage) {
		var e bpfEndpoint
		if used.Flows <= 0 && errors.Is(d.maps[bpfMapEndpoints].Lookup(pod, &e), ebpf.ErrKeyNotExist) {
			failed = errors.Join(failed, d.maps[bpfMapUsage].Delete(pod))
		}
	})
	return errors.Join(err, failed)
}

// Seed adds a connection that was open before its pod was tracked. Its next
// packet has it evaluated. A flow that has been evaluated is left as it is.
func (d *Datapath) Seed(t Tuple, q Query) error {
	stage := Stream
	if t.Protocol == unix.IPPROTO_TCP || t.Protocol == unix.IPPROTO_SCTP {
		stage = Established
	}
	const answered = uint8(bpfSentSENT_ACK)
	_, err := d.run(bpfOperationOPERATION_SEED, &bpfCommand{
		Ifindex: uint32(t.Pod),
		Key:     t.encode(),
		Flow:    bpfFlow{Query: q.encode(), Stage: uint8(stage), Sent: [2]uint8{answered, answered}},
	})
	return err
}
