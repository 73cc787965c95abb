package model

import (
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/latch-policy/latch/api"
)

// ValidatePodSpec checks the fields that FromPod reads, for a spec that no API server has checked.
func ValidatePodSpec(spec *corev1.PodSpec, path *field.Path) field.ErrorList {
	var f faults
	for i := range spec.Containers {
		f.container(&spec.Containers[i], path.Child("containers").Index(i))
	}
	for i := range spec.InitContainers {
		f.container(&spec.InitContainers[i], path.Child("initContainers").Index(i))
	}
	return f.list
}

func (f *faults) container(c *corev1.Container, path *field.Path) {
	if c.RestartPolicy != nil {
		oneOf(f, *c.RestartPolicy, path.Child("restartPolicy"),
			corev1.ContainerRestartPolicyAlways, corev1.ContainerRestartPolicyOnFailure, corev1.ContainerRestartPolicyNever)
	}
	for i, p := range c.Ports {
		path := path.Child("ports").Index(i)
		f.port(p.ContainerPort, path.Child("containerPort"))
		if p.Protocol != "" {
			oneOf(f, p.Protocol, path.Child("protocol"), portProtocols...)
		}
		if p.Name != "" {
			f.portName(p.Name, path.Child("name"))
		}
	}
}

// ValidatePod is ValidatePodSpec for a whole pod, with its status.
func ValidatePod(pod *corev1.Pod) field.ErrorList {
	f := faults{list: ValidatePodSpec(&pod.Spec, field.NewPath("spec"))}
	path := field.NewPath("status")
	if pod.Status.Phase != "" {
		oneOf(&f, pod.Status.Phase, path.Child("phase"),
			corev1.PodPending, corev1.PodRunning, corev1.PodSucceeded, corev1.PodFailed, corev1.PodUnknown)
	}
	if pod.Status.PodIP != "" {
		f.addr(pod.Status.PodIP, path.Child("podIP"))
	}
	for i, ip := range pod.Status.PodIPs {
		f.addr(ip.IP, path.Child("podIPs").Index(i).Child("ip"))
	}
	return f.list
}

// ValidateNode checks the fields that FromNode reads.
func ValidateNode(node *corev1.Node) field.ErrorList {
	var f faults
	if node.Spec.PodCIDR != "" {
		f.prefix(node.Spec.PodCIDR, field.NewPath("spec", "podCIDR"))
	}
	for i, text := range node.Spec.PodCIDRs {
		f.prefix(text, field.NewPath("spec", "podCIDRs").Index(i))
	}
	for i, a := range node.Status.Addresses {
		path := field.NewPath("status", "addresses").Index(i)
		oneOf(&f, a.Type, path.Child("type"),
			corev1.NodeInternalIP, corev1.NodeExternalIP, corev1.NodeHostName, corev1.NodeInternalDNS, corev1.NodeExternalDNS)
		if a.Type == corev1.NodeInternalIP || a.Type == corev1.NodeExternalIP {
			f.addr(a.Address, path.Child("address"))
		}
	}
	annotations := field.NewPath("metadata", "annotations")
	for _, key := range tunnelAnnotations {
		if text := node.Annotations[key]; text != "" {
			f.addr(text, annotations.Key(key))
		}
	}
	reported := reportedBy(node)
	if len(reported) > MaxReported {
		f.add(field.TooMany(annotations.Key(api.NodeAddresses), len(reported), MaxReported))
	}
	for _, text := range reported {
		f.addr(text, annotations.Key(api.NodeAddresses))
	}
	return f.list
}

func oneOf[T ~string](f *faults, value T, path *field.Path, known ...T) bool {
	ok := slices.Contains(known, value)
	if !ok {
		f.add(field.NotSupported(path, string(value), known))
	}
	return ok
}

func (f *faults) addr(text string, path *field.Path) {
	if _, ok := parseAddr(text); !ok {
		f.add(field.Invalid(path, text, "must be an IP address"))
	}
}

func (f *faults) portName(name string, path *field.Path) {
	if _, err := strconv.Atoi(name); err == nil {
		f.add(field.Invalid(path, name, "a number in quotes counts as a name, and a name needs a letter"))
	} else if causes := validation.IsValidPortName(name); len(causes) > 0 {
		f.add(field.Invalid(path, name, "as the name of a port, "+causes[0]))
	}
}
