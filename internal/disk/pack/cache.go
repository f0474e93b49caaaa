package pack

import (
	"archive/tar"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/disk/archive"
)

// Download names one by its SHA-256.
type Download struct {
	SHA256 string
	// Archive asks for the files in it. The pack's Digest is then the SHA-256 of the uncompressed tar.
	// Otherwise the pack has the download itself, as one file with no name.
	Archive bool
}

// Downloads finds the intact file that has a SHA-256.
type Downloads interface {
	Path(ctx context.Context, sha256 string) (string, error)
}

// Cache gives one build the packs of its downloads, and makes those that the cache folder lacks.
type Cache struct {
	Dir         string // nodekiln's cache folder
	Work        string // a folder for unfinished packs, on the same file system
	Downloads   Downloads
	Compression string
	Revision    string // of the code that compresses: another's clusters would change the disk

	mu     sync.Mutex
	asked  map[Download]func() (*Pack, error)
	opened []*Pack
}

// Get returns a pack that stays open until Close.
func (c *Cache) Get(ctx context.Context, d Download) (*Pack, error) {
	c.mu.Lock()
	if c.asked == nil {
		c.asked = map[Download]func() (*Pack, error){}
	}
	if c.asked[d] == nil {
		c.asked[d] = sync.OnceValues(func() (*Pack, error) {
			return c.obtain(ctx, fmt.Sprint(d), func(visit Visit) (string, error) {
				return d.read(ctx, c.Downloads, visit)
			})
		})
	}
	get := c.asked[d]
	c.mu.Unlock()
	return get()
}

// Convert returns a pack with the same content in the cache's compression. A new one stays open until Close.
func (c *Cache) Convert(ctx context.Context, p *Pack) (*Pack, error) {
	if named(p.compression) == named(c.Compression) {
		return p, nil
	}
	return c.obtain(ctx, p.Seal, func(visit Visit) (string, error) { return p.Digest, p.Walk(visit) })
}

func named(compression string) string { return cmp.Or(compression, "zlib") }

// Prepare does the work of Get ahead of it, and leaves the errors for Get to report.
func (c *Cache) Prepare(ctx context.Context, downloads []Download) {
	var group errgroup.Group
	group.SetLimit(2) // each compresses on all cores, but unpacks on one
	for _, d := range downloads {
		group.Go(func() error {
			_, err := c.Get(ctx, d)
			return err
		})
	}
	_ = group.Wait()
}

// Close comes after the last Get and Prepare have returned.
func (c *Cache) Close() {
	for _, p := range c.opened {
		p.Close()
	}
}

// obtain opens the pack of what is named, or makes it from source.
func (c *Cache) obtain(ctx context.Context, name string, source Source) (p *Pack, err error) {
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.opened = append(c.opened, p)
	}()
	key := fmt.Sprintf("%x", sha256.Sum256(fmt.Appendln(nil, c.Revision, named(c.Compression), name)))
	path := filepath.Join(folderIn(c.Dir), key)
	if p, err := use(ctx, path, key); err == nil || ctx.Err() != nil {
		return p, err
	}
	// The lock only spares two builds the same work. Keys share the lock files, which can never be removed.
	unlock, err := scratch.Lock(ctx, filepath.Join(folderIn(c.Dir), key[:2]+".lock"), time.Hour)
	if err != nil {
		return nil, err
	}
	defer unlock()
	p, err = use(ctx, path, key)
	if err == nil || ctx.Err() != nil {
		return p, err
	} else if !errors.Is(err, fs.ErrNotExist) {
		progress.Warnf(ctx, "a compressed component is damaged in the cache and will be made again: %v", err)
	}
	unfinished := filepath.Join(c.Work, key)
	if p, err = Write(ctx, unfinished, key, c.Compression, source); err != nil {
		return nil, err
	}
	if err := os.Rename(unfinished, path); err != nil {
		progress.Warnf(ctx, "a compressed component cannot be kept for the next build: %v", err)
	}
	shrink(c.Dir, limit)
	return p, nil
}

func use(ctx context.Context, path, key string) (*Pack, error) {
	_ = os.Chtimes(path, time.Time{}, time.Now()) // tells when it was last used
	return Open(ctx, path, key)
}

// read checks the download once more, since what it gives now is believed from then on.
func (d Download) read(ctx context.Context, from Downloads, visit Visit) (digest string, err error) {
	path, err := from.Path(ctx, d.SHA256)
	if err != nil {
		return "", err
	}
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return "", err
	}
	sum := sha256.New()
	content := io.TeeReader(f, sum)
	if d.Archive {
		digest, err = readArchive(ctx, content, visit)
	} else {
		err = visit(&tar.Header{Typeflag: tar.TypeReg, Size: info.Size()}, content)
	}
	if err == nil {
		_, err = io.Copy(io.Discard, content)
	}
	if err == nil && fmt.Sprintf("%x", sum.Sum(nil)) != d.SHA256 {
		err = fmt.Errorf("%s has changed while in use; run this again", path)
	}
	return digest, err
}

func readArchive(ctx context.Context, r io.Reader, visit Visit) (digest string, err error) {
	plain, err := archive.Decompress(ctx, r)
	if err != nil {
		return "", err
	}
	defer plain.Close()
	sum := sha256.New()
	if err = archive.Walk(io.TeeReader(plain, sum), visit); err == nil {
		_, err = io.Copy(sum, plain) // the padding after the last entry counts towards the digest
	}
	return fmt.Sprintf("sha256:%x", sum.Sum(nil)), err
}

// Adder is a file system that is being changed.
type Adder interface {
	Add(h *tar.Header, content io.Reader) error
}

// AddFile adds a download as the regular file that h describes, but for its size.
func (c *Cache) AddFile(ctx context.Context, to Adder, h tar.Header, sha256 string) error {
	p, err := c.Get(ctx, Download{SHA256: sha256})
	if err != nil {
		return err
	}
	return p.Walk(func(only *tar.Header, content io.Reader) error {
		h.Size = only.Size
		return to.Add(&h, content)
	})
}
