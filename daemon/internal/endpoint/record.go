package endpoint

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/cluster"
	"github.com/latch-policy/latch/daemon/internal/podnet"
)

// recordFormat is the version of the JSON below. A field may be added without raising it.
const recordFormat = 1

// record is a sandbox as it is stored. Once in the manager it is replaced, never changed.
type record struct {
	Format int `json:"format"`
	// ID is the runtime's, or made up for an adopted sandbox.
	ID          string       `json:"id"`
	Since       time.Time    `json:"since"`
	Adopted     bool         `json:"adopted,omitempty"`
	Attachments []Attachment `json:"attachments,omitempty"`
	Veths       []veth       `json:"veths"`
	// Publish holds the addresses that other nodes have yet to be told.
	Publish []netip.Addr `json:"publish,omitempty"`
	Pod     podRecord    `json:"pod"`
}

// Attachment is one CNI ADD.
type Attachment struct {
	Network     string `json:"network"`
	ContainerID string `json:"containerID"`
	Ifname      string `json:"ifname"`
}

type veth struct {
	Index  int          `json:"index"`
	Name   string       `json:"name"`
	Peer   int          `json:"peer"`
	Netns  int          `json:"netnsID"`
	Bridge [6]byte      `json:"bridge,omitzero"`
	Addrs  []netip.Addr `json:"addresses"`
}

// podRecord keeps a pod's policy in force if its object goes before its sandbox.
type podRecord struct {
	Namespace string            `json:"namespace"`
	Name      string            `json:"name"`
	UID       string            `json:"uid,omitempty"`
	Labels    map[string]string `json:"labels,omitempty"`
	Ports     []portRecord      `json:"ports,omitempty"`
}

type portRecord struct {
	Name     string `json:"name"`
	Protocol uint8  `json:"protocol"`
	Port     uint16 `json:"port"`
}

func recordPod(pod *cluster.Pod) podRecord {
	r := podRecord{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Labels: pod.Labels}
	for _, p := range pod.Ports {
		r.Ports = append(r.Ports, portRecord{p.Name, uint8(p.Protocol), p.Port})
	}
	return r
}

func (r podRecord) id() cluster.PodID {
	return cluster.PodID{Key: cluster.Key{Namespace: r.Namespace, Name: r.Name}, UID: r.UID}
}

func (r podRecord) pod(node string) *cluster.Pod {
	pod := &cluster.Pod{Key: r.id().Key, UID: r.UID, Labels: r.Labels, Node: node}
	for _, p := range r.Ports {
		pod.Ports = append(pod.Ports, cluster.NamedPort{Name: p.Name, Protocol: cluster.Protocol(p.Protocol), Port: p.Port})
	}
	return pod
}

func recordVeth(v podnet.Veth, addrs []netip.Addr) veth {
	return veth{v.Index, v.Name, v.Peer, v.NetnsID, v.Bridge, addrs}
}

func recordVeths(interfaces []podnet.Interface) []veth {
	var veths []veth
	for _, i := range interfaces {
		veths = append(veths, recordVeth(i.Veth, i.Addrs))
	}
	return veths
}

// is reports whether a veth on the node is this one, and not a later one with its index.
func (v veth) is(now podnet.Veth) bool {
	return v.Index == now.Index && v.Peer == now.Peer && v.Netns == now.NetnsID
}

// addrs returns all the addresses that the sandbox may send from.
func (r *record) addrs() []netip.Addr {
	var addrs []netip.Addr
	for _, v := range r.Veths {
		addrs = append(addrs, v.Addrs...)
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}

func (r *record) has(ifindex int) bool {
	return slices.ContainsFunc(r.Veths, func(v veth) bool { return v.Index == ifindex })
}

// store is the folder of records. It is not synced: no sandbox survives a power cut.
type store string

func (s store) path(id string) string {
	return filepath.Join(string(s), fmt.Sprintf("%x.json", sha256.Sum256([]byte(id))))
}

func (s store) save(r *record) error {
	r.Format = recordFormat
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	// The folder is made here, so that one that was wiped comes back.
	next := s.path(r.ID) + ".next"
	if err := errors.Join(os.MkdirAll(string(s), 0o700), os.WriteFile(next, data, 0o600)); err != nil {
		return errors.Join(fmt.Errorf("record the endpoint: %w", err), remove(next))
	}
	return os.Rename(next, s.path(r.ID))
}

func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// load returns the records, and what was wrong with those that it has removed.
// Their sandboxes are found again in the kernel.
func (s store) load() (records map[string]*record, damaged []error, _ error) {
	entries, err := os.ReadDir(string(s))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, err
	}
	records = map[string]*record{}
	for _, e := range entries {
		path := filepath.Join(string(s), e.Name())
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, nil, err
		}
		var r record
		err = json.Unmarshal(data, &r)
		switch {
		case r.Format > recordFormat:
			return nil, nil, fmt.Errorf("%s has format %d and this latchd knows only %d: run the release that wrote it", path, r.Format, recordFormat)
		case filepath.Ext(path) == ".next": // a write that was cut short
		case err != nil:
			damaged = append(damaged, fmt.Errorf("%s: %w", path, err))
		case s.path(r.ID) != path || len(r.Veths) == 0 || r.Pod.Name == "":
			damaged = append(damaged, fmt.Errorf("%s: it names no sandbox, veth or pod", path))
		default:
			records[r.ID] = &r
			continue
		}
		if err := remove(path); err != nil {
			return nil, nil, err
		}
	}
	return records, damaged, nil
}
