package imagestore

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/klauspost/compress/gzip"

	"github.com/nodekiln/nodekiln/internal/image/oci"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
)

type node struct {
	tar.Header
	content []byte
}

// memory is a Tree that keeps the last entry of each name.
type memory map[string]node

func (m memory) Add(h *tar.Header, content io.Reader) (err error) {
	n := node{Header: *h}
	if content != nil {
		n.content, err = io.ReadAll(io.LimitReader(content, 1<<20))
	}
	m[h.Name] = n
	return err
}

func (m memory) AddFile(h *tar.Header, hostPath string) error {
	content, err := os.ReadFile(hostPath)
	m[h.Name] = node{*h, content}
	return err
}

func inSnapshot(id int, name string) string {
	return fmt.Sprintf("%s/snapshots/%d/fs/%s", snapshotsDir, id, name)
}

func regular(name string) *tar.Header {
	return &tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644}
}

func link(kind byte, name, target string) *tar.Header {
	return &tar.Header{Typeflag: kind, Name: name, Linkname: target}
}

// layer gives each regular file its name as content.
func layer(t testing.TB, headers ...*tar.Header) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, h := range headers {
		if h.Typeflag == tar.TypeReg {
			h.Size = int64(len(h.Name))
		}
		expect.OK(t, w.WriteHeader(h))
		_, err := io.WriteString(w, h.Name[:h.Size])
		expect.OK(t, err)
	}
	expect.OK(t, w.Close())
	return archive.Bytes()
}

// cache is images as they are after a fetch.
type cache struct {
	oci.Set
	t *testing.T
}

func newCache(t *testing.T) *cache { return &cache{oci.Set{Paths: map[string]string{}}, t} }

func (c *cache) blob(content []byte) v1.Descriptor {
	b := v1.Descriptor{Digest: v1.Hash{Algorithm: "sha256", Hex: fmt.Sprintf("%x", sha256.Sum256(content))}, Size: int64(len(content))}
	c.Paths[b.Digest.Hex] = filepath.Join(c.t.TempDir(), "blob")
	expect.OK(c.t, os.WriteFile(c.Paths[b.Digest.Hex], content, 0o600))
	return b
}

func (c *cache) add(ref string, layers ...[]byte) *cache {
	image := oci.Image{Ref: ref, Target: c.blob([]byte("index of " + ref)), Manifest: c.blob([]byte("manifest of " + ref))}
	var diffIDs []string
	for _, plain := range layers {
		var packed bytes.Buffer
		w := gzip.NewWriter(&packed)
		_, err := w.Write(plain)
		expect.OK(c.t, err)
		expect.OK(c.t, w.Close())
		image.Layers = append(image.Layers, c.blob(packed.Bytes()))
		diffIDs = append(diffIDs, fmt.Sprintf(`"sha256:%x"`, sha256.Sum256(plain)))
	}
	image.Config = c.blob([]byte(`{"rootfs": {"diff_ids": [` + strings.Join(diffIDs, ",") + `]}}`))
	c.Images = append(c.Images, image)
	return c
}

func (c *cache) try(unpackedOnly ...string) (memory, error) {
	tree := memory{}
	return tree, Write(c.t.Context(), tree, c.Images, Options{Date: time.Unix(1e9, 0), Work: c.t.TempDir(), UnpackedOnly: unpackedOnly, Packs: madeup.Packs(c.t, c.Paths)})
}

func (c *cache) write(unpackedOnly ...string) memory {
	c.t.Helper()
	tree, err := c.try(unpackedOnly...)
	expect.OK(c.t, err)
	return tree
}
