// Command multus imitates Multus, with real delegates. As the type "multus" it is the thin
// plugin, whose configuration embeds the default network. As "multus-shim" it does the thick
// daemon's work itself, and reads that network's file at each ADD. Files stand in for the API server.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
)

type config struct {
	CNIVersion     string
	Delegates      []json.RawMessage
	ClusterNetwork string
	// CNIDir has a record of each sandbox's lists, for DEL.
	CNIDir string
	// PodDir has the lab's manifests, and NetworkDir a conflist NAMESPACE/NAME for each network.
	PodDir, NetworkDir string
}

type call struct {
	config
	*skel.CmdArgs
	cni  *libcni.CNIConfig
	args [][2]string
}

func main() {
	verb := func(f func(call) error) func(*skel.CmdArgs) error {
		return func(args *skel.CmdArgs) error {
			c := call{CmdArgs: args}
			if err := json.Unmarshal(args.StdinData, &c.config); err != nil {
				return err
			}
			for pair := range strings.SplitSeq(args.Args, ";") {
				key, value, _ := strings.Cut(pair, "=")
				c.args = append(c.args, [2]string{key, value})
			}
			c.cni = libcni.NewCNIConfigWithCacheDir(filepath.SplitList(args.Path), c.CNIDir, nil)
			return f(c)
		}
	}
	skel.PluginMainFuncs(skel.CNIFuncs{Add: verb(call.add), Del: verb(call.del)}, version.All, "")
}

func (c call) arg(key string) string {
	return c.args[slices.IndexFunc(c.args, func(pair [2]string) bool { return pair[0] == key })][1]
}

// lists returns the pod's default network, and then those that it asks for.
func (c call) lists() (lists []json.RawMessage, err error) {
	var pod struct {
		Metadata struct{ Annotations map[string]string }
	}
	text, err := os.ReadFile(fmt.Sprintf("%s/pod.%s.%s.json", c.PodDir, c.arg("K8S_POD_NAMESPACE"), c.arg("K8S_POD_NAME")))
	if err := cmp.Or(err, json.Unmarshal(text, &pod)); err != nil {
		return nil, err
	}
	var files []string
	switch other := pod.Metadata.Annotations["v1.multus-cni.io/default-network"]; {
	case other != "":
		files = []string{filepath.Join(c.NetworkDir, other)}
	case c.ClusterNetwork != "":
		files = []string{c.ClusterNetwork}
	default:
		lists = c.Delegates
	}
	for name := range strings.FieldsFuncSeq(pod.Metadata.Annotations["k8s.v1.cni.cncf.io/networks"], func(r rune) bool { return r == ',' }) {
		files = append(files, filepath.Join(c.NetworkDir, name))
	}
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		lists = append(lists, text)
	}
	return lists, nil
}

func (c call) record() string { return filepath.Join(c.CNIDir, c.ContainerID) }

type step func(context.Context, *libcni.NetworkConfigList, *libcni.RuntimeConf) error

// run takes a step for the ith of a pod's lists.
func (c call) run(i int, text []byte, f step) error {
	list, err := libcni.NetworkConfFromBytes(text)
	if err != nil {
		return err
	}
	ifname := c.IfName
	if i > 0 {
		ifname = fmt.Sprint("net", i)
	}
	return f(context.Background(), list, &libcni.RuntimeConf{ContainerID: c.ContainerID, NetNS: c.Netns, IfName: ifname, Args: c.args})
}

func (c call) add() error {
	lists, err := c.lists()
	if err != nil {
		return err
	}
	record, err := json.Marshal(lists)
	if err := errors.Join(err, os.MkdirAll(c.CNIDir, 0o700), os.WriteFile(c.record(), record, 0o600)); err != nil {
		return err
	}
	var results []types.Result
	for i, text := range lists {
		err := c.run(i, text, func(ctx context.Context, list *libcni.NetworkConfigList, rt *libcni.RuntimeConf) error {
			result, err := c.cni.AddNetworkList(ctx, list, rt)
			results = append(results, result)
			return err
		})
		if err != nil {
			return err
		}
	}
	return types.PrintResult(results[0], c.CNIVersion)
}

func (c call) del() error {
	text, err := os.ReadFile(c.record())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var lists []json.RawMessage
	errs := []error{err, json.Unmarshal(text, &lists)}
	for i, text := range slices.Backward(lists) {
		errs = append(errs, c.run(i, text, c.cni.DelNetworkList))
	}
	return errors.Join(append(errs, os.Remove(c.record()))...)
}
