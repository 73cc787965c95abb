package manifest

// These types list the fields that Latch reads of objects other than policies.

// object is the top level of every kind.
type object[Spec, Status any] struct {
	APIVersion string   `json:"apiVersion"`
	Kind       string   `json:"kind"`
	Metadata   metadata `json:"metadata"`
	Spec       Spec     `json:"spec,omitzero"`
	Status     Status   `json:"status,omitzero"`
}

// metadata also lists the fields that Latch does not read, so that any other can be refused.
type metadata struct {
	Name              string            `json:"name"`
	GenerateName      string            `json:"generateName"`
	Namespace         string            `json:"namespace"`
	UID               string            `json:"uid"`
	Labels            map[string]string `json:"labels"`
	CreationTimestamp timestamp         `json:"creationTimestamp"`
	DeletionTimestamp timestamp         `json:"deletionTimestamp"`
	Annotations       struct {
		Networks       string `json:"k8s.v1.cni.cncf.io/networks,omitempty"`
		DefaultNetwork string `json:"v1.multus-cni.io/default-network,omitempty"`

		Mirror string `json:"kubernetes.io/config.mirror,omitempty"`
		// A node's addresses.
		Reported   string `json:"latch/addresses,omitempty"`
		Flannel    string `json:"flannel.alpha.coreos.com/backend-type,omitempty"`
		IPIP       string `json:"projectcalico.org/IPv4IPIPTunnelAddr,omitempty"`
		VXLAN4     string `json:"projectcalico.org/IPv4VXLANTunnelAddr,omitempty"`
		VXLAN6     string `json:"projectcalico.org/IPv6VXLANTunnelAddr,omitempty"`
		WireGuard4 string `json:"projectcalico.org/IPv4WireguardInterfaceAddr,omitempty"`
		WireGuard6 string `json:"projectcalico.org/IPv6WireguardInterfaceAddr,omitempty"`
	} `json:"annotations"`
	OwnerReferences []struct {
		Kind       string `json:"kind"`
		Name       string `json:"name"`
		Controller bool   `json:"controller"`
	} `json:"ownerReferences"`

	ClusterName                ignored `json:"clusterName,omitzero"`
	DeletionGracePeriodSeconds ignored `json:"deletionGracePeriodSeconds,omitzero"`
	Finalizers                 ignored `json:"finalizers,omitzero"`
	Generation                 ignored `json:"generation,omitzero"`
	ManagedFields              ignored `json:"managedFields,omitzero"`
	ResourceVersion            ignored `json:"resourceVersion,omitzero"`
	SelfLink                   ignored `json:"selfLink,omitzero"`
}

type (
	podSubset       = object[podSpec, podStatus]
	namespaceSubset = object[ignored, ignored]
	nodeSubset      = object[nodeSpec, nodeStatus]
)

type podSpec struct {
	NodeName       string      `json:"nodeName"`
	HostNetwork    bool        `json:"hostNetwork"`
	Containers     []container `json:"containers"`
	InitContainers []container `json:"initContainers"`
}

type container struct {
	RestartPolicy *string `json:"restartPolicy"`
	Ports         []struct {
		Name     string `json:"name"`
		Protocol string `json:"protocol"`
		// A program may print 80 as 80.0.
		ContainerPort float64 `json:"containerPort"`
		HostPort      float64 `json:"hostPort"`
		HostIP        string  `json:"hostIP"`
	} `json:"ports"`
}

type podStatus struct {
	Phase     string    `json:"phase"`
	StartTime timestamp `json:"startTime"`
	PodIP     string    `json:"podIP"`
	PodIPs    []struct {
		IP string `json:"ip"`
	} `json:"podIPs"`
	Conditions []struct {
		Type               string    `json:"type"`
		Status             string    `json:"status"`
		Reason             string    `json:"reason"`
		Message            string    `json:"message"`
		LastTransitionTime timestamp `json:"lastTransitionTime"`
	} `json:"conditions"`
}

type nodeSpec struct {
	PodCIDR  string   `json:"podCIDR"`
	PodCIDRs []string `json:"podCIDRs"`
}

type nodeStatus struct {
	Addresses []struct {
		Type    string `json:"type"`
		Address string `json:"address"`
	} `json:"addresses"`
}

// workloadSpec serves every kind of workload.
type workloadSpec struct {
	Template       podTemplate `json:"template"`
	ManualSelector bool        `json:"manualSelector"`
	Replicas       *float64    `json:"replicas"`
	Ordinals       struct {
		Start float64 `json:"start"`
	} `json:"ordinals"`
	JobTemplate struct {
		Spec struct {
			Template podTemplate `json:"template"`
		} `json:"spec"`
	} `json:"jobTemplate"`
}

type podTemplate struct {
	Metadata metadata `json:"metadata"`
	Spec     podSpec  `json:"spec"`
}
