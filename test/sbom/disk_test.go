// Package sbom has the real grype and trivy judge the SBOM of a small made-up disk.
package sbom

import (
	"archive/tar"
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/nodekiln/nodekiln/internal/build/adopt"
	"github.com/nodekiln/nodekiln/internal/build/imagestore"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/oci"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
	"github.com/nodekiln/nodekiln/test/need"
)

// files is content by path.
type files map[string]string

func (f files) each(add func(*tar.Header, string)) {
	for _, name := range slices.Sorted(maps.Keys(f)) {
		add(&tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o755, Size: int64(len(f[name]))}, f[name])
	}
}

func goProgram(compiler, stamp string, lines ...string) string {
	return string(madeup.GoProgram(compiler, stamp, lines...))
}

// otherProgram is in no language that leaves a trace.
func otherProgram() string {
	return strings.NewReplacer(".go.buildinfo", ".comment.here", "Go buildinf", "no buildinf").Replace(goProgram("", ""))
}

func deb(name, version, more string) string {
	return "Package: " + name + "\nStatus: install ok installed\nArchitecture: amd64\nVersion: " + version + "\n" + more + "\n\n"
}

func kubernetes(name string) string {
	return goProgram("go1.25.5", "v1.34.3", "path k8s.io/kubernetes/cmd/"+name, "mod k8s.io/kubernetes (devel) ", "dep k8s.io/apiserver (devel) ")
}

// images is the layers of each, by its name.
type images map[string][]files

func (all images) fetched(t *testing.T) oci.Set {
	set := oci.Set{Paths: map[string]string{}}
	blob := func(content string) v1.Descriptor {
		sum := artifact.Hash([]byte(content))
		set.Paths[sum] = filepath.Join(t.TempDir(), "blob")
		expect.OK(t, os.WriteFile(set.Paths[sum], []byte(content), 0o600))
		return v1.Descriptor{Digest: v1.Hash{Algorithm: "sha256", Hex: sum}, Size: int64(len(content))}
	}
	for _, ref := range slices.Sorted(maps.Keys(all)) {
		image := oci.Image{Ref: ref}
		var digests []string
		for _, layer := range all[ref] {
			var archive bytes.Buffer
			w := tar.NewWriter(&archive)
			layer.each(func(h *tar.Header, content string) {
				expect.OK(t, w.WriteHeader(h))
				_, err := w.Write([]byte(content))
				expect.OK(t, err)
			})
			expect.OK(t, w.Close())
			image.Layers = append(image.Layers, blob(archive.String()))
			digests = append(digests, `"sha256:`+artifact.Hash(archive.Bytes())+`"`)
		}
		image.Config = blob(`{"rootfs": {"diff_ids": [` + strings.Join(digests, ",") + `]}}`)
		image.Manifest = blob(`{"config": {"digest": "` + image.Config.Digest.String() + `"}, "layers": [{"digest": ` + strings.Join(digests, `}, {"digest": `) + `}]}`)
		image.Target = image.Manifest
		set.Images = append(set.Images, image)
	}
	return set
}

// adopted returns the folder of a disk with these images and files, which may replace those of containerd's store.
func adopted(t *testing.T, root files, pulled images) artifact.Dir {
	t.Helper()
	need.Programs(t, "mke2fs", "debugfs", "qemu-img", "sfdisk")
	fs := ext4.FS{Path: filepath.Join(t.TempDir(), "node.raw"), Time: time.Unix(1e9, 0), Work: t.TempDir()}
	expect.OK(t, fs.Create(t.Context(), 16<<20, "test", "11111111-2222-3333-4444-555555555555"))
	editor, err := fs.Edit(t.Context())
	expect.OK(t, err)
	fetched := pulled.fetched(t)
	options := imagestore.Options{Date: fs.Time, Work: fs.Work, Packs: madeup.Packs(t, fetched.Paths)}
	expect.OK(t, imagestore.Write(t.Context(), editor, fetched.Images, options))
	root = maps.Clone(root)
	root["usr/bin/kubeadm"], root["usr/bin/kubelet"] = kubernetes("kubeadm"), kubernetes("kubelet")
	root.each(func(h *tar.Header, content string) { expect.OK(t, editor.Add(h, strings.NewReader(content))) })
	expect.OK(t, editor.Close())
	out := t.TempDir()
	record, _, err := adopt.Adopt(t.Context(), fs.Path, out, adopt.Options{Cache: t.TempDir()})
	expect.OK(t, err)
	return artifact.In(out, record.Name)
}

func sbomIn(t *testing.T, dir artifact.Dir) []byte {
	text, err := os.ReadFile(dir.File(artifact.SBOMFile))
	expect.OK(t, err)
	return text
}
