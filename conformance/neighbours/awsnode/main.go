// Command awsnode stands in for ipamd, the address daemon of AWS's VPC CNI, on a
// node of the cluster lab. It has AWS's own code set up the node's rules and routing
// tables, and gives AWS's plugin addresses from fixed ranges. It contacts no AWS service.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/aws/amazon-vpc-cni-k8s/pkg/networkutils"
	"github.com/aws/amazon-vpc-cni-k8s/rpc"
	"github.com/google/renameio/v2"
	"google.golang.org/grpc"
)

// socket is where AWS's plugin looks for ipamd.
const socket = "/var/run/aws-node/ipamd.sock"

func main() {
	var n node
	conflistPath := flag.String("conflist", "", "the conflist to write")
	flag.Func("vpc", "the VPC's ranges, separated by commas", func(text string) error {
		n.vpc = strings.Split(text, ",")
		return nil
	})
	flag.TextVar(&n.ipv4, "ipv4", netip.Addr{}, "the node's IPv4 address, which pods' external traffic gets")
	flag.Func("eni", "ADDRESS/BITS=POD-RANGE of eth0, and then of eth1 and so on", n.addENI)
	flag.Parse()
	if err := n.run(*conflistPath); err != nil {
		log.Fatal(err)
	}
}

type node struct {
	vpc  []string
	ipv4 netip.Addr
	enis []eni
}

// An eni is a network interface, and the pod addresses that the VPC routes to it.
type eni struct {
	mac           string
	address, pods netip.Prefix
}

func (n *node) addENI(text string) error {
	link, err := net.InterfaceByName(fmt.Sprint("eth", len(n.enis)))
	if err != nil {
		return err
	}
	address, pods, _ := strings.Cut(text, "=")
	e := eni{mac: link.HardwareAddr.String()}
	err = errors.Join(e.address.UnmarshalText([]byte(address)), e.pods.UnmarshalText([]byte(pods)))
	n.enis = append(n.enis, e)
	return err
}

func (n *node) run(conflistPath string) error {
	if len(n.enis) == 0 {
		return errors.New("give at least one -eni")
	}
	ipv6 := n.enis[0].pods.Addr().Is6()
	if err := n.setUp(ipv6); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(socket), 0o755); err != nil {
		return err
	}
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	text := fmt.Appendf(nil, conflist, networkutils.GetEthernetMTU(), ipv6, n.ipv4)
	if err := renameio.WriteFile(conflistPath, text, 0o644); err != nil {
		return err
	}
	server := grpc.NewServer()
	rpc.RegisterCNIBackendServer(server, newPool(n.enis))
	return server.Serve(listener)
}

func (n *node) setUp(ipv6 bool) error {
	network, err := networkutils.New()
	if err != nil {
		return err
	}
	primary := net.IP(n.enis[0].address.Addr().AsSlice())
	if err := network.SetupHostNetwork(n.vpc, n.enis[0].mac, &primary, false, ipv6); err != nil {
		return err
	}
	for device := 1; device < len(n.enis); device++ {
		e, table := n.enis[device], networkutils.CalculateRouteTableId(device, 0)
		err := network.SetupENINetwork(e.address.Addr().String(), e.mac, 0, e.address.Masked().String(), len(n.enis), false, table, false)
		if err != nil {
			return err
		}
	}
	return nil
}

// As by default on EKS, egress-cni is enabled only to give IPv6 pods IPv4.
const conflist = `{
  "cniVersion": "0.4.0",
  "name": "aws-cni",
  "disableCheck": true,
  "plugins": [{
    "name": "aws-cni", "type": "aws-cni", "mtu": "%[1]d", "vethPrefix": "eni",
    "capabilities": {"io.kubernetes.cri.pod-annotations": true},
    "pluginLogFile": "/var/log/aws-routed-eni/plugin.log"
  }, {
    "name": "egress-cni", "type": "egress-cni", "mtu": "%[1]d", "enabled": "%[2]t", "nodeIP": %[3]q,
    "ipam": {
      "type": "host-local",
      "ranges": [[{"subnet": "169.254.172.0/22"}]],
      "routes": [{"dst": "0.0.0.0/0"}],
      "dataDir": "/run/cni/v6pd/egress-v4-ipam"
    },
    "pluginLogFile": "/var/log/aws-routed-eni/egress-v4-plugin.log"
  }, {
    "type": "portmap", "capabilities": {"portMappings": true}, "snat": true
  }]
}
`
