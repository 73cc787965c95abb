//go:build !guest

package datapath

const (
	propertyChecks = "50"
	inboundFrames  = true
)
