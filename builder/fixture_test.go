package builder

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
	"github.com/nodekiln/nodekiln/test/need"
)

func contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

// saved puts content in a file, in a new folder each time.
func saved(t testing.TB, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	expect.OK(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func plainImage() catalog.Image {
	return catalog.Image{Name: "debian-13-kube-v1.34.3", Kubernetes: "1.34.3", Series: "1.34", Variant: "default", Settings: catalog.Settings{
		OS: "debian-13", CPU: "x86-64-v1", Containerd: "2.3.2", Datasources: []string{"ConfigDrive", "OpenStack"},
		DiskSize: rootOffset + smallRoot + tailSize, Format: "qcow2",
	}}
}

func plainInputs() lock.Inputs {
	return lock.Inputs{Pause: "registry.k8s.io/pause:3.10.1", System: lock.System{Date: time.Date(2025, 6, 1, 0, 0, 0, 0, time.UTC)}}
}

func recipeOf(t *testing.T, img catalog.Image) *recipe {
	t.Helper()
	r, err := newRecipe(t.Context(), img, plainInputs())
	expect.OK(t, err)
	return r
}

func newJob(t *testing.T) *job {
	t.Helper()
	work, err := scratch.New(t.Context(), t.TempDir(), "test")
	expect.OK(t, err)
	t.Cleanup(work.Remove)
	return &job{recipe: recipeOf(t, plainImage()), work: work, packs: madeup.Packs(t, nil)}
}

const smallRoot = 160 * mib

func newRoot(t *testing.T, j *job, entries ...entry) ext4.FS {
	t.Helper()
	need.Programs(t, "mke2fs", "debugfs")
	root := j.fileSystem("root.ext4")
	expect.OK(t, root.Create(t.Context(), smallRoot, rootLabel, j.uuid("root").String()))
	expect.OK(t, edit(t.Context(), root, func(editor *ext4.Editor) error { return addEntries(editor, entries) }))
	return root
}

func tarOf(t *testing.T, entries ...entry) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, e := range entries {
		expect.OK(t, w.WriteHeader(&e.Header))
		_, err := w.Write(e.content)
		expect.OK(t, err)
	}
	expect.OK(t, w.Close())
	return archive.Bytes()
}
