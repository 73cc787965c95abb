// Package chain puts the plugin on a node and into its CNI configuration,
// keeps it there, and takes it out again.
package chain

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"

	"github.com/latch-policy/latch/internal/settings"
)

const (
	// wrapperSuffix names the list that wraps a single plugin's file.
	// It sorts before ".conf" and ".json", so runtimes prefer it.
	wrapperSuffix = ".by-latch.conflist"
	// dropInName sorts last in a network's drop-in directory.
	dropInName = "zz-latch.conf"
)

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
	// DropIn also lists the plugin in the network's drop-in directory, which
	// outlasts a rewrite of the conflist on runtimes that read it.
	DropIn bool
}

// plan is what the active configuration needs.
type plan struct {
	source string   // the primary's file
	old    snapshot // of source
	target string   // the file that runtimes are to load: source, or its wrapper
	text   []byte   // of target
	dropIn string   // empty for none
}

func (n Node) plan() (plan, error) {
	// An entry that the plugin refuses would keep every pod from starting.
	if _, _, err := settings.Parse(newEntry(n.RunDir).text()); err != nil {
		return plan{}, fmt.Errorf("the run directory %q is not a valid runDir: %w", n.RunDir, err)
	}
	files, err := n.confFiles()
	if err != nil {
		return plan{}, err
	}
	files = slices.DeleteFunc(files, isWrapper)
	if len(files) == 0 {
		return plan{}, fmt.Errorf("%s: %w", n.ConfDir, ErrNoNetwork)
	}
	p := plan{source: files[0], target: files[0]}
	p.old, err = readAtMost(p.source, settings.MaxFileSize)
	if err != nil {
		return plan{}, err
	}
	if err := n.fill(&p); err != nil {
		return plan{}, fmt.Errorf("%s: %w", p.source, err)
	}
	return p, nil
}

func (n Node) fill(p *plan) (err error) {
	text := p.old.text
	if ext := filepath.Ext(p.source); ext != ".conflist" {
		// Multus would take a wrapper for its own delegate, and call itself for ever.
		if kind, _ := pluginKind(text); kind == "multus" || kind == "multus-shim" {
			return fmt.Errorf(`"type" is %q, and Latch cannot be chained behind Multus in a single-plugin file`, kind)
		}
		p.target = strings.TrimSuffix(p.source, ext) + wrapperSuffix
		text, err = listOf(text)
		if err != nil {
			return err
		}
	}
	c, err := parseConflist(text)
	if err != nil {
		return err
	}
	network, err := c.network()
	if err != nil {
		return err
	}
	dir := filepath.Join(n.ConfDir, network.Name)
	if len(c.plugins) == 0 {
		others, _ := libcni.ConfFiles(dir, []string{".conf"})
		if !slices.ContainsFunc(others, func(f string) bool { return filepath.Base(f) != dropInName }) {
			return fmt.Errorf(`network %s: "plugins" is missing, and %s has no plugin either`, network.Name, dir)
		}
	}
	if (n.DropIn || len(c.plugins) == 0) && !network.LoadOnlyInlinedPlugins {
		p.dropIn = filepath.Join(dir, dropInName)
	}
	p.text = c.with(newEntry(n.RunDir))
	return nil
}

// confFiles returns the files that runtimes consider. They load the first.
func (n Node) confFiles() ([]string, error) {
	return libcni.ConfFiles(n.ConfDir, []string{".conf", ".conflist", ".json"})
}

func isWrapper(path string) bool { return strings.HasSuffix(path, wrapperSuffix) }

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

func (n Node) chain() error {
	return retry(func() error {
		p, err := n.plan()
		if errors.Is(err, ErrNoNetwork) {
			// A wrapper must not keep alive a network that its primary withdrew.
			return errors.Join(err, n.removeWrappers(""))
		}
		if err != nil {
			return err
		}
		return n.apply(p)
	})
}

func (n Node) apply(p plan) (err error) {
	var changed bool
	if p.target != p.source {
		changed, err = put(p.target, p.text, p.old.info.Mode().Perm())
	} else if !bytes.Equal(p.text, p.old.text) {
		changed, err = true, swap(p.source, p.old, p.text)
	}
	if err != nil {
		return fmt.Errorf("chain into %s: %w", p.source, err)
	}
	if changed {
		slog.Info("chained", "file", p.target)
	}

	if p.dropIn != "" {
		if err := os.MkdirAll(filepath.Dir(p.dropIn), 0o755); err != nil {
			return err
		}
		dropped, err := put(p.dropIn, append(newEntry(n.RunDir).text(), '\n'), 0o644)
		if err != nil {
			return err
		}
		changed = changed || dropped
	}
	if err := errors.Join(n.removeWrappers(p.target), n.removeDropIns(p.dropIn)); err != nil || !changed {
		return err
	}
	return n.triggerReload()
}

// Check fails unless a sandbox made now would go through the plugin.
func (n Node) Check() error {
	if _, err := os.Stat(n.binary()); err != nil {
		return fmt.Errorf("the plugin is not installed: %w", err)
	}
	p, err := n.plan()
	if err != nil {
		return err
	}
	if now, err := read(p.target); err != nil || !bytes.Equal(now.text, p.text) {
		return fmt.Errorf("%s: Latch is not chained", p.source)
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
