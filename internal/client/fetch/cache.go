package fetch

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/base/transport"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

const (
	blobFolder    = "sha256"
	partialFolder = "downloading"
	partialSuffix = ".partial"
)

func partialPath(cache, key string) string {
	return filepath.Join(cache, partialFolder, key+partialSuffix)
}

// Lock files stay: removing one would let two processes hold "the" lock.
func lockPath(cache, key string) string { return filepath.Join(cache, partialFolder, key+".lock") }

// Path is where the cache keeps the file with this SHA-256.
func (c *Client) Path(sum string) string { return filepath.Join(c.config.Cache, blobFolder, sum) }

// Has reports whether the cache holds an intact file with this SHA-256, and marks it as used.
// A damaged file is removed.
func (c *Client) Has(ctx context.Context, sum string) bool {
	if !digestForm.MatchString("sha256:" + sum) {
		return false
	}
	path := c.Path(sum)
	info, err := os.Stat(path)
	if err != nil {
		return false
	}
	if !c.isVerified(sum, info) {
		got, err := artifact.HashFile(ctx, path)
		if ctx.Err() != nil {
			return false
		}
		if err != nil || got != sum {
			if now, err := os.Stat(path); err == nil && os.SameFile(now, info) && os.RemoveAll(path) == nil {
				progress.Warnf(ctx, "%s was damaged in the cache; fetching it again", path)
			}
			return false
		}
	}
	c.markUsed(sum)
	return true
}

// Holds is Has without a look into the file. One that is known to be intact stays known.
func (c *Client) Holds(sum string) bool {
	info, err := os.Stat(c.Path(sum))
	if err != nil || !digestForm.MatchString("sha256:"+sum) {
		return false
	}
	if c.isVerified(sum, info) {
		c.markUsed(sum)
	} else {
		c.touch(sum)
	}
	return true
}

func (c *Client) isVerified(sum string, now fs.FileInfo) bool {
	seen, ok := c.verified.Load(sum)
	return ok && unchanged(seen.(fs.FileInfo), now)
}

func unchanged(a, b fs.FileInfo) bool {
	return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}

// markUsed touches a verified file, and spares this process hashing it again while it stays so.
func (c *Client) markUsed(sum string) {
	c.touch(sum)
	if info, err := os.Stat(c.Path(sum)); err == nil {
		c.verified.Store(sum, info)
	}
}

func (c *Client) touch(sum string) {
	_ = os.Chtimes(c.Path(sum), time.Time{}, time.Now()) // a read-only cache still serves
}

// keep moves a verified file into the cache.
func (c *Client) keep(file, sum string) error {
	if err := os.MkdirAll(filepath.Dir(c.Path(sum)), 0o755); err != nil {
		return err
	}
	if err := os.Rename(file, c.Path(sum)); err != nil {
		return err
	}
	c.markUsed(sum)
	return nil
}

// Store puts a small file in the cache and returns its SHA-256.
func (c *Client) Store(content []byte) (string, error) {
	sum := artifact.Hash(content)
	return sum, artifact.WriteFile(c.Path(sum), content)
}

// Entry is a file in the download cache.
type Entry struct {
	Digest  string    `json:"digest"` // bare hex
	Path    string    `json:"path"`
	Size    int64     `json:"size"`
	LastUse time.Time `json:"last_use"`
	Partial bool      `json:"partial,omitempty"` // an unfinished download
}

// Entries lists the downloads in a cache folder, the longest unused first.
func Entries(cache string) ([]Entry, error) {
	var entries []Entry
	for _, folder := range []string{blobFolder, partialFolder} {
		files, err := os.ReadDir(filepath.Join(cache, folder))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, file := range files {
			key, partial := strings.CutSuffix(file.Name(), partialSuffix)
			ours := digestForm.MatchString("sha256:"+key) || digestForm.MatchString("sha512:"+key)
			if info, err := file.Info(); err == nil && ours {
				path := filepath.Join(cache, folder, file.Name())
				entries = append(entries, Entry{key, path, info.Size(), info.ModTime(), partial})
			}
		}
	}
	slices.SortStableFunc(entries, func(a, b Entry) int { return a.LastUse.Compare(b.LastUse) })
	return entries, nil
}

// Remove deletes an entry, unless it is being downloaded or has been used since it was listed.
func (e Entry) Remove() (removed bool, err error) {
	lock := flock.New(lockPath(filepath.Dir(filepath.Dir(e.Path)), e.Digest), flock.SetFlag(os.O_RDONLY))
	defer lock.Close()
	// With no lock file, nothing has ever been downloading it.
	if free, err := lock.TryLock(); !free && !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	info, err := os.Stat(e.Path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && !info.ModTime().Equal(e.LastUse) {
		return false, nil
	}
	err = os.Remove(e.Path)
	return err == nil, err
}

// largestFile bounds a download whose size is not known.
const largestFile = 64 << 30

// errBadResume calls for a new start: the first part may be damaged, or of an earlier file.
var errBadResume = errors.New("after resuming")

// File is something to download.
type File struct {
	Digest string // sha256:HEX or sha512:HEX
	Size   int64  // 0 if not known
	// Sources are tried in order for as long as they lack the file or have other bytes.
	Sources []Source
}

var digestForm = regexp.MustCompile(`^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$`)

// Get makes sure that the cache has a file, and returns its SHA-256 in hex.
// It counts the file's bytes on task, which may be nil.
func (c *Client) Get(ctx context.Context, file File, task *progress.Task) (string, error) {
	if !digestForm.MatchString(file.Digest) {
		return "", fmt.Errorf("%q is not a digest: expected sha256:HEX or sha512:HEX", file.Digest)
	}
	_, want, _ := strings.Cut(file.Digest, ":")
	meter := &meter{task: task}
	if c.Has(ctx, want) { // never so for a SHA-512
		meter.set(file.Size)
		return want, nil
	}
	unlock, err := scratch.Lock(ctx, lockPath(c.config.Cache, want), 6*time.Hour)
	if err != nil {
		return "", err
	}
	defer unlock()
	if c.Has(ctx, want) { // whoever held the lock has fetched it
		meter.set(file.Size)
		return want, nil
	}
	var failures []error
	for _, s := range file.Sources {
		partial := partialPath(c.config.Cache, want)
		sum, err := c.download(ctx, s, file, partial, meter)
		if errors.Is(err, errBadResume) {
			sum, err = c.download(ctx, s, file, partial, meter)
		}
		if err == nil {
			return sum, nil
		}
		failures = append(failures, fmt.Errorf("%s: %w", s, err))
		if !errors.Is(err, ErrNotFound) && !errors.Is(err, ErrChanged) {
			break
		}
	}
	return "", cmp.Or(errors.Join(failures...), ErrNotFound)
}

// download completes the partial file, and moves it into the cache if it is right.
func (c *Client) download(ctx context.Context, s Source, file File, partial string, meter *meter) (string, error) {
	f, err := os.OpenFile(partial, os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return "", err
	}
	defer f.Close()
	t := transfer{file: f, limit: cmp.Or(file.Size, largestFile), meter: meter}
	if t.size, err = f.Seek(0, io.SeekEnd); err != nil {
		return "", err
	}
	retry := c.retry()
	retry.Reached = func() int64 { return t.size }
	err = retry.Do(ctx, func() error {
		body, err := c.open(ctx, s, request{offset: t.size})
		if err != nil {
			return err
		}
		defer body.Close()
		return t.receive(body)
	})
	var sum string
	if err == nil {
		sum, err = verify(ctx, f, file.Digest)
	}
	if errors.Is(err, errTooLarge) {
		err = fmt.Errorf("%w: expected %s, got a file of more than %d bytes", ErrChanged, file.Digest, t.limit)
	}
	wrong := errors.Is(err, ErrChanged)
	if wrong || t.size == 0 && err != nil {
		if err := os.Remove(partial); err != nil {
			return "", err
		}
	}
	switch {
	case wrong && t.resumed:
		return "", fmt.Errorf("%w (%w)", err, errBadResume)
	case err != nil:
		return "", err
	}
	return sum, c.keep(partial, sum)
}

// transfer writes responses to a partial file.
type transfer struct {
	file        *os.File
	size, limit int64
	resumed     bool
	meter       *meter
}

func (t *transfer) receive(body response) error {
	t.size, t.resumed = body.offset, body.offset > 0
	if err := t.file.Truncate(t.size); err != nil {
		return err
	}
	_, err := io.CopyBuffer(t, body, make([]byte, 256<<10))
	return err
}

func (t *transfer) Write(p []byte) (int, error) {
	// Some excess is let in, so that the error can give the digest of what came.
	if t.size+int64(len(p)) > t.limit+64<<20 {
		return 0, errTooLarge
	}
	n, err := t.file.WriteAt(p, t.size)
	t.size += int64(n)
	t.meter.set(t.size)
	return n, err
}

// meter keeps one file's share of a task right across retries.
type meter struct {
	task    *progress.Task
	counted int64
}

func (m *meter) set(n int64) {
	if m.task != nil {
		m.task.Add(n - m.counted)
		m.counted = n
	}
}

// verify checks a file against a digest and returns its SHA-256.
func verify(ctx context.Context, f *os.File, digest string) (string, error) {
	algorithm, _, _ := strings.Cut(digest, ":")
	name := sha256.New()
	check, sums := name, io.Writer(name)
	if algorithm == "sha512" {
		check = sha512.New()
		sums = io.MultiWriter(name, check)
	}
	content := transport.Interruptible(ctx, io.NopCloser(io.NewSectionReader(f, 0, 1<<62)))
	if _, err := io.CopyBuffer(sums, content, make([]byte, 256<<10)); err != nil {
		return "", err
	}
	if got := algorithm + ":" + hex.EncodeToString(check.Sum(nil)); got != digest {
		return "", fmt.Errorf("%w: expected %s, got %s", ErrChanged, digest, got)
	}
	return hex.EncodeToString(name.Sum(nil)), nil
}
