// Package v1alpha1 has the Go types of Latch's custom resources. The chart has their schemas.
package v1alpha1

import "k8s.io/apimachinery/pkg/runtime/schema"

// The API group and version of every kind in this package.
const (
	Group      = "latch-policy.github.io"
	Version    = "v1alpha1"
	APIVersion = Group + "/" + Version
)

// The resources that the hub writes.
var (
	PolicyStatuses = schema.GroupVersionResource{Group: Group, Version: Version, Resource: "policystatuses"}
	TrafficReports = schema.GroupVersionResource{Group: Group, Version: Version, Resource: "trafficreports"}
)
