package model

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/validation/field"
	"sigs.k8s.io/yaml"
)

func decode[T any](t *testing.T, text string) *T {
	t.Helper()
	object := new(T)
	if err := yaml.UnmarshalStrict([]byte(text), object); err != nil {
		t.Fatal(err)
	}
	return object
}

func fieldsOf(faults field.ErrorList) string {
	var fields []string
	for _, fault := range faults {
		fields = append(fields, fault.Field)
	}
	return strings.Join(fields, " ")
}

func describePods(s *PodSelector) string {
	if s.Namespace != "" {
		return fmt.Sprintf("%s/(%s)", s.Namespace, s.Pods)
	}
	return fmt.Sprintf("(%s)/(%s)", s.Namespaces, s.Pods)
}

// describe writes a policy's sides on one line.
func describe(p *Policy) string {
	var parts []string
	for d, side := range p.Sides {
		if side.Isolates {
			parts = append(parts, Direction(d).String()+" isolated")
		}
		for _, rule := range side.Rules {
			parts = append(parts, fmt.Sprintf("%s %s %s on %s", Direction(d), rule.Action, describePeers(rule), describePorts(rule)))
		}
	}
	return strings.Join(parts, "; ")
}

func describePeers(rule Rule) string {
	if rule.AnyPeer {
		return "all"
	}
	var peers []string
	for _, peer := range rule.Peers {
		switch {
		case peer.Pods != nil:
			peers = append(peers, describePods(peer.Pods))
		case peer.Block != nil:
			text := peer.Block.Net.String()
			for _, hole := range peer.Block.Except {
				text += "-" + hole.String()
			}
			peers = append(peers, text)
		case peer.Nodes != nil:
			peers = append(peers, fmt.Sprintf("nodes(%s)", peer.Nodes))
		default:
			peers = append(peers, peer.Domain)
		}
	}
	return fmt.Sprint(peers)
}

func describePorts(rule Rule) string {
	if rule.AnyPort {
		return "all"
	}
	var ports []string
	for _, port := range rule.Ports {
		if port.Name != "" {
			ports = append(ports, fmt.Sprintf("%s/%s", port.Name, port.Protocol))
		} else {
			ports = append(ports, fmt.Sprintf("%d-%d/%s", port.First, port.Last, port.Protocol))
		}
	}
	return fmt.Sprint(ports)
}
