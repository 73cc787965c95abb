package packets

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/cilium/ebpf/link"
	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

var quickChecks = []string{"--check-interval=" + must.Scale(200*time.Millisecond).String()}

// A fault is something that another program, or a person, can do to one kind of hook.
type fault struct {
	name, hook string
	happen     func(*testing.T, *workload)
}

var faults = []fault{
	{"a link's pin is removed", "tcx", func(t *testing.T, w *workload) {
		must.NoError(t, os.Remove(linkPin(t, w.node, fmt.Sprint("to-pod-", w.server.HostVeth().Attrs().Index))))
	}},
	{"a link is detached", "tcx", func(t *testing.T, w *workload) {
		detach(t, linkPin(t, w.node, fmt.Sprint("from-pod-", w.client.HostVeth().Attrs().Index)))
	}},
	{"a verdict link's pin is removed", "netfilter", func(t *testing.T, w *workload) {
		must.NoError(t, os.Remove(linkPin(t, w.node, "verdict-*")))
	}},
	{"a verdict link is detached", "netfilter", func(t *testing.T, w *workload) { detach(t, linkPin(t, w.node, "verdict-*")) }},
	{"a filter is deleted", "clsact", func(t *testing.T, w *workload) {
		veth := w.client.HostVeth()
		must.NoError(t, w.node.Do(func() error {
			filters, err := filtersOn(veth)
			if err != nil {
				return err
			}
			return netlink.FilterDel(filters[0])
		}))
	}},
	{"the qdisc is deleted", "clsact", func(t *testing.T, w *workload) {
		index := w.server.HostVeth().Attrs().Index
		must.NoError(t, w.node.Do(func() error { return netlink.QdiscDel(clsact(index)) }))
	}},
	{"the table is emptied", "xt_bpf", func(t *testing.T, w *workload) {
		editRuleset(t, w.node, func(nft *nftables.Conn) { nft.FlushTable(latchTable) })
	}},
	{"the table is deleted", "xt_bpf", func(t *testing.T, w *workload) {
		editRuleset(t, w.node, func(nft *nftables.Conn) { nft.DelTable(latchTable) })
	}},
	{"the routing rule is deleted", "xt_bpf", func(t *testing.T, w *workload) {
		rules := markRules(t, w.node)
		must.NoError(t, w.node.Do(func() error { return netlink.RuleDel(&rules[0]) }))
		must.Become(t, "the rule was back", func() bool { return len(markRules(t, w.node)) == len(rules) })
	}},
}

var latchTable = &nftables.Table{Family: nftables.TableFamilyINet, Name: "latch"}

func linkPin(t *testing.T, node *lab.Node, pattern string) string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(node.BPFDir, "v1", "links", pattern))
	if len(paths) == 0 {
		t.Fatalf("no pin matches %s among %q (error: %v)", pattern, pins(t, node), err)
	}
	return paths[0]
}

func detach(t *testing.T, pin string) {
	t.Helper()
	l, err := link.LoadPinnedLink(pin, nil)
	must.NoError(t, err)
	must.NoError(t, errors.Join(l.Detach(), l.Close()))
}

func editRuleset(t *testing.T, node *lab.Node, edit func(*nftables.Conn)) {
	t.Helper()
	var nft nftables.Conn
	edit(&nft)
	must.NoError(t, node.Do(nft.Flush))
}

func TestLostHooksAreRepairedAndReported(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.patientNode(lab.NodeConfig{Flags: quickChecks})
		w := s.workload(node)
		for _, m := range faults {
			before := status(t, node)
			if m.hook != before.GetTcHook() && m.hook != before.GetVerdictHook() {
				continue
			}
			t.Run(m.name, func(t *testing.T) {
				logged := len(node.Daemon.Log())
				m.happen(t, w)
				must.Become(t, "a repair was reported", func() bool { return status(t, node).GetRepairs() > before.GetRepairs() })
				if len(node.Daemon.Log()) == logged {
					t.Error("the repair was not logged")
				}
				w.expectWell(t)
			})
		}
		repairs := status(t, node).GetRepairs()
		if repairs == 0 {
			t.Error("no fault applied to this node's hooks")
		}
		w.expectChangesApply(t)
		if now := status(t, node).GetRepairs(); now != repairs {
			t.Errorf("%d more repairs were reported with nothing broken", now-repairs)
		}
	})
}

func TestRepairsDoNotWaitForTheNextCheck(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node, outside := s.patientNode(lab.NodeConfig{Flags: []string{"--check-interval=1h"}}), s.outside(1)
		s.enforce(egress("client", hosts(outside)))
		early, hooks := s.pod(node, "early"), status(t, node)

		t.Run("ADD puts the verdict back", func(t *testing.T) {
			if hooks.GetVerdictHook() == "xt_bpf" {
				editRuleset(t, node, func(nft *nftables.Conn) { nft.DelTable(latchTable) })
			} else {
				detach(t, linkPin(t, node, "verdict-ipv4-postrouting"))
			}
			client := s.pod(node, "client")
			lab.Expect(t, lab.Allow(client, outside, open...), lab.Deny(client, outside, closed...))
		})

		t.Run("a start repairs a hook, and learns the connections that it missed", func(t *testing.T) {
			node.Kill()
			index := early.HostVeth().Attrs().Index
			if hooks.GetTcHook() == "tcx" {
				detach(t, linkPin(t, node, fmt.Sprint("from-pod-", index)))
				detach(t, linkPin(t, node, fmt.Sprint("to-pod-", index)))
			} else {
				must.NoError(t, node.Do(func() error { return netlink.QdiscDel(clsact(index)) }))
			}
			missed := s.hold(early.Host, outside)
			node.Start()
			if status(t, node).GetRepairs() == 0 {
				t.Error("no repair was reported")
			}
			s.enforce(ingress("early"))
			missed.ExpectAlive(t)
			lab.Expect(t, lab.Deny(outside, early, open...))
		})
	})
}

func TestAFlushedRulesetLetsNothingThroughWhileTheDaemonIsAway(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.patientNode(lab.NodeConfig{})
		w := s.workload(node)
		direct := s.hold(w.client.Host, w.server.Host)
		node.Kill()
		editRuleset(t, node, (*nftables.Conn).FlushRuleset)
		w.proxy.sync(t)

		lab.Expect(t, lab.Deny(w.client, w.untrusted, open...), w.toUntrusted.expect(w.client.Host, lab.Dropped), lab.Deny(w.untrusted, w.server, open...))
		direct.ExpectAlive(t)
		node.Start()
		w.idle = direct
		w.expectWell(t)
	})
}

func TestBreakGlassAndTeardown(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.patientNode(lab.NodeConfig{Flags: quickChecks})
		w := s.workload(node)
		run := func(subcommand string) {
			t.Helper()
			if out := node.Subcommand(subcommand); out.Code != 0 {
				t.Fatalf("latchd %s: %s", subcommand, out)
			}
		}
		expectAllOpen := func() {
			t.Helper()
			lab.Expect(t, lab.Allow(w.untrusted, w.server, open...), lab.Allow(w.server, w.client, open...), w.toUntrusted.expect(w.client.Host, lab.Allowed))
		}
		traffic := s.startTraffic(w.client.Host, w.server.Host)

		node.Kill()
		run("disable")
		expectAllOpen()
		node.Start()
		expectAllOpen()
		if _, err := os.Stat(api.DisabledFile(node.RunDir)); err != nil || !status(t, node).GetDisabled() {
			t.Errorf("after a restart the node does not show as disabled (error: %v)", err)
		}
		w.idle = append(w.idle, s.hold(w.client.Host, w.server.Host)...)
		forbidden := append(s.hold(w.untrusted.Host, w.server.Host), s.hold(w.client.Host, w.untrusted.Host)...)

		run("enable")
		w.expectWell(t)
		forbidden.ExpectCut(t, true)

		for _, bpfDir := range []string{node.BPFDir, node.BPFDir + "/mistaken"} {
			if out := node.Subcommand("teardown", "--bpf-dir", bpfDir); out.Code == 0 {
				t.Fatalf("teardown of %s went ahead under a running daemon: %s", bpfDir, out)
			}
		}
		w.expectWell(t)

		node.Kill()
		run("disable")
		run("teardown")
		if _, err := os.Stat(api.DisabledFile(node.RunDir)); err == nil {
			t.Error("teardown left the file that would disable the next installation")
		}
		traffic.stop(t)
		must.Become(t, "no program was left", func() bool { return len(programsOn(t, node, w.client.HostVeth())) == 0 })
		expectAllOpen()
		w.idle.ExpectAlive(t)
		records, _ := filepath.Glob(filepath.Join(node.RunDir, "endpoints", "*"))
		if left, rules := pins(t, node), markRules(t, node); len(left)+len(rules)+len(records) > 0 || hasLatchTable(t, node) {
			t.Errorf("teardown left the pins %q, the rules %v, the records %q, or the nftables table", left, rules, records)
		}
		must.NoError(t, w.untrusted.Delete())
	})
}

// This one runs alone, before the others, so on a fresh kernel it is latchd that has the modules loaded.
func TestEachKernelGetsItsHooks(t *testing.T) {
	release, err := os.ReadFile("/proc/sys/kernel/osrelease")
	must.NoError(t, err)
	var major, minor int
	_, err = fmt.Sscanf(string(release), "%d.%d", &major, &minor)
	must.NoError(t, err)

	s := newSite(t, bestHooks)
	node := s.node(lab.NodeConfig{})
	s.pod(node, "first")
	got := status(t, node)
	tc, verdict := "clsact", "xt_bpf"
	if version := major*100 + minor; version >= 606 {
		tc, verdict = "tcx", "netfilter"
	} else if version >= 604 {
		verdict = "netfilter"
	}
	if got.GetTcHook() != tc || got.GetVerdictHook() != verdict {
		t.Errorf("Linux %d.%d got %s and %s, want %s and %s", major, minor, got.GetTcHook(), got.GetVerdictHook(), tc, verdict)
	}
}
