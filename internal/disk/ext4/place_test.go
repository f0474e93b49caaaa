package ext4

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/disk/pack"
	"github.com/nodekiln/nodekiln/internal/disk/qcow2"
	"github.com/nodekiln/nodekiln/test/expect"
)

func packOf(t *testing.T, entries ...entry) *pack.Pack {
	t.Helper()
	p, err := pack.Write(t.Context(), filepath.Join(t.TempDir(), "pack"), "", "", func(visit pack.Visit) (string, error) {
		for _, e := range entries {
			expect.OK(t, visit(&e.Header, strings.NewReader(e.content)))
		}
		return "", nil
	})
	expect.OK(t, err)
	t.Cleanup(func() { p.Close() })
	return p
}

func overlaid(t *testing.T, size int64) FS {
	fs := newFS(t, size)
	fs.Overlay = qcow2.NewOverlay()
	return fs
}

func lent(fs FS) (size int64) {
	for _, loan := range fs.Overlay.Loans() {
		size += loan.Size
	}
	return size
}

// settled is the file system as one plain file, which debugfs can read.
func settled(t *testing.T, fs FS) FS {
	t.Helper()
	f, err := os.OpenFile(fs.Path, os.O_RDWR, 0)
	expect.OK(t, err)
	info, err := f.Stat()
	expect.OK(t, err)
	expect.OK(t, errors.Join(fs.Overlay.Settle(f, 0, info.Size()), f.Close()))
	fs.Overlay = nil
	return fs
}

// TestRandomPacks adds packs whole, in part and twice, among plain files and removals, with an overlay and without.
func TestRandomPacks(t *testing.T) {
	for seed := range uint64(3) {
		var digests []string
		for _, fs := range []FS{newFS(t, 32<<20), overlaid(t, 32<<20)} {
			r, model := rand.New(rand.NewPCG(seed, 0)), map[string]string{}
			pick := func() string { return fmt.Sprintf("d%d/%d", r.IntN(3), r.IntN(40)) }
			for range 3 {
				var entries []entry
				for range 20 {
					size := r.IntN(3)*blockSize + r.IntN(2)*r.IntN(50) + r.IntN(4)/3*r.IntN(400_000)
					entries = append(entries, file("", noise(r.Int(), size)).with("user.x", noise(1, r.IntN(300))))
				}
				p := packOf(t, entries...)
				edit(t, fs, func(e *Editor) {
					for range 2 {
						next := 0
						expect.OK(t, p.Walk(func(h *tar.Header, content io.Reader) error {
							h.Name, next = pick(), next+1
							switch model[h.Name] = entries[next-1].content; r.IntN(8) {
							case 0:
								remove(t, e, h.Name)
								delete(model, h.Name)
								return nil
							case 1:
								content = strings.NewReader(model[h.Name])
							}
							return e.Add(h, content)
						}))
					}
				})
				for name, want := range model {
					if read(t, fs, name) != want {
						t.Fatalf("seed %d: wrong content in %s", seed, name)
					}
				}
			}
			if fs.Overlay != nil && lent(fs) == 0 {
				t.Errorf("seed %d: nothing is lent", seed)
			}
			digests = append(digests, digest(t, settled(t, fs)))
		}
		expect.Equal(t, "the file system with an overlay", digests[1], digests[0])
	}
}

func TestAPackIsLentWhateverCameBefore(t *testing.T) {
	var entries []entry
	for i := range 101 {
		entries = append(entries, file(fmt.Sprintf("d%d/file", i), noise(i, 10_000)))
	}
	p := packOf(t, entries...)
	for before := range 3 {
		fs := overlaid(t, 16<<20)
		add(t, fs, file("system", noise(1, 1+before*5*blockSize)))
		edit(t, fs, func(e *Editor) { expect.OK(t, p.Walk(e.Add)) })
		expect.Equal(t, "lent", lent(fs), p.Size()-qcow2.ClusterSize) // all but the last, which is not full
	}
}

func TestAPackedFileCrossesGroupsAndScatteredRoom(t *testing.T) {
	fs := overlaid(t, 64<<20)
	var small []entry
	for i := range 800 {
		small = append(small, file(fmt.Sprintf("d/%d/%02d", i/100, i%100), strings.Repeat("x", qcow2.ClusterSize)))
	}
	edit(t, fs, func(e *Editor) { expect.OK(t, packOf(t, small...).Walk(e.Add)) })
	expect.OK(t, fs.Grow(t.Context(), 600<<20))
	var content strings.Builder
	for i := range 420 << 4 { // so that groups with a spare superblock and without are met
		fmt.Fprintf(&content, "%-4096d%s", i, make([]byte, qcow2.ClusterSize-blockSize))
	}
	large := packOf(t, file("large", content.String()), special(tar.TypeLink, "link", "large"))
	edit(t, fs, func(e *Editor) {
		for i := 0; i < len(small); i += 2 {
			remove(t, e, small[i].Name)
		}
		expect.OK(t, large.Walk(e.Add))
	})
	for i, line := 0, make([]byte, 8); i < 420<<4; i += 7 {
		r, err := fs.Open()
		expect.OK(t, err)
		f, err := r.File("link")
		expect.OK(t, err)
		_, err = f.ReadAt(line, int64(i)*qcow2.ClusterSize)
		expect.OK(t, errors.Join(err, r.Close()))
		expect.Equal(t, "a cluster's number", string(bytes.TrimSpace(line)), fmt.Sprint(i))
	}
	if extents := strings.Count(debugfs(t, fs, "dump_extents large"), "\n"); extents < 400 {
		t.Errorf("%d extents do not test a tree with several leaves", extents)
	}
}

func TestARemovedFileLeavesNoLentCluster(t *testing.T) {
	fs := overlaid(t, 16<<20)
	p := packOf(t, file("a", "kept"), file("b", strings.Repeat("secret", 100_000)), file("c", noise(1, 100_000)))
	edit(t, fs, func(e *Editor) { expect.OK(t, p.Walk(e.Add)) })
	add(t, fs, file("b", "new"))
	fs = settled(t, fs)
	image, err := os.ReadFile(fs.Path)
	expect.OK(t, err)
	expect.Equal(t, "the content is left", bytes.Contains(image, []byte("secret")), false)
	for name, want := range map[string]string{"a": "kept", "b": "new", "c": noise(1, 100_000)} {
		expect.Equal(t, "debugfs reads "+name, debugfs(t, fs, "cat "+name) == want, true)
	}
}

func TestGrowingFarKeepsLentFiles(t *testing.T) {
	fs, content := overlaid(t, 16<<20), noise(1, 4<<20)
	edit(t, fs, func(e *Editor) { expect.OK(t, packOf(t, file("a", content)).Walk(e.Add)) })
	expect.OK(t, fs.Grow(t.Context(), 8<<30))
	expect.Equal(t, "still lent", lent(fs), 4<<20)
	expect.OK(t, fs.Grow(t.Context(), 200<<30))
	expect.Equal(t, "lent while resize2fs may move it", lent(fs), 0)
	expect.Equal(t, "the content is whole", read(t, fs, "a") == content, true)
}

func TestAPackThatDoesNotFit(t *testing.T) {
	e, err := overlaid(t, 16<<20).Edit(t.Context())
	expect.OK(t, err)
	zeros := string(make([]byte, 6<<20))
	expect.OK(t, packOf(t, file("a", zeros), file("b", zeros)).Walk(e.Add))
	expect.Equal(t, "full", errors.Is(e.Close(), ErrFull), true)
}
