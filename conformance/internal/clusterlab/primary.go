package clusterlab

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A Primary is what gives a lab's pods their network.
type Primary string

// The primaries. All but the first are built from conformance/neighbours.
const (
	// Reference is the ptp plugin on node-1 and the bridge plugin on node-2, with fixed routes.
	Reference     Primary = "reference"
	FlannelVXLAN  Primary = "flannel-vxlan"
	FlannelHostGW Primary = "flannel-host-gw"
	// AWSIPv4 has IPv4 pods behind two interfaces on each node.
	AWSIPv4 Primary = "aws-ipv4"
	// AWSIPv6 has IPv6 pods, each with a second veth for IPv4 traffic to the outside.
	AWSIPv6 Primary = "aws-ipv6"
)

var primaries = []Primary{Reference, FlannelVXLAN, FlannelHostGW, AWSIPv4, AWSIPv6}

func primaryFromEnv() (Primary, error) {
	p := cmp.Or(Primary(os.Getenv(EnvPrimary)), Reference)
	if !slices.Contains(primaries, p) {
		return "", fmt.Errorf("%s is %q, but must be one of %q", EnvPrimary, p, primaries)
	}
	return p, nil
}

func (p Primary) isFlannel() bool { return p == FlannelVXLAN || p == FlannelHostGW }
func (p Primary) isAWS() bool     { return p == AWSIPv4 || p == AWSIPv6 }

// only returns those of an IPv4 and an IPv6 prefix whose family pods and Services have.
func (p Primary) only(both []netip.Prefix) []netip.Prefix {
	switch p {
	case AWSIPv4:
		return both[:1]
	case AWSIPv6:
		return both[1:]
	default:
		return both
	}
}

// nodeIPs returns the addresses in a Node's status. An IPv6 node on EKS has IPv4 too.
func (p Primary) nodeIPs(node nodeSpec) string {
	v4, v6 := node.Addresses[0].Addr().String(), node.Addresses[1].Addr().String()
	switch p {
	case AWSIPv4:
		return v4
	case AWSIPv6:
		return v6 + "," + v4
	default:
		return v4 + "," + v6
	}
}

// An uplink is a node's interface on the hub. It carries the traffic of the pods
// in podRanges[i], which the hub routes to addresses[i].
type uplink struct{ addresses, podRanges []netip.Prefix }

// uplinks returns a node's eth0, and its eth1 if it has one.
func (p Primary) uplinks(node nodeSpec) []uplink {
	if p != AWSIPv4 {
		return []uplink{{node.Addresses, node.PodRanges}}
	}
	lower, upper, second := node.PodRanges[0].Addr().As4(), node.PodRanges[0].Addr().As4(), node.Addresses[0].Addr().As4()
	upper[3] = 128
	second[3] += 10
	prefix := func(address [4]byte, bits int) []netip.Prefix {
		return []netip.Prefix{netip.PrefixFrom(netip.AddrFrom4(address), bits)}
	}
	return []uplink{{node.Addresses[:1], prefix(lower, 25)}, {prefix(second, 24), prefix(upper, 25)}}
}

// awsPlugins maps the programs of AWS's CNI plugins to their names in a conflist.
var awsPlugins = map[string]string{"routed-eni-cni-plugin": "aws-cni", "egress-cni-plugin": "egress-cni"}

// packages returns what the primary needs of conformance/neighbours.
func (p Primary) packages() []string {
	switch {
	case p.isFlannel():
		return []string{"./flannel"}
	case p.isAWS():
		packages := []string{"./awsnode"}
		for program := range awsPlugins {
			packages = append(packages, "github.com/aws/amazon-vpc-cni-k8s/cmd/"+program)
		}
		return packages
	default:
		return nil
	}
}

// daemonEnv is for every daemon of a node, since containerd passes it on to CNI plugins.
func daemonEnv(node string) []string {
	return []string{
		"TMPDIR=" + nodeTemp, "NODE_NAME=" + node,
		"AWS_EC2_METADATA_DISABLED=true", "AWS_VPC_ENI_MTU=1500", "AWS_VPC_K8S_CNI_LOG_FILE=stderr",
	}
}

const flannelConfig = `{"Network": %q, "IPv6Network": %q, "EnableIPv6": true, "Backend": {"Type": %q}}`

// boot prepares the primary on a node that is booting, and returns its daemons.
// Every primary writes its conflist afresh on every boot.
func (p Primary) boot(lab labDir, node nodeSpec) ([][]string, error) {
	switch {
	case p.isFlannel():
		file := filepath.Join(nodeTemp, "net-conf.json")
		config := fmt.Appendf(nil, flannelConfig, podRanges[0], podRanges[1], strings.TrimPrefix(string(p), "flannel-"))
		argv := []string{lab.program("flannel"), "-conflist", ConflistPath, "-kubeconfig", lab.kubeconfig("admin"), "-net-conf", file}
		return [][]string{argv}, os.WriteFile(file, config, 0o644)
	case p.isAWS():
		vpc := commaList([]netip.Prefix{p.only(hubAddresses)[0].Masked(), p.only(podRanges)[0]})
		argv := []string{lab.program("awsnode"), "-conflist", ConflistPath, "-vpc", vpc, "-ipv4", node.Addresses[0].Addr().String()}
		for _, u := range p.uplinks(node) {
			argv = append(argv, "-eni", fmt.Sprintf("%s=%s", p.only(u.addresses)[0], p.only(u.podRanges)[0]))
		}
		return [][]string{argv}, nil
	default:
		return nil, os.WriteFile(ConflistPath, conflist(node), 0o644)
	}
}
