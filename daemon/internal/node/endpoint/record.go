package endpoint

import (
	"net/netip"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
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

func recordPod(pod *model.Pod) podRecord {
	r := podRecord{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Labels: pod.Labels}
	for _, p := range pod.Ports {
		r.Ports = append(r.Ports, portRecord{p.Name, uint8(p.Protocol), p.Port})
	}
	return r
}

func (r podRecord) id() model.PodID {
	return model.PodID{Key: model.Key{Namespace: r.Namespace, Name: r.Name}, UID: r.UID}
}

func (r podRecord) pod(node string) *model.Pod {
	pod := &model.Pod{Key: r.id().Key, UID: r.UID, Labels: r.Labels, Node: node}
	for _, p := range r.Ports {
		pod.Ports = append(pod.Ports, model.NamedPort{Name: p.Name, Protocol: model.Protocol(p.Protocol), Port: p.Port})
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

// numbered reports whether a veth on the node has this one's numbers, as a later one can too.
func (v veth) numbered(now podnet.Veth) bool {
	return v.Index == now.Index && v.Peer == now.Peer && v.Netns == now.NetnsID
}

// is reports whether another has this one's numbers and name.
func (v veth) is(other veth) bool {
	return v.Index == other.Index && v.Peer == other.Peer && v.Netns == other.Netns && v.Name == other.Name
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
