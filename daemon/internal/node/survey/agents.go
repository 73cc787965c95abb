package survey

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"unsafe"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/preflight"
)

// agents are the other policy engines, by how the name of one of their tables or chains begins.
var agents = []struct {
	name     string
	prefixes []string
	remedy   string
}{
	{"kube-router", []string{"KUBE-ROUTER-", "KUBE-NWPLCY-"}, "Turn it off (disable-network-policy in k3s) and remove its rules, as docs/primaries.md describes."},
	{"Calico", []string{"cali-", "calico"}, "Leave every decision to Latch with the policy in docs/primaries.md."},
	{"kube-network-policies", []string{"kube-network-policies", "kindnet-network-policies"}, "Remove it, or start kindnet with --network-policy=false."},
	{"Azure NPM", []string{"AZURE-NPM"}, "Remove it from the cluster."},
	{"Weave Net", []string{"WEAVE-NPC"}, "Remove the container weave-npc, and set EXPECT_NPC=0."},
}

var awsAgentPrograms = []string{"handle_ingress", "handle_egress"}

func addAgent(r *preflight.Report, name, evidence, remedy string) {
	r.Add(preflight.Agents, preflight.Warning,
		fmt.Sprintf("%s also enforces policy (%s); a packet must pass both, and Latch cannot explain the other's drops", name, evidence),
		"Install Latch first. "+remedy)
}

func findAgents(r *preflight.Report) error {
	chains, err := new(nftables.Conn).ListChains()
	if errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EINVAL) { // the kernel has no nftables
		err = nil
	}
	legacy, legacyErr := legacyFilterTable()
	var names []string
	for _, c := range chains {
		names = append(names, c.Table.Name, c.Name)
	}
	for _, agent := range agents {
		i := slices.IndexFunc(agent.prefixes, func(prefix string) bool {
			return bytes.Contains(legacy, []byte("\x00"+prefix)) || slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, prefix) })
		})
		if i >= 0 {
			addAgent(r, agent.name, "the node has its "+agent.prefixes[i]+"* rules", agent.remedy)
		}
	}
	if err := errors.Join(err, legacyErr); err != nil {
		return fmt.Errorf("list the node's firewall rules: %w", err)
	}
	r.Seen[preflight.Agents] = "the rules of nftables and iptables"
	return nil
}

// legacyFilterTable returns iptables-legacy's table "filter" as the kernel stores it, with
// the names of its chains in plain text. Asking for a table that is not in use would create it.
func legacyFilterTable() ([]byte, error) {
	inUse, _ := os.ReadFile("/proc/thread-self/net/ip_tables_names") // missing without the module
	if !slices.Contains(strings.Fields(string(inUse)), "filter") {
		return nil, nil
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return nil, err
	}
	defer unix.Close(socket)
	// struct ipt_getinfo and struct ipt_get_entries of linux/netfilter_ipv4/ip_tables.h
	const (
		getInfo, infoLength, infoSizeAt          = 64, 84, 80
		getEntries, entriesHeader, entriesSizeAt = 65, 40, 32
	)
	get := func(option uintptr, buffer []byte) error {
		copy(buffer, "filter")
		length := uint32(len(buffer))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), unix.SOL_IP, option, uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&length)), 0)
		if errno != 0 {
			return fmt.Errorf("iptables-legacy: %w", errno)
		}
		return nil
	}
	info := make([]byte, infoLength)
	if err := get(getInfo, info); err != nil {
		return nil, err
	}
	entries := make([]byte, entriesHeader+binary.NativeEndian.Uint32(info[infoSizeAt:]))
	copy(entries[entriesSizeAt:], info[infoSizeAt:])
	return entries, get(getEntries, entries)
}
