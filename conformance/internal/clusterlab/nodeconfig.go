package clusterlab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// ConflistPath is where a node's primary plugin keeps its configuration.
const ConflistPath = "/etc/cni/net.d/10-lab.conflist"

// A ProxyMode is a mode of kube-proxy.
type ProxyMode string

// The modes that the lab runs.
const (
	IPTables ProxyMode = "iptables"
	NFTables ProxyMode = "nftables"
)

// formatDisk lays out the files that a node has before its first boot.
func formatDisk(lab labDir, primary Primary, node nodeSpec, caFile string) error {
	disk := lab.disk(node.Name)
	var files unix.Rlimit
	errs := []error{unix.Getrlimit(unix.RLIMIT_NOFILE, &files)}
	for _, subdir := range []string{"var/lib", "var/log", "var/tmp", "opt/cni/bin", "cni/net.d", "etc-upper", "etc-work"} {
		errs = append(errs, os.MkdirAll(filepath.Join(disk, subdir), 0o755))
	}
	errs = append(errs, os.Symlink("/run", filepath.Join(disk, "var/run")))
	for _, plugin := range cniPlugins {
		name := filepath.Base(plugin)
		errs = append(errs, os.Link(lab.program(name), filepath.Join(disk, "opt/cni/bin", name)))
	}
	if primary.isAWS() {
		for program, name := range awsPlugins {
			errs = append(errs, os.Link(lab.program(program), filepath.Join(disk, "opt/cni/bin", name)))
		}
	}
	for name, text := range map[string]string{
		"etc-upper/resolv.conf": "",
		"etc-upper/machine-id":  fmt.Sprintf("%032x\n", node.Name),
		"containerd.toml":       fmt.Sprintf(containerdConfig, pauseImage),
		"kubelet.yaml":          fmt.Sprintf(kubeletConfig, caFile, files.Max, yamlList(primary.dnsAddrs())),
	} {
		errs = append(errs, os.WriteFile(filepath.Join(disk, name), []byte(text), 0o644))
	}
	return errors.Join(append(errs, writeProxyConfig(lab, primary, node.Name, node.Proxy))...)
}

// Without CAP_SYS_RESOURCE nothing may lower its OOM score or raise its file
// limit, so containerd, the kubelet and kube-proxy are all told not to try.
const containerdConfig = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/opt/cni/bin"
conf_dir = "/etc/cni/net.d"
`

// The machine's disk may be nearly full; that must evict no pod and no image.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509:
    clientCAFile: %q
maxOpenFiles: %d
clusterDNS: %s
clusterDomain: cluster.local
oomScoreAdj: 0
containerRuntimeEndpoint: unix://` + containerdSocket + `
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
volumePluginDir: /var/lib/kubelet/volume-plugins
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard:
  memory.available: 0%%
`

const containerdSocket = "/run/containerd/containerd.sock"

// The size of the conntrack table is machine-wide, so kube-proxy leaves it alone.
const proxyConfig = `apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: %s
clusterCIDR: %q
clientConnection:
  kubeconfig: %q
oomScoreAdj: 0
conntrack:
  maxPerCore: 0
  min: 0
`

// writeProxyConfig writes in place. A running kube-proxy exits when it sees
// that, and the node starts it again.
func writeProxyConfig(lab labDir, primary Primary, node string, mode ProxyMode) error {
	clusterCIDR := commaList(podRanges)
	if primary.isAWS() {
		clusterCIDR = "" // pods share the VPC's range with other hosts
	}
	text := fmt.Sprintf(proxyConfig, mode, clusterCIDR, lab.kubeconfig("kube-proxy"))
	return os.WriteFile(filepath.Join(lab.disk(node), "kube-proxy.yaml"), []byte(text), 0o644)
}

// conflist is that of the Reference primary.
func conflist(node nodeSpec) []byte {
	settings := ""
	if node.Plugin == "bridge" {
		settings = `"bridge": "cni0", "isGateway": true, "hairpinMode": true,`
	}
	return fmt.Appendf(nil, `{
  "cniVersion": "1.0.0",
  "name": "lab",
  "plugins": [{
    "type": %q, %s
    "ipam": {
      "type": "host-local",
      "ranges": [[{"subnet": %q}], [{"subnet": %q}]],
      "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]
    }
  }]
}
`, node.Plugin, settings, node.PodRanges[0], node.PodRanges[1])
}
