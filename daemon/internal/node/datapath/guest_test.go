//go:build guest

package datapath

const (
	// An emulated machine is too slow for more.
	propertyChecks = "8"
	meetsEveryKind = false
	// Before Linux 5.16 a test run cannot say where a frame came in, so each would be the node's own.
	inboundFrames = false
)
