// Package types has the two EC2 types that the plugins' shared helpers mention.
package types

// Ipv4PrefixSpecification is a prefix that is delegated to an interface.
type Ipv4PrefixSpecification struct{ Ipv4Prefix *string }

// NetworkInterfacePrivateIpAddress is an address of an interface.
type NetworkInterfacePrivateIpAddress struct {
	Primary          *bool
	PrivateIpAddress *string
}
