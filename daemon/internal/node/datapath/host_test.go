//go:build !guest

package datapath

const (
	propertyChecks = "50"
	meetsEveryKind = true
	inboundFrames  = true
)
