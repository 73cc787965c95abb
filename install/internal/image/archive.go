package image

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// WriteArchive writes the index as a tarred OCI layout, which `ctr images
// import` takes and stores under the tag.
func WriteArchive(w io.Writer, tag name.Tag, index v1.ImageIndex) error {
	top, err := partial.Descriptor(index)
	if err != nil {
		return err
	}
	top.Annotations = map[string]string{
		"io.containerd.image.name":          runtimeName(tag),
		"org.opencontainers.image.ref.name": runtimeName(tag),
	}
	list, err := json.Marshal(v1.IndexManifest{SchemaVersion: 2, MediaType: types.OCIImageIndex, Manifests: []v1.Descriptor{*top}})
	if err != nil {
		return err
	}
	blobs, err := indexBlobs(index)
	if err != nil {
		return fmt.Errorf("read the image: %w", err)
	}
	return writeTar(w, append([]entry{
		regular("oci-layout", 0o644, []byte(`{"imageLayoutVersion":"1.0.0"}`)),
		regular("index.json", 0o644, list),
	}, blobs...))
}

// runtimeName spells a tag as a kubelet asks for it.
func runtimeName(tag name.Tag) string {
	if rest, ok := strings.CutPrefix(tag.Name(), name.DefaultRegistry+"/"); ok {
		return "docker.io/" + rest
	}
	return tag.Name()
}

func indexBlobs(index v1.ImageIndex) ([]entry, error) {
	manifest, err := index.IndexManifest()
	if err != nil {
		return nil, err
	}
	readers := []func() ([]byte, error){index.RawManifest}
	for _, desc := range manifest.Manifests {
		img, err := index.Image(desc.Digest)
		if err != nil {
			return nil, err
		}
		layers, err := img.Layers()
		if err != nil {
			return nil, err
		}
		readers = append(readers, img.RawManifest, img.RawConfigFile)
		for _, layer := range layers {
			readers = append(readers, func() ([]byte, error) { return compressed(layer) })
		}
	}

	var blobs []entry
	for _, read := range readers {
		data, err := read()
		if err != nil {
			return nil, err
		}
		blobs = append(blobs, regular(path.Join("blobs/sha256", fmt.Sprintf("%x", sha256.Sum256(data))), 0o644, data))
	}
	return blobs, nil
}

func compressed(layer v1.Layer) ([]byte, error) {
	r, err := layer.Compressed()
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(r)
}

// entry is one member of a tar archive. Owners and times stay zero.
type entry struct {
	tar.Header
	data []byte
}

func regular(name string, mode int64, data []byte) entry {
	return entry{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: mode, Size: int64(len(data))}, data}
}

func writeTar(w io.Writer, entries []entry) error {
	archive := tar.NewWriter(w)
	for _, e := range entries {
		if err := archive.WriteHeader(&e.Header); err != nil {
			return err
		}
		if _, err := archive.Write(e.data); err != nil {
			return err
		}
	}
	return archive.Close()
}
