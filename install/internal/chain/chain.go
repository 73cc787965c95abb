// Package chain puts the plugin on a node and into its CNI configuration,
// keeps it there, and takes it out again.
//
// The entry goes into the primary's conflist, and into a copy of it that sorts
// first. Runtimes load the copy, so a primary that rewrites its file cannot unchain
// Latch, and the plugin refuses new pods while the copy is out of date.
package chain

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/containernetworking/cni/libcni"
)

// dropInName sorts last in a network's drop-in directory.
const dropInName = "zz-latch.conf"

// ErrNoNetwork means that the primary plugin has written no configuration yet.
var ErrNoNetwork = errors.New("no CNI configuration yet")

// Node says where a node keeps its CNI files.
type Node struct {
	// ConfDir and BinDir are the container runtime's CNI directories.
	ConfDir, BinDir string
	// CacheDir is libcni's, where runtimes record how they set up each sandbox.
	CacheDir string
	// RunDir is latchd's.
	RunDir string
	// Plugin is the binary to install.
	Plugin string
	// DropIn also lists the plugin in the network's drop-in directory. On runtimes
	// that read it, that also covers a list of which Latch has no copy, such as Istio's.
	DropIn bool
}

// confFiles returns the files that runtimes consider. They load the first.
func (n Node) confFiles() ([]string, error) {
	return libcni.ConfFiles(n.ConfDir, []string{".conf", ".conflist", ".json"})
}

func (n Node) binary() string { return filepath.Join(n.BinDir, pluginName) }

// Install puts the binary in place, then chains it.
func (n Node) Install() error {
	if err := n.installBinary(); err != nil {
		return err
	}
	return n.chain()
}

func (n Node) installBinary() error {
	program, err := os.ReadFile(n.Plugin)
	if err != nil {
		return fmt.Errorf("read the plugin: %w", err)
	}
	changed, err := put(n.binary(), program, 0o755)
	if changed && err == nil {
		slog.Info("installed the plugin", "file", n.binary())
	}
	return err
}

// chain changes nothing while there is no network. A copy then stays and holds
// pods back, since the primary's file will return without our entry.
func (n Node) chain() error {
	return retry(func() error {
		plans, planErr := n.plans()
		var copies, dropIns []string
		var refusal error
		for _, p := range plans {
			if err := n.apply(p); err != nil {
				return fmt.Errorf("chain into %s: %w", p.source, err)
			}
			copies, dropIns = append(copies, p.copy), append(dropIns, p.dropIn)
			refusal = errors.Join(refusal, p.refusal)
		}
		if planErr != nil {
			return errors.Join(refusal, planErr)
		}
		if err := errors.Join(refusal, n.removeCopies(copies...), n.removeDropIns(dropIns...)); err != nil {
			return err
		}
		return checkMultus(plans)
	})
}

func (n Node) apply(p plan) error {
	// The copy comes first, since new pods wait for it.
	if p.copy != "" {
		renewed, err := put(p.copy, p.copyText, p.old.info.Mode().Perm())
		if err != nil {
			return err
		}
		if renewed {
			slog.Info("copied", "from", p.source, "to", p.copy)
		}
	}
	edited := !bytes.Equal(p.text, p.old.text)
	if edited {
		if err := swap(p.source, p.old, p.text); err != nil {
			return err
		}
		slog.Info("edited", "file", p.source, "chained", p.refusal == nil)
	}
	if p.dropIn != "" {
		if err := os.MkdirAll(filepath.Dir(p.dropIn), 0o755); err != nil {
			return err
		}
		dropped, err := put(p.dropIn, append(newEntry(n.RunDir).text(), '\n'), 0o644)
		if err != nil {
			return err
		}
		edited = edited || dropped
	}
	if !edited {
		return nil
	}
	return n.triggerReload()
}

// Check fails unless a sandbox made now would go through the plugin.
func (n Node) Check() error {
	if _, err := os.Stat(n.binary()); err != nil {
		return fmt.Errorf("the plugin is not installed: %w", err)
	}
	plans, err := n.plans()
	for _, p := range plans {
		err = errors.Join(err, p.check())
	}
	if err != nil {
		return err
	}
	return checkMultus(plans)
}

func (p plan) check() error {
	if p.refusal != nil {
		return p.refusal
	}
	if !bytes.Equal(p.old.text, p.text) {
		return fmt.Errorf("%s: Latch is not chained", p.source)
	}
	if p.copy != "" {
		if now, err := read(p.copy); err != nil || !bytes.Equal(now.text, p.copyText) {
			return fmt.Errorf("%s: Latch is not chained: %s is missing or out of date", p.source, p.copy)
		}
	}
	if p.dropIn != "" {
		if _, err := os.Stat(p.dropIn); err != nil {
			return fmt.Errorf("the drop-in is missing: %w", err)
		}
	}
	return nil
}

// triggerReload makes runtimes reload. They watch only the top directory, so they
// miss a change to a drop-in or to the target of a link.
func (n Node) triggerReload() error {
	f, err := os.CreateTemp(n.ConfDir, tempPattern)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return errors.Join(f.Close(), os.Remove(f.Name()))
}
