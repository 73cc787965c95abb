// Package api names the sockets on which latchd serves its gRPC services.
// The services themselves are in the packages below this one.
package api

import "path/filepath"

// DefaultRunDir holds the daemon's sockets and records unless it is told otherwise.
const DefaultRunDir = "/run/latch"

// CNISocket returns the path of the socket that serves the CNI service.
func CNISocket(runDir string) string { return filepath.Join(runDir, "cni.sock") }

// AdminSocket returns the path of the socket that serves the admin service.
func AdminSocket(runDir string) string { return filepath.Join(runDir, "admin.sock") }

// DisabledFile returns the path of the file that exists while an operator has
// turned enforcement off. The plugin then lets pods start without the daemon.
func DisabledFile(runDir string) string { return filepath.Join(runDir, "disabled") }

// PodCondition is the type of the pod condition that is true while a pod is
// Enforced or Degraded. Its reason is PolicyInForce for an Enforced pod, and
// otherwise the state's name. Its message lists the pod's addresses, with commas
// between. Unless the pod is Enforced, a last item explains its state.
const PodCondition = "latch/Enforced"

// NodeAddresses is the annotation in which a node's daemon lists, with commas
// between, the node's addresses that its object does not otherwise show.
const NodeAddresses = "latch/addresses"
