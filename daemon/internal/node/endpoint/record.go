package endpoint

import (
	"bytes"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"net/netip"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// recordFormat is the version of the JSON below. A field may be added without raising it.
const recordFormat = 1

// record is a sandbox as it is stored.
type record struct {
	Format      int                    `json:"format"`
	ID          string                 `json:"id"`
	Since       time.Time              `json:"since"`
	Adopted     bool                   `json:"adopted,omitempty"`
	Attachments []reconcile.Attachment `json:"attachments,omitempty"`
	Veths       []vethRecord           `json:"veths"`
	Publish     []netip.Addr           `json:"publish,omitempty"`
	Pod         podRecord              `json:"pod"`
	Unseeded    bool                   `json:"unseeded,omitempty"`
	// Sum is the CRC of all the text before it. It is optional, and the last field in every format.
	Sum *uint32 `json:"sum,omitempty"`
}

type vethRecord struct {
	Index    int          `json:"index"`
	Name     string       `json:"name"`
	Peer     int          `json:"peer"`
	Netns    int          `json:"netnsID"`
	Bridge   [6]byte      `json:"bridge,omitzero"`
	Addrs    []netip.Addr `json:"addresses"`
	Unhooked string       `json:"unhooked,omitempty"`
}

// podRecord keeps a pod's policy in force if its object goes before its sandbox.
type podRecord struct {
	Namespace string            `json:"namespace"`
	Name      string            `json:"name"`
	UID       string            `json:"uid,omitempty"`
	Labels    map[string]string `json:"labels,omitempty"`
	Ports     []portRecord      `json:"ports,omitempty"`
	Networks  []model.Network   `json:"networks,omitempty"`
}

type portRecord struct {
	Name     string `json:"name"`
	Protocol uint8  `json:"protocol"`
	Port     uint16 `json:"port"`
}

func encodeRecord(s *reconcile.Sandbox) ([]byte, error) {
	r := record{
		Format: recordFormat, ID: s.ID, Since: s.Since, Adopted: s.Adopted, Attachments: s.Attachments, Publish: s.Publish,
		Pod:      podRecord{Namespace: s.Pod.Namespace, Name: s.Pod.Name, UID: s.Pod.UID, Labels: s.Pod.Labels.Set(), Networks: s.Pod.Extras().Networks},
		Unseeded: s.Phase == reconcile.Seeding,
	}
	for _, i := range s.Interfaces {
		r.Veths = append(r.Veths, vethRecord{i.Index, i.Name, i.Peer, i.NetnsID, i.Bridge, i.Addrs, i.Unhooked})
	}
	for _, p := range s.Pod.Ports {
		r.Pod.Ports = append(r.Pod.Ports, portRecord{p.Name, uint8(p.Protocol), p.Port})
	}
	data, err := json.Marshal(r)
	if err != nil {
		return nil, err
	}
	r.Sum = new(crc32.ChecksumIEEE(bytes.TrimSuffix(data, []byte("}"))))
	return json.Marshal(r)
}

// matches reports whether r, which was read from data, has the right checksum or none.
func (r *record) matches(data []byte) bool {
	return r.Sum == nil || *r.Sum == crc32.ChecksumIEEE(bytes.TrimSuffix(data, fmt.Appendf(nil, `,"sum":%d}`, *r.Sum)))
}

func (r *record) sandbox(node string) *reconcile.Sandbox {
	s := &reconcile.Sandbox{
		ID: r.ID, Since: r.Since, Adopted: r.Adopted, Attachments: r.Attachments, Publish: r.Publish, Phase: reconcile.Active,
		Pod: &model.Pod{Key: model.Key{Namespace: r.Pod.Namespace, Name: r.Pod.Name}, UID: r.Pod.UID, Labels: model.LabelsOf(r.Pod.Labels), Node: node},
	}
	s.Pod.SetExtras(model.Extras{Networks: r.Pod.Networks})
	if r.Unseeded {
		s.Phase = reconcile.Seeding
	}
	for _, v := range r.Veths {
		veth := podnet.Veth{Index: v.Index, Name: v.Name, Peer: v.Peer, NetnsID: v.Netns, Bridge: v.Bridge}
		s.Interfaces = append(s.Interfaces, reconcile.Interface{Veth: veth, Addrs: v.Addrs, Unhooked: v.Unhooked})
	}
	for _, p := range r.Pod.Ports {
		s.Pod.Ports = append(s.Pod.Ports, model.NamedPort{Name: p.Name, Protocol: model.Protocol(p.Protocol), Port: p.Port})
	}
	return s
}
