package kube

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// Policy needs about a tenth of a pod or a node. To decode the rest would be
// most of the daemon's work, so it is cut from the protobuf beforehand.

// fieldMask says what to keep of a message, by the numbers in generated.proto.
type fieldMask []struct {
	number protowire.Number
	// within, if set, is what to keep of the field's own fields.
	within fieldMask
	// having, if set, is text without which the field is of no use.
	having string
}

// These cover what model.FromPod, model.FromNode, a reflector and a direct read use.
var (
	ofMeta = fieldMask{
		{number: 1}, {number: 3}, {number: 5}, {number: 6}, // name, namespace, uid, resourceVersion
		{number: 8}, {number: 9}, {number: 11}, {number: 13}, // creation, deletion, labels, owners
		{number: 12, having: corev1.MirrorPodAnnotationKey}, {number: 12, having: metav1.InitialEventsAnnotationKey},
		{number: 12, having: model.AnnotationMarker},
		{number: 12, having: model.NetworksAnnotation}, {number: 12, having: model.DefaultNetworkAnnotation},
	}
	ofVersion   = fieldMask{{number: 1}, {number: 3}, {number: 6}} // name, namespace, resourceVersion
	ofContainer = fieldMask{{number: 6}, {number: 24}}             // ports, restartPolicy
	ofPod       = fieldMask{
		{number: 1, within: ofMeta},
		// containers, initContainers, nodeName, hostNetwork
		{number: 2, within: fieldMask{{number: 2, within: ofContainer}, {number: 20, within: ofContainer}, {number: 10}, {number: 11}}},
		// phase, conditions, podIP, startTime, podIPs
		{number: 3, within: fieldMask{
			{number: 1}, {number: 2, having: api.PodCondition}, {number: 2, having: string(corev1.PodReadyToStartContainers)},
			{number: 6}, {number: 7}, {number: 12},
		}},
	}
	ofNode = fieldMask{
		{number: 1, within: withAnnotations(ofMeta, model.NodeAnnotations)},
		{number: 2, within: fieldMask{{number: 1}, {number: 7}}}, // podCIDR, podCIDRs
		{number: 3, within: fieldMask{{number: 5}}},              // addresses
	}
	keptOfKind = map[string]fieldMask{
		model.KindPod: headed(ofPod), model.KindPod + "List": headed(headed(ofPod)),
		model.KindNode: headed(ofNode), model.KindNode + "List": headed(headed(ofNode)),
		"PartialObjectMetadataList": headed(headed(fieldMask{{number: 1, within: ofVersion}})),
	}
)

func withAnnotations(meta fieldMask, keys []string) fieldMask {
	for _, key := range keys {
		meta = slices.Concat(meta, fieldMask{{number: 12, having: key}})
	}
	return meta
}

// headed is for a runtime.Unknown or a list: each has a header, and then its content.
func headed(f fieldMask) fieldMask { return fieldMask{{number: 1}, {number: 2, within: f}} }

var errMalformed = errors.New("malformed protobuf")

// firstField splits off a message's first field. Only one that has a length has a value.
func firstField(message []byte) (number protowire.Number, value []byte, size int, err error) {
	number, kind, size := protowire.ConsumeField(message)
	if size < 0 {
		return 0, nil, 0, errMalformed
	}
	if kind == protowire.BytesType {
		_, _, tag := protowire.ConsumeTag(message)
		value, _ = protowire.ConsumeBytes(message[tag:])
	}
	return number, value, size, nil
}

// trim appends to out what f keeps of a message.
func (f fieldMask) trim(out, message []byte) ([]byte, error) {
	for len(message) > 0 {
		number, value, size, err := firstField(message)
		if err != nil {
			return nil, err
		}
		for _, keep := range f {
			if keep.number != number || !bytes.Contains(value, []byte(keep.having)) {
				continue
			}
			if keep.within == nil {
				out = append(out, message[:size]...)
				break
			}
			out = protowire.AppendTag(out, number, protowire.BytesType)
			start := len(out)
			out, err = keep.within.trim(out, value)
			if err != nil {
				return nil, err
			}
			var length [binary.MaxVarintLen64]byte
			out = slices.Insert(out, start, protowire.AppendVarint(length[:0], uint64(len(out)-start))...)
		}
		message = message[size:]
	}
	return out, nil
}

// valueAt returns the field that a path of numbers leads to, or nil.
func valueAt(message []byte, path ...protowire.Number) []byte {
	for len(path) > 0 {
		number, value, size, err := firstField(message)
		if err != nil {
			return nil
		}
		message = message[size:]
		if number == path[0] {
			message, path = value, path[1:]
		}
	}
	return message
}

// trimming decodes protobuf as its Serializer does, without what is not needed.
type trimming struct{ runtime.Serializer }

func (t trimming) Decode(data []byte, defaults *schema.GroupVersionKind, into runtime.Object) (runtime.Object, *schema.GroupVersionKind, error) {
	const magic = "k8s\x00"
	if event, ok := into.(*metav1.WatchEvent); ok {
		// No copy is needed: a watch decodes the object before it reads on.
		event.Type, event.Object.Raw = string(valueAt(data, 1)), valueAt(data, 2, 1)
		return event, defaults, nil
	}
	if envelope, ok := bytes.CutPrefix(data, []byte(magic)); ok {
		if keep := keptOfKind[string(valueAt(envelope, 1, 2))]; keep != nil {
			var err error
			data, err = keep.trim(append(make([]byte, 0, 1024), magic...), envelope)
			if err != nil {
				return nil, nil, err
			}
		}
	}
	return t.Serializer.Decode(data, defaults, into)
}

// trimmingCodecs has trimming in place of its protobuf serializers.
type trimmingCodecs struct{ runtime.NegotiatedSerializer }

func (c trimmingCodecs) SupportedMediaTypes() []runtime.SerializerInfo {
	infos := slices.Clone(c.NegotiatedSerializer.SupportedMediaTypes())
	for i := range infos {
		if info := &infos[i]; info.MediaType == runtime.ContentTypeProtobuf {
			stream := *info.StreamSerializer
			stream.Serializer = trimming{stream.Serializer}
			info.Serializer, info.StreamSerializer = trimming{info.Serializer}, &stream
		}
	}
	return infos
}
