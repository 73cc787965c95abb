// Package apiserver tests latchd against a real kube-apiserver and etcd, with
// real packets. The tests stand in for the kubelet. "make e2e-apiserver" runs them.
package apiserver
