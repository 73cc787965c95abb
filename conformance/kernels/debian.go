package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// A source is one suite of an archive of Debian's.
type source struct {
	archive string // its Label
	suite   string
}

var (
	bullseye = source{"Debian", "bullseye"}
	bookworm = source{"Debian", "bookworm"}
	security = source{"Debian-Security", "bookworm-security"}
)

// A kernel is one of Debian's cloud kernels.
type kernel struct {
	name        string
	machine     machine
	source      source
	metaPackage string // depends on the newest build of this version
}

var knownKernels = []kernel{
	{"5.10", amd64, bullseye, "linux-image-cloud-amd64"},
	{"6.1", amd64, bookworm, "linux-image-cloud-amd64"},
	{"6.12", amd64, security, "linux-image-6.12-cloud-amd64"},
	{"6.12-arm64", arm64, security, "linux-image-6.12-cloud-arm64"},
}

// The files of a fetched kernel.
const (
	imageFile  = "vmlinuz"
	systemFile = "system.cpio" // modules and busybox
)

// wantedModule matches the networking modules and what they depend on.
var wantedModule = regexp.MustCompile(`/kernel/(net|lib|crypto)/|/kernel/drivers/net/(veth|vxlan|dummy|ifb|macvlan|tun)\b`)

func knownNames() (names []string) {
	for _, k := range knownKernels {
		names = append(names, k.name)
	}
	return names
}

func pickKernels(list string) ([]kernel, error) {
	var picked []kernel
	for _, name := range strings.Fields(strings.ReplaceAll(list, ",", " ")) {
		i := slices.Index(knownNames(), name)
		if i < 0 {
			return nil, fmt.Errorf("no kernel %q: choose from %v", name, knownNames())
		}
		picked = append(picked, knownKernels[i])
	}
	if len(picked) == 0 {
		return nil, fmt.Errorf("no kernel chosen: choose from %v", knownNames())
	}
	return picked, nil
}

// fetch returns the directory that holds the kernel's image and system, and
// fills it first if the cache lacks it.
func (k kernel) fetch(ctx context.Context, cacheDir string) (string, error) {
	cacheDir, err := filepath.Abs(cacheDir)
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cacheDir, k.name)
	if _, err := os.Stat(filepath.Join(dir, systemFile)); err == nil {
		return dir, nil
	}
	fmt.Printf("fetching Linux %s from Debian %s\n", k.name, k.source.suite)
	if err := errors.Join(os.RemoveAll(dir), os.MkdirAll(cacheDir, 0o755)); err != nil {
		return "", err
	}
	work, err := os.MkdirTemp(cacheDir, "fetch-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(work)

	tree, done := filepath.Join(work, "unpacked"), filepath.Join(work, "done")
	if err := k.source.extract(ctx, k.machine.arch, k.metaPackage, filepath.Join(work, "kernel"), tree); err != nil {
		return "", err
	}
	if err := bookworm.extract(ctx, k.machine.arch, "busybox-static", filepath.Join(work, "busybox"), tree); err != nil {
		return "", err
	}
	if err := pack(ctx, tree, done); err != nil {
		return "", err
	}
	return dir, os.Rename(done, dir)
}

// extract puts a package's files in tree, or those of the kernel that it stands
// for. apt gets a sources list and state of its own in work, so the machine's stay as they are.
func (s source) extract(ctx context.Context, arch, name, work, tree string) error {
	mirror, err := findMirror(ctx, s.archive)
	if err != nil {
		return err
	}
	line := fmt.Sprintf("deb [arch=%s target=Packages signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n", arch, mirror, s.suite)
	err = errors.Join(
		os.MkdirAll(filepath.Join(work, "lists", "partial"), 0o755),
		os.WriteFile(filepath.Join(work, "sources.list"), []byte(line), 0o644),
		os.WriteFile(filepath.Join(work, "status"), nil, 0o644),
	)
	if err != nil {
		return err
	}
	apt := func(program string, args ...string) ([]byte, error) {
		cmd := exec.CommandContext(ctx, program, append([]string{
			"-o", "APT::Architecture=" + arch,
			"-o", "Dir::Etc::SourceList=" + filepath.Join(work, "sources.list"),
			"-o", "Dir::Etc::SourceParts=-",
			"-o", "Dir::State::Lists=" + filepath.Join(work, "lists"),
			"-o", "Dir::State::status=" + filepath.Join(work, "status"),
			"-o", "Dir::Cache=" + work,
		}, args...)...)
		cmd.Dir = work
		return output(cmd)
	}

	if _, err := apt("apt-get", "update", "--error-on=any"); err != nil {
		return err
	}
	depends, err := apt("apt-cache", "depends", name)
	if err != nil {
		return err
	}
	if build := regexp.MustCompile(`Depends: (linux-image-\S+)`).FindSubmatch(depends); build != nil {
		name = string(build[1])
	}
	if _, err := apt("apt-get", "download", name); err != nil {
		return err
	}
	deb, err := only(filepath.Join(work, "*.deb"))
	if err != nil {
		return err
	}
	_, err = output(exec.CommandContext(ctx, "dpkg-deb", "--extract", deb, tree))
	return err
}

// findMirror returns the address from which this machine takes an archive.
func findMirror(ctx context.Context, archive string) (string, error) {
	targets, err := output(exec.CommandContext(ctx, "apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: "+archive))
	if err != nil {
		return "", err
	}
	mirrors := strings.Fields(string(targets))
	if len(mirrors) == 0 {
		return "", fmt.Errorf("apt knows no archive labelled %s: add it to the machine's sources and run apt-get update", archive)
	}
	return mirrors[0], nil
}

// pack leaves the tree's image, and an archive of busybox and the networking modules, in dest.
func pack(ctx context.Context, tree, dest string) error {
	image, err := only(filepath.Join(tree, "boot", "vmlinuz-*"))
	if err != nil {
		return err
	}
	if err := errors.Join(os.Mkdir(dest, 0o755), os.Rename(image, filepath.Join(dest, imageFile))); err != nil {
		return err
	}
	err = filepath.WalkDir(tree, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || entry.IsDir():
			return err
		case strings.HasPrefix(entry.Name(), "modules."), path == filepath.Join(tree, "bin", "busybox"):
			return nil
		case !wantedModule.MatchString(strings.TrimPrefix(path, tree)):
			return os.Remove(path)
		case strings.HasSuffix(path, ".xz"): // far quicker here than under emulation
			_, err = output(exec.CommandContext(ctx, "busybox", "unxz", path))
		}
		return err
	})
	if err != nil {
		return err
	}
	release := strings.TrimPrefix(filepath.Base(image), "vmlinuz-")
	if _, err := output(exec.CommandContext(ctx, "busybox", "depmod", "-b", tree, release)); err != nil {
		return err
	}
	system, err := archive(ctx, tree)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dest, systemFile), system, 0o644)
}

// only returns the one path that matches a pattern.
func only(pattern string) (string, error) {
	paths, err := filepath.Glob(pattern)
	if err != nil {
		return "", err
	}
	if len(paths) != 1 {
		return "", fmt.Errorf("%d files match %s, want one", len(paths), pattern)
	}
	return paths[0], nil
}
