package model

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The annotations by which a pod asks Multus for more networks, or for one in place of the primary's.
const (
	NetworksAnnotation       = "k8s.v1.cni.cncf.io/networks"
	DefaultNetworkAnnotation = "v1.multus-cni.io/default-network"
)

// maxNetworks and maxNetworkName keep a tenant's annotation from filling every daemon's memory.
const maxNetworks, maxNetworkName = 64, 320

// Network is one that a pod asks Multus for.
type Network struct {
	// Name is NAMESPACE/NAME of its NetworkAttachmentDefinition, or empty if the annotation cannot be read.
	Name string `json:"name"`
	// Interface is its name in the pod. It is empty for one that takes the primary's place.
	Interface string `json:"interface,omitempty"`
}

// IsDefault reports whether the network takes the primary's place.
func (n Network) IsDefault() bool { return n.Name != "" && n.Interface == "" }

func (n Network) String() string {
	switch {
	case n.Name == "":
		return "networks in an annotation that cannot be read"
	case n.IsDefault():
		return "the default network " + n.Name
	}
	return fmt.Sprintf("the network %s on %s", n.Name, n.Interface)
}

// OutsidePolicy names the networks that an isolated pod may have, although Latch enforces nothing there.
type OutsidePolicy []string

// Has reports whether a network is listed.
func (o OutsidePolicy) Has(n Network) bool { return slices.Contains(o, n.Name) }

// Unlisted returns the other networks that a pod asks for.
func (o OutsidePolicy) Unlisted(pod *Pod) []Network {
	return slices.DeleteFunc(slices.Clone(pod.Extras().Networks), o.Has)
}

// Describe names the networks that a pod asks for. It is empty if there are none.
func (o OutsidePolicy) Describe(pod *Pod) string {
	var parts []string
	for _, n := range pod.Extras().Networks {
		if o.Has(n) {
			parts = append(parts, fmt.Sprintf("it has %s, which is listed as outside policy", n))
		} else {
			parts = append(parts, fmt.Sprintf("it asks Multus for %s, which Latch does not cover", n))
		}
	}
	return strings.Join(parts, "; ")
}

func networksOf(pod *metav1.ObjectMeta) []Network {
	defaults := parseNetworks(pod.Annotations[DefaultNetworkAnnotation], metav1.NamespaceSystem)
	for i := range defaults {
		defaults[i].Interface = ""
	}
	return append(defaults, parseNetworks(pod.Annotations[NetworksAnnotation], pod.Namespace)...)
}

// parseNetworks reads a JSON list, or items of the form [NAMESPACE/]NAME[@INTERFACE] with commas between.
func parseNetworks(text, namespace string) (networks []Network) {
	type request struct{ Namespace, Name, Interface, InterfaceRequest string }
	var requests []request
	unreadable := []Network{{}}
	switch {
	case text == "":
	case strings.ContainsAny(text, `[{"`):
		if json.Unmarshal([]byte(text), &requests) != nil {
			return unreadable
		}
	default:
		for _, item := range strings.SplitN(text, ",", maxNetworks+1) {
			var r request
			r.Name, r.Interface, _ = strings.Cut(item, "@")
			if before, after, qualified := strings.Cut(r.Name, "/"); qualified {
				r.Namespace, r.Name = before, after
			}
			requests = append(requests, request{Namespace: strings.TrimSpace(r.Namespace), Name: strings.TrimSpace(r.Name), Interface: strings.TrimSpace(r.Interface)})
		}
	}
	for i, r := range requests {
		n := Network{cmp.Or(r.Namespace, namespace) + "/" + r.Name, strings.Clone(cmp.Or(r.Interface, r.InterfaceRequest, fmt.Sprint("net", i+1)))}
		// The primary has eth0, so a request for that name must not take it out of policy.
		if i == maxNetworks || len(n.Name)+len(n.Interface) > maxNetworkName || n.Interface == "eth0" {
			return unreadable
		}
		networks = append(networks, n)
	}
	return networks
}
