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

// A kernel is one of Debian's cloud kernels.
type kernel struct {
	version     string
	archive     string // the Label of the archive that holds it
	suite       string
	metaPackage string // depends on the newest build of this version
}

var knownKernels = []kernel{
	{"5.10", "Debian", "bullseye", "linux-image-cloud-amd64"},
	{"6.1", "Debian", "bookworm", "linux-image-cloud-amd64"},
	{"6.12", "Debian-Security", "bookworm-security", "linux-image-6.12-cloud-amd64"},
}

// The files of a fetched kernel.
const (
	imageFile   = "vmlinuz"
	modulesFile = "modules.cpio"
)

// wantedModule matches the networking modules and what they depend on.
var wantedModule = regexp.MustCompile(`/kernel/(net|lib|crypto)/|/kernel/drivers/net/(veth|vxlan|dummy|ifb|macvlan|tun)\b`)

func knownVersions() (versions []string) {
	for _, k := range knownKernels {
		versions = append(versions, k.version)
	}
	return versions
}

func pickKernels(list string) ([]kernel, error) {
	var picked []kernel
	for _, version := range strings.Fields(strings.ReplaceAll(list, ",", " ")) {
		i := slices.Index(knownVersions(), version)
		if i < 0 {
			return nil, fmt.Errorf("no kernel %q: choose from %v", version, knownVersions())
		}
		picked = append(picked, knownKernels[i])
	}
	if len(picked) == 0 {
		return nil, fmt.Errorf("no kernel chosen: choose from %v", knownVersions())
	}
	return picked, nil
}

// fetch returns the folder that holds the kernel's image and modules, and
// fills it first if the cache lacks it.
func (k kernel) fetch(ctx context.Context, cacheDir string) (string, error) {
	cacheDir, err := filepath.Abs(cacheDir)
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cacheDir, k.version)
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	fmt.Printf("fetching Linux %s from Debian %s\n", k.version, k.suite)
	if err := os.MkdirAll(cacheDir, 0o755); err != nil {
		return "", err
	}
	work, err := os.MkdirTemp(cacheDir, "fetch-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(work)

	deb, err := k.download(ctx, work)
	if err != nil {
		return "", err
	}
	done := filepath.Join(work, "done")
	if err := unpack(ctx, deb, filepath.Join(work, "unpacked"), done); err != nil {
		return "", err
	}
	return dir, os.Rename(done, dir)
}

// download fetches the kernel's package into work. apt gets a sources list and
// state of its own there, so the machine's stay as they are.
func (k kernel) download(ctx context.Context, work string) (string, error) {
	mirror, err := findMirror(ctx, k.archive)
	if err != nil {
		return "", err
	}
	source := fmt.Sprintf("deb [arch=amd64 target=Packages signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n", mirror, k.suite)
	err = errors.Join(
		os.WriteFile(filepath.Join(work, "sources.list"), []byte(source), 0o644),
		os.WriteFile(filepath.Join(work, "status"), nil, 0o644),
		os.MkdirAll(filepath.Join(work, "lists", "partial"), 0o755),
	)
	if err != nil {
		return "", err
	}
	apt := func(program string, args ...string) ([]byte, error) {
		cmd := exec.CommandContext(ctx, program, append([]string{
			"-o", "APT::Architecture=amd64",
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
		return "", err
	}
	depends, err := apt("apt-cache", "depends", k.metaPackage)
	if err != nil {
		return "", err
	}
	name := regexp.MustCompile(`linux-image-` + regexp.QuoteMeta(k.version) + `\.\S+`).Find(depends)
	if name == nil {
		return "", fmt.Errorf("%s does not lead to Linux %s:\n%s", k.metaPackage, k.version, depends)
	}
	if _, err := apt("apt-get", "download", string(name)); err != nil {
		return "", err
	}
	return only(filepath.Join(work, "*.deb"))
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

// unpack leaves the package's image, and an archive of its networking modules, in dest.
func unpack(ctx context.Context, deb, tree, dest string) error {
	if _, err := output(exec.CommandContext(ctx, "dpkg-deb", "--extract", deb, tree)); err != nil {
		return err
	}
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
		case strings.HasPrefix(entry.Name(), "modules."):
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
	modules, err := archive(ctx, tree)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dest, modulesFile), modules, 0o644)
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
