// Package packets holds the black-box tests of the promise that no allowed
// packet dies and no forbidden one passes: flows, whole packets, Services,
// restarts and adoption.
//
// The build tag "guest" adds what needs IPVS or SCTP sockets; make test-kernels sets it.
package packets
