// Command routed is a CNI plugin for tests. It wires a pod, and reports it, in
// the shape of a primary that cannot run outside its cloud or cluster.
package main

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"
	"github.com/containernetworking/plugins/pkg/ipam"
)

type config struct {
	types.PluginConf
	Shape string `json:"shape"`
}

type podArgs struct {
	types.CommonArgs
	K8S_POD_NAMESPACE, K8S_POD_NAME types.UnmarshallableString //nolint:revive // CNI_ARGS has these names.
}

func main() { skel.PluginMainFuncs(skel.CNIFuncs{Add: add, Del: del}, version.All, "routed") }

func add(args *skel.CmdArgs) error {
	conf, v, err := parse(args)
	if err != nil {
		return err
	}
	lease, err := ipam.ExecAdd(conf.IPAM.Type, args.StdinData)
	if err != nil {
		return err
	}
	result, err := types100.GetResult(lease)
	if err != nil {
		return err
	}
	if err := v.create(result.IPs); err != nil {
		return err
	}

	switch conf.Shape {
	case "calico":
		result.Interfaces = []*types100.Interface{{Name: v.hostName}}
	case "calico-with-sandbox":
		result.Interfaces = []*types100.Interface{{Name: v.hostName, Sandbox: args.Netns}}
	case "kindnet":
		result.Interfaces = []*types100.Interface{{Name: v.podName}}
	default:
		return fmt.Errorf("unknown shape %q", conf.Shape)
	}
	result.Routes = nil
	return types.PrintResult(result, conf.CNIVersion)
}

func del(args *skel.CmdArgs) error {
	conf, v, err := parse(args)
	if err != nil {
		return err
	}
	if err := v.remove(); err != nil {
		return err
	}
	return ipam.ExecDel(conf.IPAM.Type, args.StdinData)
}

func parse(args *skel.CmdArgs) (conf config, v veth, err error) {
	var pod podArgs
	if err := types.LoadArgs(args.Args, &pod); err != nil {
		return conf, v, err
	}
	if err := json.Unmarshal(args.StdinData, &conf); err != nil {
		return conf, v, err
	}
	// A pod that is made again under its name gets the same veth name.
	hash := fmt.Sprintf("%x", sha256.Sum256([]byte(pod.K8S_POD_NAMESPACE+"."+pod.K8S_POD_NAME)))[:11]
	v = veth{netns: args.Netns, podName: args.IfName, hostName: "knet" + hash}
	if strings.HasPrefix(conf.Shape, "calico") {
		v.hostName, v.proxyARP = "cali"+hash, true
	}
	return conf, v, nil
}
