// Package ec2 takes the place of AWS's EC2 client, which is 600,000 lines long.
// AWS's CNI plugins never call it, and need only these names in order to compile.
package ec2

// ServiceID names the service.
const ServiceID = "EC2"
