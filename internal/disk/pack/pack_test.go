package pack

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/disk/archive"
	"github.com/nodekiln/nodekiln/test/expect"
)

// sampleTar has headers that JSON would change, and files of sizes on either side of a block and a cluster.
func sampleTar(t testing.TB, seed byte) []byte {
	var out bytes.Buffer
	w, noise := tar.NewWriter(&out), rand.NewChaCha8([32]byte{seed})
	expect.OK(t, w.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: "l\xff", Linkname: "\xfe", Uid: 1 << 30}))
	for i, size := range []int{0, 1, 4095, 4096, 4097, 65536, 300_000, 200_000} {
		content := make([]byte, size)
		_, _ = noise.Read(content[:size/(1+i%3*4)])
		expect.OK(t, w.WriteHeader(&tar.Header{
			Typeflag: tar.TypeReg, Name: fmt.Sprint(i), Size: int64(size), Format: tar.FormatPAX,
			ModTime: time.Unix(-5, 7), PAXRecords: map[string]string{"SCHILY.xattr.user.a": "\x00\xff"},
		}))
		_, err := w.Write(content)
		expect.OK(t, err)
	}
	expect.OK(t, w.Close())
	return out.Bytes()
}

func describe(t testing.TB, walk func(Visit) error) (files []string) {
	t.Helper()
	expect.OK(t, walk(func(h *tar.Header, content io.Reader) error {
		data, err := io.ReadAll(content)
		files = append(files, fmt.Sprintf("%q %q %d %d %q %x",
			h.Name, h.Linkname, h.Uid, h.ModTime.UnixNano(), h.PAXRecords, sha256.Sum256(data)))
		return err
	}))
	return files
}

func filesOf(t testing.TB, plain []byte) []string {
	return describe(t, func(visit Visit) error { return archive.Walk(bytes.NewReader(plain), visit) })
}

// site is a cache folder with its downloads.
type site struct {
	testing.TB
	dir   string
	paths map[string]string
}

func newSite(t testing.TB) site { return site{t, t.TempDir(), map[string]string{}} }

func (s site) download(content []byte) Download {
	sum := fmt.Sprintf("%x", sha256.Sum256(content))
	s.paths[sum] = filepath.Join(s.TempDir(), "download")
	expect.OK(s, os.WriteFile(s.paths[sum], content, 0o600))
	return Download{SHA256: sum, Archive: true}
}

func (s site) Path(_ context.Context, sha256 string) (string, error) { return s.paths[sha256], nil }

func (s site) build() *Cache {
	c := &Cache{Dir: s.dir, Work: s.TempDir(), Downloads: s}
	s.Cleanup(c.Close)
	return c
}

func (s site) get(d Download) *Pack {
	s.Helper()
	p, err := s.build().Get(s.Context(), d)
	expect.OK(s, err)
	return p
}

func TestAPackHasItsArchivesFiles(t *testing.T) {
	s, plain := newSite(t), sampleTar(t, 1)
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := w.Write(plain)
	expect.OK(t, errors.Join(err, w.Close()))
	d := s.download(packed.Bytes())
	fresh := s.get(d)
	expect.OK(t, os.Remove(s.paths[d.SHA256])) // so the second can only be the cache's
	for _, p := range []*Pack{fresh, s.get(d)} {
		expect.Equal(t, "files", describe(t, p.Walk), filesOf(t, plain))
		expect.Equal(t, "digest", p.Digest, fmt.Sprintf("sha256:%x", sha256.Sum256(plain)))
	}
}

func TestEachKindOfPackHasItsOwnKey(t *testing.T) {
	s := newSite(t)
	d := s.download(sampleTar(t, 1))
	zstd, later := s.build(), s.build()
	zstd.Compression, later.Revision = "zstd", "later"
	for _, c := range []*Cache{s.build(), zstd, later, s.build()} {
		c.Prepare(t.Context(), []Download{d, {SHA256: d.SHA256}, d})
	}
	expect.Equal(t, "packs", len(List(s.dir)), 6)
}

func TestAConvertedPackHasTheSameContent(t *testing.T) {
	s := newSite(t)
	p := s.get(s.download(sampleTar(t, 1)))
	want, err := io.ReadAll(io.NewSectionReader(p, 0, p.Size()))
	expect.OK(t, err)
	for i, compression := range []string{"zlib", "zstd", "zstd"} {
		c := s.build()
		c.Compression = compression
		converted, err := c.Convert(t.Context(), p)
		expect.OK(t, err)
		got, err := io.ReadAll(io.NewSectionReader(converted, 0, converted.Size()))
		expect.OK(t, err)
		expect.Equal(t, "the same content", bytes.Equal(got, want), true)
		expect.Equal(t, "compression", named(converted.compression), compression)
		expect.Equal(t, "packs", len(List(s.dir)), min(i+1, 2))
	}
}

func TestAnyDamageIsNoticedAndMended(t *testing.T) {
	s, plain := newSite(t), sampleTar(t, 1)
	another := newSite(t)
	another.get(another.download(sampleTar(t, 2)))
	foreign, err := os.ReadFile(List(another.dir)[0].path)
	expect.OK(t, err)
	d := s.download(plain)
	s.get(d)
	path := List(s.dir)[0].path
	good, err := os.ReadFile(path)
	expect.OK(t, err)
	damaged := [][]byte{nil, good[:len(good)/2], good[:len(good)-1], make([]byte, len(good)), foreign}
	for _, at := range []int{0, len(good) / 2, len(good) - 200, len(good) - tailSize, len(good) - 1} {
		bad := bytes.Clone(good)
		bad[at] ^= 1
		damaged = append(damaged, bad)
	}
	for i, bad := range damaged {
		expect.OK(t, os.WriteFile(path, bad, 0o600))
		var said strings.Builder
		p, err := s.build().Get(progress.WithLines(t.Context(), &said), d)
		expect.OK(t, err)
		expect.Equal(t, fmt.Sprint("files in case ", i), describe(t, p.Walk), filesOf(t, plain))
		expect.Equal(t, "warned", strings.Contains(said.String(), "will be made again"), true)
		mended, err := Open(t.Context(), path, filepath.Base(path))
		expect.OK(t, errors.Join(err, mended.Close()))
	}
}

func TestBuildsShareACacheThatIsBeingTrimmed(t *testing.T) {
	s, plain := newSite(t), sampleTar(t, 1)
	d := s.download(plain)
	var builds sync.WaitGroup
	packs, errs := make([]*Pack, 6), make([]error, 6)
	for i := range packs {
		c := s.build()
		builds.Go(func() {
			if packs[i], errs[i] = c.Get(t.Context(), d); i%2 == 0 {
				shrink(s.dir, 0)
			}
		})
	}
	builds.Wait()
	expect.OK(t, errors.Join(errs...))
	for _, p := range packs {
		expect.Equal(t, "files", describe(t, p.Walk), filesOf(t, plain))
	}
}

func TestNothingUnfinishedOrWrongIsKept(t *testing.T) {
	s, plain := newSite(t), sampleTar(t, 1)
	var claim bytes.Buffer
	expect.OK(t, tar.NewWriter(&claim).WriteHeader(&tar.Header{Name: "huge", Size: maxSize + 1}))
	swapped := s.download(sampleTar(t, 2))
	expect.OK(t, os.WriteFile(s.paths[swapped.SHA256], plain, 0o600))
	for want, d := range map[string]Download{
		"truncated": s.download(plain[:400_000]), "over 64 GiB": s.download(claim.Bytes()), "has changed": swapped,
	} {
		c := s.build()
		_, err := c.Get(t.Context(), d)
		expect.Error(t, err, want)
		left, _ := os.ReadDir(c.Work)
		expect.Equal(t, "files left", len(left), 0)
	}
	ctx, cancel := context.WithCancel(t.Context())
	_, err := Write(ctx, filepath.Join(t.TempDir(), "pack"), "", "", func(visit Visit) (string, error) {
		cancel()
		return "", archive.Walk(bytes.NewReader(plain), visit)
	})
	expect.Equal(t, "interrupted", errors.Is(err, context.Canceled), true)
	expect.Equal(t, "packs", len(List(s.dir)), 0)
}

func TestTheLongestUnusedGoFirst(t *testing.T) {
	s := newSite(t)
	var downloads []Download
	var names []string
	for i := range 3 {
		downloads = append(downloads, s.download(sampleTar(t, byte(i))))
		s.get(downloads[i])
		newest := List(s.dir)[i]
		names = append(names, newest.Name())
		expect.OK(t, os.Chtimes(newest.path, time.Time{}, time.Unix(int64(1e9+i), 0)))
	}
	notes := filepath.Join(folderIn(s.dir), "notes")
	expect.OK(t, os.WriteFile(notes, []byte("the user's own"), 0o600))
	s.get(downloads[0])
	shrink(s.dir, List(s.dir)[0].Size()*5/2)
	left := List(s.dir)
	if len(left) != 2 || left[0].Name() != names[2] || left[1].Name() != names[0] {
		t.Errorf("of %q, these are left: %v", names, left)
	}
	shrink(s.dir, 0)
	_, err := os.Stat(notes)
	expect.OK(t, err)
}

// FuzzLoad reaches the code behind the seal.
func FuzzLoad(f *testing.F) {
	s := newSite(f)
	s.get(s.download(sampleTar(f, 1)))
	good, err := os.ReadFile(List(s.dir)[0].path)
	expect.OK(f, err)
	for _, back := range []uint16{tailSize, tailSize + 5, 200, 600} {
		f.Add(back, []byte{0xFF})
	}
	f.Fuzz(func(t *testing.T, back uint16, patch []byte) {
		bad, path := bytes.Clone(good), filepath.Join(t.TempDir(), "pack")
		copy(bad[len(bad)-int(back):], patch)
		expect.OK(t, os.WriteFile(path, bad, 0o600))
		file, err := os.Open(path)
		expect.OK(t, err)
		if p, err := load(file); err == nil {
			_ = p.Walk(func(_ *tar.Header, content io.Reader) error {
				_, err := io.Copy(io.Discard, content)
				return err
			})
		} else if file.Close() == nil {
			t.Error("the file was left open")
		}
		file.Close()
	})
}
