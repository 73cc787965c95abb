//go:build guest

package datapath

// An emulated machine is too slow for more.
const propertyChecks = "8"
