// Command latch-image packs built programs into Latch's OCI image, and writes
// it to a file or pushes it to a registry.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/install/internal/image"
)

func main() {
	if command().Execute() != nil {
		os.Exit(1)
	}
}

func command() *cobra.Command {
	var (
		reference, output string
		push              bool
	)
	cmd := &cobra.Command{
		Use:          "latch-image --name REPOSITORY:TAG (--output FILE | --push) ARCH=DIR...",
		Short:        "Pack the latch, latchd, latchctl, latch-hub, latch-install and licenses/ of each DIR into one image",
		Args:         cobra.MinimumNArgs(1),
		SilenceUsage: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			tag, err := name.NewTag(reference)
			if err != nil {
				return fmt.Errorf("--name %q: %w", reference, err)
			}
			index, err := build(args)
			if err != nil {
				return err
			}
			if output != "" {
				if err := writeFile(output, tag, index); err != nil {
					return err
				}
			}
			if push {
				err := remote.WriteIndex(tag, index, remote.WithContext(cmd.Context()), remote.WithAuthFromKeychain(authn.DefaultKeychain))
				if err != nil {
					return fmt.Errorf("push %s: %w", tag, err)
				}
			}
			digest, err := index.Digest()
			if err != nil {
				return err
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s@%s\n", tag, digest)
			return err
		},
	}
	cmd.Flags().StringVar(&reference, "name", "", "the image's repository and tag")
	cmd.Flags().StringVar(&output, "output", "", "write an OCI archive to this file")
	cmd.Flags().BoolVar(&push, "push", false, "push to the registry in --name, with Docker's or Podman's login")
	cmd.MarkFlagsOneRequired("name")
	cmd.MarkFlagsOneRequired("output", "push")
	return cmd
}

func build(args []string) (v1.ImageIndex, error) {
	var platforms []image.Platform
	for _, arg := range args {
		arch, dir, ok := strings.Cut(arg, "=")
		if !ok {
			return nil, fmt.Errorf("argument %q: want ARCH=DIR, such as amd64=bin", arg)
		}
		platforms = append(platforms, image.Platform{Arch: arch, Dir: dir})
	}
	return image.Build(platforms)
}

func writeFile(path string, tag name.Tag, index v1.ImageIndex) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(image.WriteArchive(f, tag, index), f.Close())
}
