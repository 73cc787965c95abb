// Command flannel runs flannel's own backend, Kubernetes subnet manager and
// masquerading on a node of the cluster lab. It stands in for flanneld's main,
// and writes the bridge entry that flannel's CNI plugin would delegate to.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"sync"

	"github.com/flannel-io/flannel/pkg/backend"
	_ "github.com/flannel-io/flannel/pkg/backend/hostgw"
	_ "github.com/flannel-io/flannel/pkg/backend/vxlan"
	"github.com/flannel-io/flannel/pkg/ipmatch"
	"github.com/flannel-io/flannel/pkg/subnet"
	"github.com/flannel-io/flannel/pkg/subnet/kube"
	"github.com/flannel-io/flannel/pkg/trafficmngr/iptables"
	"github.com/google/renameio/v2"
)

var (
	kubeconfig   = flag.String("kubeconfig", "", "the kubeconfig of the cluster; NODE_NAME names the node")
	netConf      = flag.String("net-conf", "", "flannel's net-conf.json, which must be dual-stack")
	conflistPath = flag.String("conflist", "", "the conflist to write")
)

// resyncSeconds is how often flannel checks its rules. Its own 5 would keep a small machine busy.
const resyncSeconds = 60

func main() {
	flag.Parse()
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	subnets, err := kube.NewSubnetManager(ctx, "", *kubeconfig, "flannel.alpha.coreos.com", *netConf, false)
	if err != nil {
		return err
	}
	config, err := subnets.GetNetworkConfig(ctx)
	if err != nil {
		return err
	}
	network, err := register(ctx, subnets, config)
	if err != nil {
		return fmt.Errorf("set up the %s backend: %w", config.BackendType, err)
	}

	var rules iptables.IPTablesManager
	lease := network.Lease()
	err = rules.SetupAndEnsureMasqRules(ctx, config.Network, lease.Subnet, config.Network,
		config.IPv6Network, lease.IPv6Subnet, config.IPv6Network, lease, resyncSeconds, false)
	if err != nil {
		return fmt.Errorf("set up masquerading: %w", err)
	}
	rules.SetupAndEnsureForwardRules(ctx, config.Network, config.IPv6Network, resyncSeconds)

	text := fmt.Appendf(nil, conflist, network.MTU(), lease.Subnet, lease.IPv6Subnet, config.Network, config.IPv6Network)
	if err := renameio.WriteFile(*conflistPath, text, 0o644); err != nil {
		return err
	}
	network.Run(ctx)
	return nil
}

func register(ctx context.Context, subnets subnet.Manager, config *subnet.Config) (backend.Network, error) {
	families, err := ipmatch.GetIPFamily(config.EnableIPv4, config.EnableIPv6)
	if err != nil {
		return nil, err
	}
	uplink, err := ipmatch.LookupExtIface("eth0", "", "", families, ipmatch.PublicIPOpts{})
	if err != nil {
		return nil, err
	}
	chosen, err := backend.NewManager(ctx, subnets, uplink).GetBackend(config.BackendType)
	if err != nil {
		return nil, err
	}
	return chosen.RegisterNetwork(ctx, new(sync.WaitGroup), config)
}

const conflist = `{
  "cniVersion": "1.0.0",
  "name": "cbr0",
  "plugins": [{
    "type": "bridge", "mtu": %d,
    "isGateway": true, "isDefaultGateway": true, "hairpinMode": true, "ipMasq": false,
    "ipam": {
      "type": "host-local",
      "ranges": [[{"subnet": %q}], [{"subnet": %q}]],
      "routes": [{"dst": %q}, {"dst": %q}]
    }
  }, {
    "type": "portmap", "capabilities": {"portMappings": true}
  }]
}
`
