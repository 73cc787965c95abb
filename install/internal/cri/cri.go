// Package cri reads how the node's container runtime loads CNI configuration.
package cri

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/BurntSushi/toml"

	"github.com/latch-policy/latch/internal/preflight"
)

// runtime is what one running containerd or CRI-O has been told.
type runtime struct {
	name, file string
	disabled   bool // it serves no kubelet, as under Docker
	confDir    string
	// maxFiles is how many networks each pod gets, with 0 for all. network is the one to use, if not the first.
	maxFiles int
	network  string
}

// config has the keys of both runtimes.
type config struct {
	Imports         []string `toml:"imports"`
	DisabledPlugins []string `toml:"disabled_plugins"`
	Plugins         map[string]struct {
		CNI struct {
			ConfDir    string `toml:"conf_dir"`
			MaxConfNum *int   `toml:"max_conf_num"`
		} `toml:"cni"`
	} `toml:"plugins"`
	CRIO struct {
		Network struct {
			Dir     string `toml:"network_dir"`
			Default string `toml:"cni_default_network"`
		} `toml:"network"`
	} `toml:"crio"`
}

// defaultFiles are each runtime's configuration: the main file, and the drop-ins.
var defaultFiles = map[string][]string{
	"containerd": {"/etc/containerd/config.toml"},
	"crio":       {"/etc/crio/crio.conf", "/etc/crio/crio.conf.d/*"},
}

const defaultConfDir = "/etc/cni/net.d"

// Preflight reports the settings under which the runtime would not load just the
// first file in confDir. network is the name in that file, if there is one.
func Preflight(r *preflight.Report, confDir, network string) {
	all, err := running()
	r.Fail(preflight.Runtime, err)
	i := slices.IndexFunc(all, func(rt runtime) bool { return filepath.Clean(cmp.Or(rt.confDir, defaultConfDir)) == confDir })
	if i < 0 {
		r.Seen[preflight.Runtime] = preflight.NotChecked + ": no containerd or CRI-O that is known to read " + confDir + " is in sight"
		for _, rt := range all {
			if rt.confDir != "" {
				r.Add(preflight.Runtime, preflight.Unenforced, fmt.Sprintf("%s: %s reads %s, not %s", rt.file, rt.name, rt.confDir, confDir),
					"Name that directory with --conf-dir (paths.cniConf in the chart).")
			}
		}
		return
	}
	rt := all[i]
	r.Seen[preflight.Runtime] = rt.name + ", with " + rt.file
	if rt.maxFiles != 1 {
		r.Add(preflight.Runtime, preflight.Blocker,
			fmt.Sprintf("%s: max_conf_num is %d, so each pod would get the primary's network twice: from its file, and from Latch's copy", rt.file, rt.maxFiles),
			"Set max_conf_num = 1, and restart containerd. Use Multus for further networks.")
	}
	if rt.network != "" && network != "" && rt.network != network {
		r.Add(preflight.Runtime, preflight.Blocker,
			fmt.Sprintf("%s: cni_default_network is %q, but Latch joins the first network, %q", rt.file, rt.network, network),
			"Remove that setting, or the files that sort before that network's.")
	}
}

// running returns the runtimes that serve a kubelet in this network namespace. It needs
// the node's processes, and reads each runtime's files as that runtime sees them.
func running() (all []runtime, _ error) {
	here, err := os.Readlink("/proc/thread-self/ns/net")
	errs := []error{err}
	processes, _ := filepath.Glob("/proc/[0-9]*") // the pattern is well formed
	for _, process := range processes {
		comm, _ := os.ReadFile(process + "/comm") // it may have ended
		name := strings.TrimSpace(string(comm))
		if defaultFiles[name] == nil {
			continue
		}
		if there, err := os.Readlink(process + "/ns/net"); err != nil || there != here {
			continue
		}
		cmdline, _ := os.ReadFile(process + "/cmdline")
		rt := runtime{name: name, file: cmp.Or(configFlag(strings.Split(string(cmdline), "\x00")), defaultFiles[name][0]), maxFiles: 1}
		if err := rt.read(process+"/root", append([]string{rt.file}, defaultFiles[name][1:]...)); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", name, err))
		} else if !rt.disabled {
			all = append(all, rt)
		}
	}
	return all, errors.Join(errs...)
}

func configFlag(args []string) string {
	for i, arg := range args {
		switch flag, value, joined := strings.Cut(arg, "="); {
		case flag != "--config" && flag != "-c":
		case joined:
			return value
		case i+1 < len(args):
			return args[i+1]
		}
	}
	return ""
}

// read takes in the files that match the patterns, and those that they import. The later file wins.
func (rt *runtime) read(root string, patterns []string) error {
	seen := map[string]bool{}
	for i := 0; i < len(patterns); i++ {
		paths, err := filepath.Glob(root + filepath.Join("/", patterns[i]))
		if err != nil {
			return fmt.Errorf("%q: %w", patterns[i], err)
		}
		for _, path := range paths {
			file := strings.TrimPrefix(path, root)
			if seen[file] {
				continue
			}
			seen[file] = true
			var c config
			if _, err := toml.DecodeFile(path, &c); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return fmt.Errorf("%s: %w", file, err)
			}
			rt.take(c)
			for _, pattern := range c.Imports {
				if !filepath.IsAbs(pattern) {
					pattern = filepath.Join(filepath.Dir(file), pattern)
				}
				patterns = append(patterns, pattern)
			}
		}
	}
	return nil
}

func (rt *runtime) take(c config) {
	rt.disabled = rt.disabled || slices.Contains(c.DisabledPlugins, "cri") || slices.Contains(c.DisabledPlugins, "io.containerd.grpc.v1.cri")
	rt.confDir, rt.network = cmp.Or(c.CRIO.Network.Dir, rt.confDir), cmp.Or(c.CRIO.Network.Default, rt.network)
	// The plugin that has the table "cni" has another name in each version of the format.
	for _, plugin := range c.Plugins {
		rt.confDir = cmp.Or(plugin.CNI.ConfDir, rt.confDir)
		if plugin.CNI.MaxConfNum != nil {
			rt.maxFiles = *plugin.CNI.MaxConfNum
		}
	}
}
